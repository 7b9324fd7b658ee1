"""Where engines listen, and what they tell other hosts about it."""

import socket

import pytest

from ekiden import LLM, EkidenError
from tests.support import namespaces, tiny_models
from tests.support.servers import Server, wait_for

PROMPT = list(range(100, 160))
SMALL = ("--threads", 1, "--kv-cache-memory-bytes", "16M")


@pytest.fixture
def hosts():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.two_hosts() as pair:
        yield pair


def listening_ports(host):
    with open(f"/proc/{host.pid}/net/tcp") as table:
        rows = [line.split() for line in table][1:]
    return sorted(int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A")


@pytest.mark.slow
def test_workers_on_a_wildcard_host_hand_off_across_hosts_on_the_ports_they_are_given(hosts):
    first, second = hosts
    model, flags = tiny_models.cached("llama"), ("--host", "0.0.0.0", *SMALL, "--engine-port", 9000)
    servers = [
        Server("--role", "prefill", *flags, model=model, host=first),
        Server("--role", "decode", *flags, "--port", 8200, model=model, host=second),
    ]
    urls = ("--prefill", f"{first.address}:8000", "--decode", f"{second.address}:8200")
    with (
        servers[0] as prefill_worker,
        servers[1],
        Server(*urls, command="route", host=second) as router,
    ):
        wait_for(lambda: all(w["healthy"] for w in router.status()["workers"]), router.status)
        answer = router.complete(PROMPT)["choices"]
        assert router.worker("decode")["prompt_tokens"]["loaded"] == {"tcp": len(PROMPT) - 1}
        assert answer == prefill_worker.complete(PROMPT)["choices"]
        assert listening_ports(first) == [8000, 9000, 9001]


@pytest.mark.slow
def test_several_engines_take_consecutive_pairs_of_ports(hosts):
    flags = ("--prefill", 1, "--decode", 1, "--engine-port", 9000, *SMALL)
    with Server(*flags, model=tiny_models.cached("llama"), host=hosts[0]):
        assert listening_ports(hosts[0]) == [8000, 9000, 9001, 9002, 9003]


@pytest.mark.slow
def test_a_busy_engine_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(EkidenError, match=f"127.0.0.1:{port}: .* another --engine-port"):
            LLM(tiny_models.cached("llama"), engine_port=port, kv_cache_memory_bytes="16M")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"engine_port": 65533, "decode": 2}, "65533 to 65536, but ports end"),
        ({"engine_port": 7999}, "--port is among them"),
        ({"engine_port": 0}, "must be 1 to 65534"),
    ],
)
def test_engine_ports_that_cannot_work_are_refused(flags, complaint):
    with pytest.raises(EkidenError, match=complaint):
        LLM(**flags)
