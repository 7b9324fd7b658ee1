"""Random requests to a tiny model with a Qwen-like template, on one engine and across a split."""

import json
import os
import random
import re
import signal
from collections import defaultdict

import pytest

from tests.support.servers import Server
from tests.support.tool_formats import CLOCK, WEATHER, tool

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
THINK, END_THINK, CALL = "3", "4", "5"  # the markers' token ids
ASK = [{"role": "user", "content": "Hi"}]
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 8, "maxItems": 12}

STREAM = {"stream": True, "return_token_ids": True}

SHARED = {
    "n": [2, 3],
    "temperature": [0, 0.5, 3],
    "top_p": [0.3, 0.9],
    "top_k": [1, 5],
    "min_p": [0.2],
    "presence_penalty": [-2, 1.5],
    "frequency_penalty": [1],
    "repetition_penalty": [0.5, 2],
    "min_tokens": [3],
    "stop": ["e", [" t", "3, "]],
    "stop_token_ids": [[28]],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "logit_bias": [{"2": 12}, {THINK: 30, END_THINK: 12}, {CALL: 30}],
    "structured_outputs": [{"json": DIGITS}, {"regex": "[a-f駅]{4,30}"}, {"choice": ["yes", "no"]}],
}
OWN = {
    COMPLETE: {"echo": [True], "logprobs": [0, 3], "ignore_eos": [True]},
    CHAT: {
        "logprobs": [True],
        "tool_choice": ["required", "required", "none"],
        "chat_template_kwargs": [{"enable_thinking": False}, {"eager": True}],
    },
}


@pytest.fixture
def pair(tiny, tiny_split):
    return tiny, tiny_split


@pytest.fixture(scope="module")
def cramped(tiny_folder):
    """Its KV cache is small enough for a request's choices to preempt each other."""
    with Server("--kv-cache-memory-bytes", "256K", "--threads", 1, model=tiny_folder) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def own_split(tiny_folder):
    flags = ("--prefill", 1, "--decode", 1, "--min-remote-prefill-tokens", 0)
    with Server(*flags, "--kv-cache-memory-bytes", "16M", model=tiny_folder) as server:
        yield server
        assert "Traceback" not in server.output


def random_request(rng):
    path = rng.choice([CHAT, COMPLETE])
    body = {"seed": rng.getrandbits(32), "max_tokens": rng.choice([1, 5, 45])}
    body |= {k: rng.choice(v) for k, v in (SHARED | OWN[path]).items() if rng.random() < 0.3}
    texts = ["relay " * rng.randint(1, 20) for _ in range(rng.randint(1, 2))]
    if path == COMPLETE:
        return path, body | {"prompt": texts}
    tools = {"tools": [CLOCK]} if "tool_choice" in body else {}
    return path, body | tools | {"messages": [{"role": "user", "content": t} for t in texts]}


def outcome(server, path, body):
    response = server.http.post(path, json=body | {"return_token_ids": True})
    reply = json.loads(re.sub(r"call_[0-9a-f]{32}", "", response.text))
    return response.status_code, reply.get("choices"), reply.get("usage"), reply.get("error")


def digest(choices):
    """What whole choices say, or the chunks that make them up, by index and field."""
    said = defaultdict(str)
    for choice in choices:
        parts = choice | choice.get("message", {}) | choice.get("delta", {})
        for name in ("text", "content", "reasoning", "finish_reason"):
            said[choice["index"], name] += parts.get(name) or ""
        for call in parts.get("tool_calls", ()):
            said[choice["index"], "calls"] += "".join(call["function"].values())
        for name, column in {"ids": parts["token_ids"], **(parts["logprobs"] or {})}.items():
            said[choice["index"], f"logprobs: {name}"] += "".join(map("{!r},".format, column))
    return said


def streamed(server, path, body):
    with server.http.stream("POST", path, json=body | STREAM) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield from json.loads(line.removeprefix("data: "))["choices"]


@pytest.mark.parametrize("engine", ["tiny", pytest.param("cramped", marks=pytest.mark.slow)])
def test_random_requests_get_the_same_reply_split_or_lone(request, engine, tiny_split):
    lone, split = request.getfixturevalue(engine), tiny_split
    rng, finishes, handoffs = random.Random(0), set(), split.metric("ekiden_handoffs_total")
    for case in range(60):
        path, body = random_request(rng)
        body["cache_salt"] = f"{engine} {case}"
        status, choices, usage, error = outcome(lone, path, body)
        handed = outcome(split, path, body)
        for counts in filter(None, (usage, handed[2])):
            del counts["prompt_tokens_details"]  # prompts of one request may share a prefix
        assert handed == (status, choices, usage, error), body
        if choices and case % 3 == 0:
            again = body | {"cache_salt": f"{engine} {case} streamed"}
            assert digest(streamed(split, path, again)) == digest(choices), body
        finishes |= {choice["finish_reason"] for choice in choices or ()}
    assert finishes == {"stop", "length", "tool_calls"}
    assert split.metric("ekiden_handoffs_total") > handoffs + 40
    lone.wait_idle()
    split.wait_idle()


