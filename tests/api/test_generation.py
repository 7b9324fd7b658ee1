"""What the `openai` client sees, and that a split deployment shows it the very same."""

import uuid

import openai
import pytest

from tests.support.tool_formats import WEATHER

PROMPT = "One, two, three, four, five,"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
FORTY_TOKENS = list(range(1000, 1040))


def fresh():
    """Fields that keep a request away from what earlier ones cached."""
    return {"cache_salt": uuid.uuid4().hex}


def prompt_tokens_since(before, after):
    before, after = before["prompt_tokens"], after["prompt_tokens"]
    loaded = sum(after["loaded"].values()) - sum(before["loaded"].values())
    return {"computed": after["computed"] - before["computed"], "loaded": loaded}


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    request = {"model": server.model, "messages": QUESTION, "seed": 7, "n": 2, "logprobs": True}
    request |= {"top_logprobs": 3, "max_completion_tokens": 6}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert joined.usage.completion_tokens == whole.usage.completion_tokens
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert ours.logprobs.content == theirs.logprobs.content
        assert {len(entry.top_logprobs) for entry in theirs.logprobs.content} == {3}
        spelt = b"".join(bytes(entry.bytes) for entry in theirs.logprobs.content)
        assert spelt.decode(errors="replace").startswith(theirs.message.content)


def test_a_streamed_echo_adds_up_to_the_whole_one(tiny):
    request = {"model": tiny.model, "prompt": [PROMPT, "駅伝 is"], "max_tokens": 5, "n": 2}
    request |= {"seed": 1, "echo": True, "logprobs": 1, "extra_body": {"return_token_ids": True}}
    whole = tiny.client.completions.create(**request)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = tiny.client.completions.create(**request, stream=True, stream_options=usage)
    assert (last.choices, last.usage) == ([], whole.usage)
    counted = 0
    for chunk in chunks:
        counted += len(chunk.choices[0].token_ids)
        assert chunk.usage.completion_tokens == counted
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        for name, values in choice.logprobs.model_dump().items():
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_n_choices_cost_one_prefill_and_one_transfer(tiny, tiny_split):
    fields = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 6, "logprobs": 0} | fresh()
    before = tiny_split.status()["workers"]
    reply = tiny_split.complete(FORTY_TOKENS, **fields)
    work = {
        old["role"]: prompt_tokens_since(old, new)
        for old, new in zip(before, tiny_split.status()["workers"], strict=True)
    }
    assert work["prefill"] == {"computed": 39, "loaded": 0}
    assert work["decode"] == {"computed": 3, "loaded": 39}  # each choice runs the last token
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    assert reply["choices"] == tiny.complete(FORTY_TOKENS, **fields)["choices"]
    tiny_split.wait_idle()


def test_each_prompt_of_a_list_is_handed_off(tiny, tiny_split):
    prompts = [FORTY_TOKENS[:20], FORTY_TOKENS[5:], FORTY_TOKENS[-2:]]
    before = tiny_split.worker("decode")
    reply = tiny_split.complete(prompts, max_tokens=3, **fresh())
    assert prompt_tokens_since(before, tiny_split.worker("decode")) == {"computed": 3, "loaded": 54}
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        assert choice == tiny.complete(prompt, max_tokens=3)["choices"][0] | {"index": index}
    tiny_split.wait_idle()


def test_echo_scores_a_prompt_as_generating_it_did(server):
    written = server.complete(FORTY_TOKENS, max_tokens=5, logprobs=2)["choices"][0]
    prompt = FORTY_TOKENS + written["token_ids"]  # cached by now, which must not lose its logprobs
    reply = server.complete(prompt, max_tokens=0, logprobs=2, echo=True)
    logprobs = reply["choices"][0]["logprobs"]
    assert reply["usage"]["completion_tokens"] == 0
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * 44
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert logprobs[name][40:] == written["logprobs"][name]
    text = reply["choices"][0]["text"]
    assert all(map(text.startswith, logprobs["tokens"], logprobs["text_offset"]))


def test_usage_reports_cached_tokens_and_a_salt_keeps_caches_apart(server):
    salt = fresh()
    replies = [server.complete(FORTY_TOKENS, max_tokens=1, **s) for s in (salt, salt, fresh())]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 32, 0]


def test_unseeded_requests_differ(tiny):
    choices = tiny.complete([PROMPT] * 2, temperature=100, max_tokens=4)["choices"]
    assert choices[0]["token_ids"] != choices[1]["token_ids"]


def test_text_parts_and_the_developer_role_are_the_plain_forms(tiny):
    def prompt_of(role, content):
        body = {"messages": [{"role": role, "content": content}, *QUESTION], "max_tokens": 1}
        reply = tiny.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        return reply.json()["prompt_token_ids"]

    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    assert prompt_of("developer", parts) == prompt_of("system", "Be brief.\nBe kind.")


def test_unknown_null_and_harmless_fields_change_nothing(tiny):
    extras = dict.fromkeys(["n", "stop", "seed", "logprobs", "tools", "kv_transfer_params"])
    extras |= {"no_stop_trim": False, "user": "someone", "best_of": 1, "suffix": "", "top_k": -1}
    extras |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": None}}
    plain = tiny.complete(PROMPT, max_tokens=2)
    assert tiny.complete(PROMPT, max_tokens=2, **extras)["choices"] == plain["choices"]


def test_the_served_name_is_the_only_model(guarded):
    assert [model.id for model in guarded.client.models.list()] == ["relay's model"]
    assert guarded.client.models.retrieve("relay's model").max_model_len == 8192
    with pytest.raises(openai.NotFoundError) as caught:
        guarded.client.completions.create(model="another", prompt=PROMPT)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


@pytest.mark.parametrize(
    ("fields", "finish", "tokens"),
    [
        ({"logit_bias": {"2": 100}}, "stop", 1),
        ({"logit_bias": {"2": 100}, "min_tokens": 3}, "stop", 4),
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, "length", 6),
        ({"logit_bias": {"28": 100}, "stop_token_ids": [28]}, "stop", 1),
        ({"logit_bias": {"28": 100}, "stop": ",,,"}, "stop", 3),
        ({"max_completion_tokens": 2.0}, "length", 2),
    ],
)
def test_each_stop_rule_ends_an_answer(server, fields, finish, tokens):
    reply = server.complete(PROMPT, max_tokens=6, **fields)
    assert reply["choices"][0]["finish_reason"] == finish
    assert reply["usage"]["completion_tokens"] == tokens


def test_a_stream_holds_back_the_start_of_a_stop_string(tiny):
    forced = {"structured_outputs": {"choice": ["six, seven, eight, nine"]}}
    chunks = tiny.client.completions.create(
        model=tiny.model,
        prompt=PROMPT,
        max_tokens=30,
        stop="seven, e",
        stream=True,
        extra_body=forced,
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "six, "


def test_tokenize_counts_what_a_request_would_and_detokenize_undoes_it(tiny):
    chat = {"messages": QUESTION, "tools": [WEATHER]}
    counted = tiny.http.post("/tokenize", json=chat).json()
    body = chat | {"max_tokens": 1, "return_token_ids": True}
    used = tiny.http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (
        used,
        len(used),
        8192,
    )

    text = "駅伝<|im_end|> " * 3000  # longer than the context
    reply = tiny.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert "<|im_end|>" in reply["token_strs"]
    assert tiny.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {
        "prompt": text
    }
    for path, field, value in [("/detokenize", "tokens", [49152]), ("/tokenize", "prompt", [1])]:
        assert tiny.http.post(path, json={field: value}).json()["error"]["param"] == field
