"""Connectors and stores on pools that are a GPU's, or act like it."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from ekiden import EkidenError
from ekiden.kv_transfer.memory import Mirror
from ekiden.protocol.events import Settled, Span, Stuck, Transfer
from tests.support import tiny_models
from tests.support.connector_harness import FakeDevicePool, hand_off_between_devices
from tests.support.servers import Server, wait_for
from tests.support.services import install_plugins, need, private_network

INTO_BLOCK_1 = Transfer(7, "relay", b"", (Span(0, (0,), (1,)),))


@pytest.mark.parametrize("connector", ["tcp", "relay"])
def test_blocks_move_between_gpus_and_hosts(connector, tmp_path, monkeypatch):
    install_plugins(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    asyncio.run(hand_off_between_devices(connector))


@pytest.fixture
def gpu():
    memory, events = np.ones((2, 8), np.uint8), []
    device_pool = FakeDevicePool(memory, 0)
    mirror = Mirror([device_pool], events.append)

    def report(event):
        count = len(events)
        mirror.report(event)
        return wait_for(lambda: events[count:], "a report")[0]

    return SimpleNamespace(memory=memory, device_pool=device_pool, mirror=mirror, report=report)


def test_a_late_copy_for_an_ended_lease_spoils_no_block_that_is_arriving(gpu):
    read, gate = gpu.device_pool.read, threading.Event()
    gpu.device_pool.read = lambda *arguments: gate.wait(30) and read(*arguments)
    late = gpu.mirror.refresh([(0, 1)])
    gpu.mirror.expect(INTO_BLOCK_1)
    gpu.mirror.arrays[0][1] = 9
    gate.set()
    late.result()
    assert gpu.report(Settled(7, True)).ok
    assert gpu.memory[:, 0].tolist() == [1, 9]
    gpu.memory[1] = 5
    gpu.mirror.refresh([(1,)]).result()
    assert gpu.mirror.arrays[0][:, 0].tolist() == [1, 5]


def test_a_failed_transfer_never_reaches_the_gpu_and_a_failed_copy_fails_its_transfer(gpu):
    gpu.mirror.expect(INTO_BLOCK_1)
    for event in (Stuck(7), Settled(7, False)):
        assert gpu.report(event) == event
    assert gpu.memory.all()
    gpu.device_pool.buffer = lambda size: bytearray(2**62)
    gpu.mirror.expect(INTO_BLOCK_1)
    assert gpu.report(Settled(7, True)) == Settled(7, False)


def test_a_cache_too_large_to_mirror_is_refused_with_the_remedies():
    pool = SimpleNamespace(shape=(2, psutil.virtual_memory().total))
    with pytest.raises(EkidenError, match="Lower --kv-cache-memory-bytes, or use --connector tcp"):
        Mirror([pool], None)


def hand_off_and_restart(connector, folder):
    pytest.importorskip("triton")
    model, prompt = tiny_models.cached("llama", num_hidden_layers=1), list(range(100, 135))
    flags = ("--device", "cuda", "--kv-store", (folder / "store").as_uri())
    split = ("--prefill", 1, "--decode", 1, "--min-remote-prefill-tokens", 0)
    settings = {"max_tokens": 2, "logprobs": 1, "ignore_eos": True}
    env = install_plugins(folder)
    with Server(*flags, *split, "--connector", connector, model=model, env=env) as server:
        (first,) = server.complete(prompt, **settings)["choices"]
        assert server.worker("decode")["prompt_tokens"]["loaded"] == {connector: 34}
        server.wait_idle()
        assert "Traceback" not in server.output, server.output
    with Server(*flags[2:], "--kv-cache-memory-bytes", "16M", model=model) as on_cpu:
        (stored,) = on_cpu.complete(prompt, **settings)["choices"]
        assert on_cpu.worker()["prompt_tokens"]["loaded"] == {"file": 32}
        (computed,) = on_cpu.complete(prompt, cache_salt="new", **settings)["choices"]
    for choice in (first, stored):
        scores = choice["logprobs"]["token_logprobs"]
        assert scores == pytest.approx(computed["logprobs"]["token_logprobs"], abs=1e-3)


@pytest.mark.slow
def test_cuda_engines_hand_off_over_another_packages_connector_and_fill_a_store(tmp_path):
    hand_off_and_restart("relay", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["nixl", "mooncake"])
def test_cuda_engines_hand_off_over_a_library(library, tmp_path):
    need(library)
    with private_network():
        hand_off_and_restart(library, tmp_path)