def test_a_large_echo_is_the_same_for_each_choice_streamed_or_not(pair):
    fields = {"n": 3, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 1, "temperature": 1}
    prompt, split = list(range(100, 300)), pair[1]
    whole = [choice["logprobs"] for choice in split.complete(prompt, **fields)["choices"]]
    chunks = split.client.completions.create(
        model=split.model, prompt=prompt, stream=True, **fields
    )
    streamed = {chunk.choices[0].index: chunk.choices[0].logprobs.model_dump() for chunk in chunks}
    assert streamed == dict(enumerate(whole))
    assert [len(logprobs["tokens"]) for logprobs in whole] == [201] * 3
    assert len({str(logprobs["top_logprobs"][:200]) for logprobs in whole}) == 1


@pytest.mark.slow
def test_preemption_changes_no_structured_answer(cramped, tiny_split):
    lone, split = cramped, tiny_split
    schema = DIGITS | {"minItems": 30, "maxItems": 30}
    fields = {"n": 12, "seed": 1, "temperature": 3, "max_tokens": 120}
    fields["structured_outputs"] = {"json": schema}
    before = lone.worker()["preemptions"]
    choices = lone.complete("Hi", **fields)["choices"]
    assert lone.worker()["preemptions"] > before
    assert choices == split.complete("Hi", **fields)["choices"]
    assert {len(json.loads(choice["text"])) for choice in choices} == {30}


def test_reasoning_comes_before_the_call_and_in_its_own_field(pair):
    _, split = pair
    request = {"model": split.model, "messages": ASK, "tools": [WEATHER], "seed": 1, "n": 2}
    request |= {"tool_choice": "required", "max_tokens": 400, "logit_bias": {END_THINK: 12}}
    request["extra_body"] = {"chat_template_kwargs": {"eager": True}}
    whole = split.client.chat.completions.create(**request)
    with split.client.chat.completions.stream(**request) as stream:
        joined = stream.get_final_completion()

    def parts(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        return message.reasoning, message.reasoning_content, message.content or None, calls

    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert parts(ours) == parts(theirs)
        assert theirs.message.reasoning
        assert (theirs.message.content, ours.finish_reason) == (None, "tool_calls")


def test_thinking_can_be_turned_off(pair):
    request = {"messages": ASK, "max_tokens": 3, "temperature": 0, "logit_bias": {THINK: 100}}
    request["structured_outputs"] = {"choice": ["yes"]}

    def content(**fields):
        return outcome(pair[0], CHAT, request | fields)[1][0]["message"]["content"]

    assert content() == ""
    assert content(chat_template_kwargs={"enable_thinking": False}) == "yes"
    assert content(reasoning_effort="none") == "yes"


def test_a_template_gets_tools_calls_and_reasoning_as_objects(pair):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":"é"}'}}
    answer = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    messages = [*ASK, answer, {"role": "tool", "tool_call_id": "1", "content": "Done."}]
    http = pair[0].http
    tokens = http.post("/tokenize", json={"messages": messages, "tools": [CLOCK]}).json()["tokens"]
    prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert json.dumps(CLOCK) in prompt
    assert '<think>Hm.</think><tool_call>{"name": "f", "arguments": {"a": "é"}}' in prompt
    assert "<|im_start|>tool\nDone." in prompt


@pytest.mark.slow
def test_reasoning_and_a_call_go_on_unchanged_when_the_decode_worker_is_killed(own_split):
    split = own_split
    laps = tool("run", True, laps=DIGITS | {"minItems": 80, "maxItems": 80})
    body = {"messages": ASK, "tools": [laps], "tool_choice": "required", "seed": 1}
    body |= {"parallel_tool_calls": False, "logprobs": True, "logit_bias": {END_THINK: 12}}
    body |= {"chat_template_kwargs": {"eager": True}, "max_tokens": 300, "temperature": 1}
    expected = digest(outcome(split, CHAT, body)[1])
    pid, chunks = split.worker("decode")["pid"], []
    for chunk in streamed(split, CHAT, body):
        if any("id" in call for call in chunk["delta"].get("tool_calls", ())):
            os.kill(pid, signal.SIGKILL)
        chunks.append(chunk)
    assert digest(chunks) == expected
    assert (bool(expected[0, "reasoning"]), expected[0, "finish_reason"]) == (True, "tool_calls")
    assert split.metric("ekiden_failovers_total") == 1
