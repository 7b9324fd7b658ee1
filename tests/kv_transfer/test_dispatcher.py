"""A core's commands, carried out on real stores that are healthy, damaged, hung and down."""

import asyncio
import signal
import threading

import pytest

from ekiden.kv_transfer.stores import client
from ekiden.kv_transfer.stores.memory import MemoryStore
from ekiden.protocol.events import Cancel, Fetch, Lookup, Span
from tests.support.connector_harness import ConnectorHarness, blocks, run_scenario
from tests.support.servers import free_port
from tests.support.services import mooncake_master, private_network, redis_server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.5)


@pytest.mark.parametrize("gpus", [(None, None), (0, None), (None, 0)], ids=str)
def test_groups_that_share_a_key_keep_their_bytes_and_blocks_are_free_once_settled(gpus, tmp_path):
    async def save(harness):
        await harness.save(blocks(groups=(0, 1)))
        harness.pools[0].fill(0)

    async def load(harness):
        assert await harness.has(blocks(2) + blocks(1, name=b"new")) == (True, True, False)
        assert await harness.fetch(blocks(groups=(0, 1)))
        assert not await harness.fetch(blocks(1, name=b"new"))

    run_scenario(save, tmp_path.as_uri(), gpu=gpus[0])
    run_scenario(load, tmp_path.as_uri(), gpu=gpus[1])


DAMAGE = {
    "version": lambda data, other: data[:3] + b"\x02" + data[4:],
    "checksum": lambda data, other: data[:9] + bytes([data[9] ^ 1]) + data[10:],
    "last byte": lambda data, other: data[:-1] + bytes([data[-1] ^ 128]),
    "cut off": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "longer": lambda data, other: data + b"\0",
    "another key's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_entries_are_refused_and_then_saved_afresh(damage, tmp_path, caplog):
    async def scenario(harness):
        await harness.saved(blocks(300))
        files = sorted(tmp_path.glob("*/*.kv"))
        for file, other in zip(files[::3], files[1::3], strict=True):
            file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
        assert not await harness.fetch(blocks(300))
        await harness.save(blocks(300))

    async def healed(harness):
        assert await harness.fetch(blocks(300))

    run_scenario(scenario, tmp_path.as_uri())
    run_scenario(healed, tmp_path.as_uri())
    assert len(caplog.records) == 1


@pytest.mark.slow
def test_a_frozen_server_is_left_out_until_it_resumes_and_its_late_answer_lands_nowhere(caplog):
    async def scenario(harness):
        await harness.saved(blocks(8))
        server.send_signal(signal.SIGSTOP)
        op, cancelled = harness.begin(Fetch, harness.name, blocks(8))
        await asyncio.sleep(0.05)
        harness.dispatcher.execute(Cancel(op, harness.name))
        assert not (await cancelled).ok
        assert not caplog.records  # it settled before the store was even thought slow
        assert not await harness.fetch(blocks(8))
        _, found = harness.begin(Lookup, harness.name, ((0, b"0"),))
        await asyncio.sleep(0)
        assert found.result().present == (False,)
        await harness.save(blocks(8, name=b"new"))
        harness.pools[0].fill(0)
        server.send_signal(signal.SIGCONT)
        while not all(await harness.has(blocks(8))):
            await asyncio.sleep(0.05)
        assert not harness.pools[0].any()
        assert await harness.fetch(blocks(8))

    with redis_server() as server:
        run_scenario(scenario, f"redis://127.0.0.1:{server.port}")
    assert ["took over" in message for message in caplog.messages] == [True]


def test_a_fetch_that_is_cancelled_before_it_begins_still_settles():
    async def scenario(harness):
        op, reply = harness.begin(Fetch, harness.name, blocks(1))
        harness.dispatcher.execute(Cancel(op, harness.name))
        assert not (await reply).ok

    run_scenario(scenario, "memory://")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "mooncake"])
def test_a_server_that_starts_late_and_restarts_is_used_whenever_it_is_there(kind, caplog):
    async def scenario(harness):
        for life in (b"first", b"second"):
            assert await harness.has(blocks(1)) == (False,)
            with start(port=port):
                await harness.saved(blocks(8, name=life))
                assert await harness.fetch(blocks(8, name=life))
            assert not await harness.fetch(blocks(8, name=life))

    start = redis_server if kind == "redis" else mooncake_master
    with private_network():
        port = free_port()
        with start(port=port):  # skips if it is not installed
            pass
        run_scenario(scenario, f"{kind}://127.0.0.1:{port}" + "?size=16MiB" * (kind == "mooncake"))
    assert sum(f"The {kind} store" in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_a_full_server_still_serves_what_it_has(caplog):
    async def scenario(harness):
        await harness.saved(blocks(8))
        admin.config_set("maxmemory", 1)
        await harness.save(blocks(8, name=b"new"))
        while not caplog.records:
            await asyncio.sleep(0.01)
        assert await harness.fetch(blocks(8))
        assert {admin.ttl(key) > 500 for key in admin.keys("ekiden:*")} == {True}

    with redis_server() as server:
        admin = pytest.importorskip("redis").Redis("127.0.0.1", server.port)
        run_scenario(scenario, f"redis://127.0.0.1:{server.port}?ttl=600")
    assert ["cannot save" in message for message in caplog.messages] == [True]


@pytest.mark.slow
def test_a_wrong_password_is_reported_but_not_shown(caplog):
    async def scenario(harness):
        assert await harness.has(blocks(1)) == (False,)

    with redis_server("--requirepass", "right") as server:
        run_scenario(scenario, f"redis://default:hunter2@127.0.0.1:{server.port}")
    assert "password" in caplog.text
    assert "hunter2" not in caplog.text


def test_saves_beyond_the_budget_are_dropped_for_the_slow_store_only(monkeypatch, tmp_path, caplog):
    gate, put = threading.Event(), MemoryStore.put
    monkeypatch.setattr(MemoryStore, "put", lambda *arguments: gate.wait(30) and put(*arguments))
    monkeypatch.setattr(client, "MAX_UNSAVED_BYTES", 10 * 512)

    async def scenario(harness):
        for start in (0, 8):
            await harness.save(blocks()[start : start + 8])
            while not all(await harness.has(blocks(start + 8), "file")):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
        gate.set()
        while not all(await harness.has(blocks(10))):
            await asyncio.sleep(0.01)
        assert await harness.has(blocks(16)) == (True,) * 10 + (False,) * 6

    run_scenario(scenario, "memory://", tmp_path.as_uri())
    assert caplog.messages == ["The memory store takes saves too slowly, so some are dropped."]


def test_a_save_that_cannot_be_copied_gives_its_budget_back(monkeypatch, caplog):
    monkeypatch.setattr(client, "MAX_UNSAVED_BYTES", 8 * 512)

    async def scenario(harness):
        with monkeypatch.context() as patch:
            patch.setattr(harness.device_pools[0], "buffer", lambda size: bytearray(2**62))
            await harness.save(blocks(8))
        await harness.saved(blocks(8))

    run_scenario(scenario, "memory://", gpu=0)
    assert ["cannot be copied (MemoryError)" in message for message in caplog.messages] == [True]


def test_each_tcp_port_that_cannot_be_reached_gets_one_warning(caplog):
    async def scenario(harness):
        peers = [ConnectorHarness(), ConnectorHarness()]
        for peer in peers:
            await peer.dispatcher.close()
        for peer in peers * 2:
            assert not (await harness.begin_read(peer, Span(0, (0,), (0,)))).ok

    run_scenario(scenario)
    assert ["--engine-port" in message for message in caplog.messages] == [True, True]
