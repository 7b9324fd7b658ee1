"""What the `openai` client sees, and that a split deployment shows it the very same."""

import uuid

import openai
import pytest

from ekiden.config.options import DEFAULT_MODEL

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


def test_a_chat_is_answered_and_ends_by_itself(server):
    reply = server.client.chat.completions.create(
        model=DEFAULT_MODEL, messages=QUESTION, temperature=0
    )
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    request = {"model": DEFAULT_MODEL, "messages": QUESTION, "seed": 7, "n": 2, "logprobs": True}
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
        assert spelt.decode().startswith(theirs.message.content)


def test_a_streamed_echo_adds_up_to_the_whole_one(lone):
    request = {"model": DEFAULT_MODEL, "prompt": [PROMPT, "駅伝 is"], "max_tokens": 5, "n": 2}
    request |= {"seed": 1, "echo": True, "logprobs": 1, "extra_body": {"return_token_ids": True}}
    whole = lone.client.completions.create(**request)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = lone.client.completions.create(**request, stream=True, stream_options=usage)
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


def test_n_choices_cost_one_prefill_and_one_transfer(lone, split):
    fields = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 6, "logprobs": 0} | fresh()
    before = split.status()["workers"]
    reply = split.complete(FORTY_TOKENS, **fields)
    work = {
        old["role"]: prompt_tokens_since(old, new)
        for old, new in zip(before, split.status()["workers"], strict=True)
    }
    assert work["prefill"] == {"computed": 39, "loaded": 0}
    assert work["decode"] == {"computed": 3, "loaded": 39}  # each choice runs the last token
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    assert reply["choices"] == lone.complete(FORTY_TOKENS, **fields)["choices"]
    split.wait_idle()


def test_each_prompt_of_a_list_is_handed_off(lone, split):
    prompts = [FORTY_TOKENS[:20], FORTY_TOKENS[5:], FORTY_TOKENS[-2:]]
    before = split.worker("decode")
    reply = split.complete(prompts, max_tokens=3, **fresh())
    assert prompt_tokens_since(before, split.worker("decode")) == {"computed": 3, "loaded": 54}
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        assert choice == lone.complete(prompt, max_tokens=3)["choices"][0] | {"index": index}
    split.wait_idle()


def test_echo_scores_a_prompt_as_generating_it_did(server):
    written = server.complete(FORTY_TOKENS, max_tokens=5, logprobs=2)["choices"][0]
    prompt = FORTY_TOKENS + written["token_ids"]  # cached by now, which must not lose its scores
    reply = server.complete(prompt, max_tokens=0, logprobs=2, echo=True)
    scores = reply["choices"][0]["logprobs"]
    assert reply["usage"]["completion_tokens"] == 0
    assert [value is None for value in scores["token_logprobs"]] == [True] + [False] * 44
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert scores[name][40:] == written["logprobs"][name]
    text = reply["choices"][0]["text"]
    assert all(map(text.startswith, scores["tokens"], scores["text_offset"]))


@pytest.mark.parametrize(
    ("fields", "finish", "tokens"),
    [
        ({"max_tokens": 1}, "length", 1),
        ({"stop": "ven, e"}, "stop", 5),
        ({"stop": [","], "min_tokens": 2}, "stop", 4),
        ({"stop_token_ids": [28]}, "stop", 2),
        ({"logit_bias": {"2": 100}}, "stop", 1),
        ({"logit_bias": {"2": 100}, "min_tokens": 3}, "stop", 4),
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, "length", 6),
        ({"echo": True, "logprobs": 3}, "length", 6),
        ({"temperature": 1.5, "seed": -3, "top_k": 20, "top_p": 0.9, "min_p": 0.01}, "length", 6),
        ({"repetition_penalty": 3, "presence_penalty": 1, "frequency_penalty": 1}, "length", 6),
    ],
)
def test_limits_stop_rules_and_usage_mean_the_same_on_both_routes(
    lone, split, fields, finish, tokens
):
    fields = {"max_tokens": 6} | fields | fresh()
    alone, handed = lone.complete(PROMPT, **fields), split.complete(PROMPT, **fields)
    assert (handed["choices"], handed["usage"]) == (alone["choices"], alone["usage"])
    (choice,) = alone["choices"]
    assert (choice["finish_reason"], alone["usage"]["completion_tokens"]) == (finish, tokens)
    lone.wait_idle()
    split.wait_idle()


def test_a_stream_never_shows_part_of_a_stop_string(lone):
    chunks = lone.client.completions.create(
        model=DEFAULT_MODEL, prompt=PROMPT, temperature=0, stop=["seven, eight"], stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == " six, "


def test_usage_reports_cached_tokens_and_a_salt_keeps_caches_apart(server):
    salt = fresh()
    replies = [server.complete(FORTY_TOKENS, max_tokens=1, **s) for s in (salt, salt, fresh())]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 32, 0]


def test_unseeded_requests_differ(lone):
    choices = lone.complete([PROMPT] * 2, temperature=100, max_tokens=4)["choices"]
    assert choices[0]["token_ids"] != choices[1]["token_ids"]


def test_text_parts_and_the_developer_role_are_the_plain_forms(lone):
    def prompt_of(role, content):
        body = {"messages": [{"role": role, "content": content}, *QUESTION], "max_tokens": 1}
        reply = lone.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        return reply.json()["prompt_token_ids"]

    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    assert prompt_of("developer", parts) == prompt_of("system", "Be brief.\nBe kind.")


def test_unknown_null_and_harmless_fields_change_nothing(lone):
    extras = dict.fromkeys(["n", "stop", "seed", "logprobs", "tools", "kv_transfer_params"])
    extras |= {"no_stop_trim": False, "user": "someone", "best_of": 1, "suffix": "", "top_k": -1}
    extras |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": None}}
    plain = lone.complete(PROMPT, max_tokens=2)
    assert lone.complete(PROMPT, max_tokens=2, **extras)["choices"] == plain["choices"]


def test_status_lists_every_worker_and_accounts_for_its_blocks(split):
    status = split.status()
    assert status["model"] == DEFAULT_MODEL
    assert {(w["id"], w["role"], w["healthy"]) for w in status["workers"]} == {
        ("prefill-0", "prefill", True),
        ("decode-0", "decode", True),
    }
    for worker in status["workers"]:
        blocks = worker["blocks"]
        assert worker["pid"] in {process.pid for process in split.descendants()}
        assert blocks["free"] + blocks["cached"] + blocks["held"] == blocks["total"] > 0
        assert set(worker["prompt_tokens"]) == {"computed", "cached", "loaded"}


def test_the_served_name_is_the_only_model(guarded):
    assert [model.id for model in guarded.client.models.list()] == ["relay's model"]
    assert guarded.client.models.retrieve("relay's model").max_model_len == 8192
    with pytest.raises(openai.NotFoundError) as caught:
        guarded.client.completions.create(model=DEFAULT_MODEL, prompt=PROMPT)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer sk-test", "Basic sk-test-secret", "\xff"])
def test_the_key_guards_everything_but_health(guarded, header):
    headers = {"Authorization": header.encode("latin-1")}
    assert guarded.http.get("/health", headers=headers).status_code == 200
    for path in ("/status", "/v1/models", "/v1/completions", "/nowhere", "/health/../status"):
        response = guarded.http.post(path, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
