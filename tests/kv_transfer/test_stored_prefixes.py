"""Real engines with stores: restarts, damage, full disks, and a peer that offers the same."""

import os
import shutil
import signal
import subprocess

import pytest

from ekiden import LLM, SamplingParams
from tests.support import tiny_models
from tests.support.servers import Server, free_port, wait_for
from tests.support.services import redis_server

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 261))  # ten blocks and a token
ANSWER = {"max_tokens": 8, "temperature": 1, "seed": 7, "logprobs": 2, "ignore_eos": True}
CACHE = ("--kv-cache-memory-bytes", "16M")


def answer(server, salt="", prompt=PROMPT):
    return server.complete(prompt, cache_salt=salt, **ANSWER)["choices"]


def counts(server, role=None):
    return server.worker(role)["prompt_tokens"]


def entries(folder):
    return set(folder.glob("*/*.kv"))


@pytest.mark.parametrize("family", ["gemma3_text", "granitemoehybrid"])
def test_a_prefix_outlives_a_restart_and_damage_costs_a_recompute(family, tmp_path):
    model, flags = tiny_models.cached(family), ("--kv-store", tmp_path.as_uri(), *CACHE)
    with Server(*flags, model=model) as server:
        expected = answer(server, "flipped")
        server.wait_idle()
        wait_for(lambda: len(entries(tmp_path)) >= 11, "the saves")
        damaged = entries(tmp_path)
        assert answer(server, "intact") == expected  # Ctrl-C follows at once
    for number, file in enumerate(damaged):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data if number % 2 else data[: len(data) // 2])
    with Server(*flags, model=model) as server:
        assert answer(server, "intact") == expected
        assert counts(server) == {"computed": 1, "cached": 0, "loaded": {"file": 160}}
        assert answer(server, "flipped") == expected
        assert counts(server)["computed"] == 1 + 161
        assert answer(server, "never seen") == expected
        assert counts(server)["computed"] == 1 + 161 + 161
        server.wait_idle()
        assert server.output.count("WARNING") == 1
        assert "The file store has a damaged entry" in server.output


def test_another_model_finds_nothing_and_the_llm_class_saves_before_it_closes(tmp_path):
    dense, other = tiny_models.cached("llama"), tiny_models.cached("qwen3")
    with LLM(dense, kv_store=tmp_path.as_uri(), kv_cache_memory_bytes="16M") as llm:
        llm.generate([PROMPT], SamplingParams(max_tokens=1), use_tqdm=False)
    assert len(entries(tmp_path)) == 10
    with Server("--kv-store", tmp_path.as_uri(), *CACHE, model=other) as server:
        answer(server)
        assert counts(server) == {"computed": 161, "cached": 0, "loaded": {}}


def test_kill_during_saves_changes_no_answer(tmp_path):
    prompt, model = list(range(100, 2149)), tiny_models.cached("llama")
    with Server("--kv-store", tmp_path.as_uri(), *CACHE, model=model) as server:
        pid = server.worker()["pid"]
        with server.abandon({"prompt": prompt, "max_tokens": 900, "ignore_eos": True}):
            wait_for(lambda: entries(tmp_path), "the first save")
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: server.worker()["pid"] not in (None, pid), "a restart")
        assert answer(server, prompt=prompt) == answer(server, "unsaved", prompt)
        assert counts(server)["loaded"]["file"] > 0
        assert "damaged" not in server.output


def test_a_full_disk_and_a_store_that_is_down_cost_one_warning_each(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace")
    mount = f'mount -t tmpfs -o size=48k small {tmp_path} && exec "$@"'
    down = f"redis://:hunter2@127.0.0.1:{free_port()}"
    flags = ("--kv-store", tmp_path.as_uri(), "--kv-store", down, *CACHE)
    under = ("unshare", "-rm", "sh", "-c", mount, "-")
    with Server(*flags, model=tiny_models.cached("llama"), under=under) as server:
        expected = answer(server)
        wait_for(lambda: "No space left" in server.output, lambda: server.output)
        assert [answer(server, salt) for salt in "abc"] == [expected] * 3
        server.wait_idle()
        assert server.output.count("WARNING") == 2
        assert "The redis store has failed" in server.output
        assert "hunter2" not in server.output


def test_a_store_and_a_peer_both_offer_the_prefix_and_each_token_is_loaded_once():
    model, longer = tiny_models.cached("granitemoehybrid"), PROMPT + list(range(40))
    with redis_server() as redis:
        stores = ("--kv-store", "memory://", "--kv-store", f"redis://127.0.0.1:{redis.port}")
        with Server(*stores, *CACHE, model=model) as earlier:
            expected = answer(earlier, "whole"), answer(earlier, "alone", longer)
            answer(earlier, "part")
        with (
            Server("--role", "prefill", *CACHE, model=model) as prefiller,
            Server("--role", "decode", *stores, *CACHE, model=model) as decoder,
        ):

            def hand_off(prompt, salt):
                export = {"kv_transfer_params": {"do_remote_decode": True}, "cache_salt": salt}
                ticket = prefiller.complete(prompt, **export)["kv_transfer_params"]
                assert prefiller.worker()["leases"] == 1
                reply = decoder.complete(
                    prompt, cache_salt=salt, kv_transfer_params=ticket, **ANSWER
                )
                for server in (prefiller, decoder):
                    server.wait_idle()
                return reply["choices"]

            assert hand_off(PROMPT, "whole") == expected[0]
            assert counts(decoder) == {"computed": 1, "cached": 0, "loaded": {"redis": 160}}
            assert hand_off(longer, "part") == expected[1]
            assert counts(decoder)["loaded"] == {"redis": 320, "tcp": 40}
            assert counts(decoder)["computed"] == 2
            assert prefiller.worker()["leases_ended"] == {"released": 2}
