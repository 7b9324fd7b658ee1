"""Moves, roles and bursts, with real processes."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import tiny_models
from tests.support.servers import Server, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 400))
LONG = {"max_tokens": 1500, "seed": 3, "temperature": 1, "logprobs": 1, "ignore_eos": True}
SMALL = ("--kv-cache-memory-bytes", "64M")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid"])
def test_a_stream_leaves_a_terminated_worker_with_its_cache_and_its_bits(family):
    flags, model = ("--role", "decode", "--threads", 1, *SMALL), tiny_models.cached(family)
    with Server(*flags, model=model) as one, Server(*flags, model=model) as two:
        expected = one.complete(PROMPT, cache_salt="alone", **LONG)["choices"]
        with (
            Server("--decode", one.url, "--decode", two.url, command="route") as router,
            ThreadPoolExecutor() as pool,
        ):
            wait_for(lambda: all(w["healthy"] for w in router.status()["workers"]), router.status)
            before = {worker: worker.worker() for worker in (one, two)}

            def grew(worker):
                return worker.worker()["generated_tokens"] - before[worker]["generated_tokens"]

            reply = pool.submit(router.complete, PROMPT, **LONG)
            source = wait_for(lambda: next(filter(grew, before), None), "a token")
            source.process.send_signal(signal.SIGTERM)
            assert reply.result()["choices"] == expected
            assert source.wait_gone() == 0
            target = two if source is one else one
            tokens, earlier = target.worker()["prompt_tokens"], before[target]["prompt_tokens"]
            assert 0 < grew(target) < LONG["max_tokens"]
            assert tokens["computed"] == earlier["computed"]
            assert tokens["loaded"]["tcp"] >= len(PROMPT)
            assert router.metric("ekiden_rebalancing_total", action="stream_moved") == 1
            assert router.metric("ekiden_failovers_total") == 0
            target.wait_idle()


def test_workers_choose_their_roles_and_give_a_lone_engines_answers():
    model, short = tiny_models.cached("llama"), LONG | {"max_tokens": 400}
    prompts = [[number, *PROMPT[:40]] for number in range(12)]
    with Server(*SMALL, model=model) as lone:
        expected = lone.complete(prompts, **short)["choices"]
    with Server("--workers", 2, "--max-num-seqs", 4, *SMALL, model=model) as server:
        assert {worker["role"] for worker in server.status()["workers"]} == {"prefill", "decode"}
        assert server.complete(prompts, **short)["choices"] == expected
        assert (
            server.metric("ekiden_worker_up", role="auto") == server.metric("ekiden_workers") == 2
        )
        assert all(worker["generated_tokens"] for worker in server.status()["workers"])
        server.wait_idle()


def test_a_large_call_that_is_not_streamed_is_never_taken_for_a_slow_reader():
    with Server("--max-num-seqs", 1024, *SMALL, model=tiny_models.cached("llama")) as server:
        prompts = [[number] * 10 for number in range(8)]
        server.complete(prompts, n=128, max_tokens=6, temperature=1, ignore_eos=True)
        worker = server.worker()
        assert worker["generated_tokens"] == 8 * 128 * 6
        assert worker["prompt_tokens"]["computed"] <= 8 * (9 + 128)


def test_a_burst_of_large_chats_queues_and_no_worker_is_taken_for_lost():
    flags = ("--worker-timeout-seconds", 2, *SMALL)
    body = {"messages": [{"role": "user", "content": "relay race " * 640}], "max_tokens": 1}

    async def burst(url):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(timeout=300, limits=limits, trust_env=False) as client:
            posts = (client.post(f"{url}/v1/chat/completions", json=body) for _ in range(1000))
            return {reply.status_code for reply in await asyncio.gather(*posts)}

    with Server(*flags, model=tiny_models.cached("llama")) as server:
        assert asyncio.run(burst(server.url)) == {200}
        assert "Lost" not in server.output


def test_a_request_of_a_lower_priority_value_overtakes_those_that_wait():
    with (
        Server("--max-num-seqs", 1, *SMALL, model=tiny_models.cached("llama")) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        ended, fields = [], LONG | {"max_tokens": 3000}

        def ask(priority):
            server.complete(PROMPT, priority=priority, **fields)
            ended.append(priority)

        for number, priority in enumerate((0, 1, -1), start=1):
            pool.submit(ask, priority)
            wait_for(lambda n=number: sum(server.worker()["requests"].values()) == n, "a request")
        pool.shutdown()
    assert ended == [0, -1, 1]
