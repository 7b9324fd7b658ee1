"""Traps of NIXL and Mooncake that the contract cannot set. Each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.services import need, private_network

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
START = """
import asyncio, os
from tests.support.connector_harness import hand_off_between_devices
from ekiden.plugins._harness import Harness, all_blocks
from ekiden.plugins import _connector_contract as contract
"""
# As an engine exits. With ibverbs-providers installed, NIXL's own libnl crashes in its destructor.
END = "\nos._exit(0)"


def run(script, **env):
    command = [sys.executable, "-c", START + script + END]
    result = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_nixl_over_tcp_alone_writes_nothing_late_and_outlives_its_peer():
    # On one host NIXL copies at once from shared memory. Between hosts, reads can be pending.
    need("nixl")
    script = """
with Harness("nixl") as harness:
    contract.writes_nothing_after_settling_though_a_frozen_peer_resumes(harness)
    contract.outlives_a_killed_peer_and_reads_its_successor(harness)
"""
    with private_network():
        run(script, UCX_TLS="tcp")


def test_mooncake_reads_a_restarted_peer_on_its_old_port_and_refuses_the_old_endpoint():
    need("mooncake")
    script = """
import msgspec
with Harness("mooncake") as harness:
    os.environ |= {"MC_MIN_RPC_PORT": "18001", "MC_MAX_RPC_PORT": "18002"}
    earlier = {}
    while True:
        peer = harness.new_peer()
        # Mooncake finds out that its kept connections are dead only by using them.
        assert any(harness.succeeds(harness.start(peer.endpoint, all_blocks())) for _ in range(4))
        address = msgspec.msgpack.decode(peer.endpoint)["peer"].split()[0]
        if earlier.setdefault(address, peer) is not peer:
            break
        peer.kill()
    assert not harness.succeeds(harness.start(earlier[address].endpoint, all_blocks()))
    assert harness.succeeds(harness.start(peer.endpoint, all_blocks()))
"""
    with private_network():
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")  # frees a port at once
        assert "listens on all interfaces" in run(script)


def test_nixl_registers_a_gpus_memory_and_reads_it_in_place():
    need("nixl")
    script = """
import pytest
from nixl_cu13 import _bindings
from ekiden import EkidenError
with pytest.raises(EkidenError, match="To reach a GPU"):  # it can tell that this is host memory
    asyncio.run(hand_off_between_devices("nixl"))
_bindings.VRAM_SEG = _bindings.DRAM_SEG  # it still checks each read's device number
asyncio.run(hand_off_between_devices("nixl"))
"""
    with private_network():
        assert "VRAM memory is detected as host" in run(script)


def test_mooncake_moves_blocks_between_gpus_and_hosts():
    need("mooncake")
    with private_network():
        run("asyncio.run(hand_off_between_devices('mooncake'))")
