"""Real engines hand off over each connector, and their peers fail in the middle of it."""

import json
import os
import signal

import pytest

from tests.support import tiny_models
from tests.support.servers import Server, wait_for
from tests.support.services import install_plugins, mooncake_master, need, private_network

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 250))
ANSWER = {"max_tokens": 12, "temperature": 1, "seed": 7, "logprobs": 2, "ignore_eos": True}
SPLIT = ("--prefill", 1, "--decode", 1, "--kv-cache-memory-bytes", "16M")


def answer(server, salt):
    return server.complete(PROMPT, cache_salt=salt, **ANSWER)["choices"]


def loaded(server):
    return server.worker("decode")["prompt_tokens"]["loaded"]


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_no_connector_and_no_fault_in_mid_transfer_changes_the_answer(family, tmp_path):
    need("nixl", "mooncake")
    model, orders = tiny_models.cached(family), tmp_path / "orders"
    # Without shared memory, NIXL's reads of a frozen peer are pending too.
    env = install_plugins(tmp_path) | {"TRIPWIRE": str(orders), "UCX_TLS": "tcp"}
    flags = ("--connector", "tripwire", "--transfer-timeout-seconds", 0.5)
    with private_network(), Server(*SPLIT, *flags, model=model, env=env) as server:
        # A prompt's scores are computed where its answer is, so this takes no hand-off.
        alone = server.complete(PROMPT, **ANSWER | {"echo": True})["choices"][0]
        scores = alone["logprobs"]["token_logprobs"][len(PROMPT) :]
        assert loaded(server) == {}

        def attempt(name, fault):
            orders.write_text(json.dumps([name, fault]))
            before = loaded(server).get("tripwire", 0)
            (choice,) = answer(server, f"{name} {fault} {before}")
            assert choice["token_ids"] == alone["token_ids"][-12:]
            assert choice["logprobs"]["token_logprobs"] == scores
            return loaded(server)["tripwire"] - before

        for name in ("tcp", "nixl", "mooncake"):
            pid = server.worker("prefill")["pid"]
            assert attempt(name, None) == len(PROMPT) - 1
            assert attempt(name, "freeze") == 0
            os.kill(pid, signal.SIGCONT)
            assert attempt(name, None) == len(PROMPT) - 1
            assert attempt(name, "kill") == 0
            wait_for(
                lambda pid=pid: server.worker("prefill")["pid"] not in (None, pid), "a restart"
            )
            assert attempt(name, None) == len(PROMPT) - 1
            server.wait_idle()
        assert "Traceback" not in server.output, server.output


def test_workers_use_the_first_connector_that_both_have_and_share_a_mooncake_store():
    need("nixl", "mooncake")
    model, cache = tiny_models.cached("granitemoehybrid"), ("--kv-cache-memory-bytes", "16M")
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {
            "connectors": [{"kv_connector": f"{name}Connector"} for name in ("Nixl", "Mooncake")]
        },
    }
    lender, guest = (("--kv-store", f"mooncake://127.0.0.1?size={n}") for n in ("32MiB", 0))
    with (
        private_network(),
        mooncake_master(),
        Server("--kv-transfer-config", json.dumps(multi), *lender, *cache, model=model) as decoder,
    ):
        for name in ("mooncake", "nixl"):
            flags = ("--role", "prefill", "--connector", name, *guest, *cache)
            with Server(*flags, model=model) as prefiller:
                export = {"do_remote_decode": True}
                reply = prefiller.complete(PROMPT, cache_salt=name, kv_transfer_params=export)
                ticket = reply["kv_transfer_params"]
                choices = decoder.complete(
                    PROMPT, cache_salt=name, kv_transfer_params=ticket, **ANSWER
                )["choices"]
                assert choices == answer(prefiller, "alone" + name)
                prefiller.wait_idle()
        assert sum(loaded(decoder).values()) == 2 * (len(PROMPT) - 1)
        assert set(loaded(decoder)) == {"mooncake", "nixl"}
        before = loaded(decoder)["mooncake"]
        assert answer(decoder, "alonenixl") == choices  # saved by a worker that has since gone
        assert loaded(decoder)["mooncake"] - before == 144
        assert "Mooncake listens on all interfaces" in decoder.output
        assert "Traceback" not in decoder.output, decoder.output
