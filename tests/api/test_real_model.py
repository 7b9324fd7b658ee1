"""What needs real weights: answers that make sense, and a prefill that takes time."""

import random
import uuid
from typing import Literal

import pydantic
import pytest

from ekiden.config.options import DEFAULT_MODEL
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

PROMPT = "One, two, three, four, five,"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
ASK = [{"role": "user", "content": "Which city is the capital of France?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]
    coastal: bool


@pytest.fixture(params=["lone", "split"])
def server(request):
    server = request.getfixturevalue(request.param)
    yield server
    server.wait_idle()


def fresh():
    return {"cache_salt": uuid.uuid4().hex}


def computed_tokens(server):
    return sum(worker["prompt_tokens"]["computed"] for worker in server.status()["workers"])


def held_blocks(server):
    return sum(worker["blocks"]["held"] for worker in server.status()["workers"])


def test_a_chat_is_answered_and_ends_by_itself(server):
    reply = server.client.chat.completions.create(
        model=DEFAULT_MODEL, messages=QUESTION, temperature=0
    )
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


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


def test_the_client_parses_an_answer_into_a_model(server):
    reply = server.client.chat.completions.parse(
        model=server.model, messages=ASK, response_format=Place, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_while_prefilling_aborts_it(server, stream):
    prompt = random.Random(stream).choices(range(1000, 40000), k=4000)
    before = computed_tokens(server)
    with server.abandon({"prompt": prompt, "stream": stream} | {"max_tokens": 4000}):
        wait_for(lambda: held_blocks(server), "the prefill")
    server.wait_idle()
    assert computed_tokens(server) < before + len(prompt) - 1


def test_a_hang_up_releases_the_exports_that_had_finished(lone):
    body = {"prompt": [list(range(2000, 2021)), list(range(5000, 9000))]} | fresh()
    body["kv_transfer_params"] = {"do_remote_decode": True}
    with lone.abandon(body):
        wait_for(lambda: lone.worker()["leases"] == 1, "the first export")
    lone.wait_idle()  # far sooner than the lease would expire
