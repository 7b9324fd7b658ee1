"""A supervised deployment of real processes, whose workers die and freeze."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import chaos, tiny_models
from tests.support.servers import Server, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 160))
LONG = {"max_tokens": 900, "seed": 3, "temperature": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    flags = ("--prefill", 1, "--decode", 1, "--worker-timeout-seconds", 1)
    limits = ("--kv-cache-memory-bytes", "16M", "--max-queued-requests", 4)
    with Server(*flags, *limits, model=tiny_models.cached("llama")) as server:
        yield server
        assert "Traceback" not in server.output, server.output


@pytest.fixture(autouse=True)
def healed(server):
    yield
    wait_for(lambda: all(w["healthy"] for w in server.status()["workers"]), server.status, 90)
    server.wait_idle()


def test_a_stream_goes_on_unchanged_when_its_decode_worker_is_killed(server):
    expected = server.complete(PROMPT, **LONG)["choices"]
    before, failovers = server.worker("decode"), server.metric("ekiden_failovers_total")
    on_prefill = server.worker("prefill")["generated_tokens"]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.complete, PROMPT, **LONG)
        wait_for(
            lambda: server.worker("decode")["generated_tokens"] > before["generated_tokens"],
            "a token",
        )
        os.kill(before["pid"], signal.SIGKILL)
        assert reply.result()["choices"] == expected
    assert server.metric("ekiden_failovers_total") == failovers + 1
    assert 0 < server.worker("prefill")["generated_tokens"] - on_prefill < LONG["max_tokens"]
    wait_for(lambda: server.worker("decode")["pid"] not in (None, before["pid"]), "a restart", 90)


def test_a_json_answer_goes_on_where_it_was_when_its_decode_worker_is_killed(server):
    pair = {"type": "object", "properties": {"leg": {"enum": [1, 2, 3]}}, "required": ["leg"]}
    schema = {"type": "array", "items": pair | {"additionalProperties": False}, "minItems": 60}
    fields = {"seed": 3, "temperature": 3, "max_tokens": 900, "n": 2}
    fields["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "legs", "schema": schema | {"maxItems": 60}},
    }
    expected = [choice["text"] for choice in server.complete(PROMPT, **fields)["choices"]]
    pid = server.worker("decode")["pid"]
    before = server.worker("prefill")["generated_tokens"]
    texts, request = ["", ""], {"model": server.model, "prompt": PROMPT, "extra_body": fields}
    for count, chunk in enumerate(server.client.completions.create(**request, stream=True)):
        if count == 21:
            os.kill(pid, signal.SIGKILL)
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    assert [len(json.loads(text)) for text in texts] == [60, 60]
    assert server.worker("prefill")["generated_tokens"] > before


def test_a_frozen_prefill_worker_costs_a_recompute_and_is_replaced(server):
    expected = server.complete(PROMPT, cache_salt="before")["choices"]
    pid = server.worker("prefill")["pid"]
    computed = server.worker("decode")["prompt_tokens"]["computed"]
    os.kill(pid, signal.SIGSTOP)
    assert server.complete(PROMPT, cache_salt="during")["choices"] == expected
    assert server.worker("decode")["prompt_tokens"]["computed"] == computed + len(PROMPT)
    assert server.metric("ekiden_worker_up", role="prefill") == 0
    wait_for(lambda: server.worker("prefill")["pid"] not in (None, pid), "a replacement", 90)
    assert server.complete(PROMPT, cache_salt="after")["choices"] == expected
    assert server.worker("prefill")["prompt_tokens"]["computed"] == len(PROMPT) - 1


def test_requests_wait_for_a_restart_and_those_beyond_the_queue_get_429(server):
    expected = server.complete(PROMPT)["choices"]
    body = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}
    # Frozen workers are replaced later than killed ones, so all five requests arrive before that.
    for worker in server.status()["workers"]:
        os.kill(worker["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda _: server.http.post("/v1/completions", json=body), range(5))
        *served, refused = sorted(replies, key=lambda reply: reply.status_code)
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
    assert [reply.json()["choices"] for reply in served] == [expected] * 4
    assert server.metric("ekiden_requests_total", outcome="overloaded") == 1


def test_a_slow_reader_holds_no_blocks_and_is_resumed_when_it_reads(server):
    body = LONG | {"prompt": PROMPT, "max_tokens": 2000, "n": 12, "logprobs": 20, "stream": True}
    generated = server.metric("ekiden_generated_tokens_total")
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        wait_for(lambda: server.metric("ekiden_generated_tokens_total") > generated, "a token")
        server.wait_idle(seconds=120)
        parked = server.metric("ekiden_generated_tokens_total")
        assert parked - generated < 12 * 2000
        assert server.metric("ekiden_requests_in_progress") == 1
        assert server.complete(PROMPT, max_tokens=1)["usage"]["completion_tokens"] == 1
        for _ in response.iter_bytes(2**20):
            if server.metric("ekiden_generated_tokens_total") > parked + 1:
                break
        else:
            pytest.fail("The stream was not resumed.")


def test_metrics_count_a_request(server):
    names = {
        "ekiden_time_to_first_token_seconds_count": 1,
        "ekiden_inter_token_latency_seconds_count": 4,
        "ekiden_e2e_request_latency_seconds_count": 1,
        "ekiden_generated_tokens_total": 5,
        "ekiden_handoffs_total": 1,
        "ekiden_prompt_tokens_total": 2 * len(PROMPT) - 1,
    }
    server.complete(PROMPT, cache_salt="so that each metric exists")
    before = {name: server.metric(name) for name in names}
    server.complete(PROMPT, cache_salt="metrics", max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in names} == names


def test_the_metrics_with_vllms_names_show_a_running_request(server):
    assert server.metric("vllm:cache_config_info", block_size="16", model_name=server.model) == 1
    with server.abandon(LONG | {"prompt": PROMPT, "max_tokens": 4000}):
        wait_for(lambda: server.metric("vllm:num_requests_running") == 1, "a running request")
        assert 0 < server.metric("vllm:kv_cache_usage_perc") < 1
        assert server.metric("vllm:num_requests_waiting") == 0


def test_a_short_chaos_run_changes_no_answer_and_strands_nothing():
    report = chaos.run(count=300, interval=1.0)
    assert report["killed"]
    assert report["abandoned"]
