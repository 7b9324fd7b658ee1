"""What the tests of connectors and stores need around them: a private network, and servers."""

import ctypes
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.namespaces import IP
from tests.support.servers import free_port, wait_for

_CLONE_NEWNET = 0x40000000
_MODULES = {"nixl": "nixl_cu13", "mooncake": "mooncake", "redis": "redis"}


def need(*extras):
    for extra in extras:
        if importlib.util.find_spec(_MODULES[extra]) is None:
            pytest.skip(f"needs the {extra} extra")
    if "mooncake" in extras:
        try:
            for library in ("libibverbs.so.1", "libnuma.so.1", "libcurl.so.4"):
                ctypes.CDLL(library)
        except OSError as error:
            pytest.skip(f"Mooncake needs a system library: {error}")


@contextmanager
def private_network():
    """Move this thread, and whatever it starts, to a network that has only a loopback.

    Mooncake listens on every interface, and UCX looks at them all. Unlike a `namespaces.Host`,
    this takes the test along, so that it can reach any port.
    """
    if sys.platform != "linux" or IP is None:
        pytest.skip("a private network needs Linux and iproute2")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        # Entering the network that we are in proves that we could come back to it.
        if libc.setns(home.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            pytest.skip("a private network needs root, or `unshare -rn`")
        try:
            subprocess.run([IP, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def _listening(command, port):
    def answers():
        assert process.poll() is None, f"{command[0]} exited"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), cwd=folder, **quiet)
        process.port = port
        try:
            wait_for(answers, f"{command[0]} to listen")
            yield process
        finally:
            process.kill()
            process.wait()


def redis_server(*flags, port=None):
    need("redis")
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        pytest.skip("needs redis-server or valkey-server")
    port = port or free_port()
    return _listening([program, "--bind", "127.0.0.1", "--port", port, "--save", "", *flags], port)


def mooncake_master(port=50051):
    """Only inside `private_network`."""
    need("mooncake")
    assert not any(
        a.netmask for n, some in psutil.net_if_addrs().items() if n != "lo" for a in some
    )
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
    return _listening([sys.executable, "-m", "mooncake.cli", *flags], port)


def install_plugins(folder):
    """Install tests/support/plugins.py as a third party would. Returns the environment for it."""
    info = folder / "relay_plugins-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: relay-plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[ekiden.connectors]\n"
        "tripwire = relay_plugins:Tripwire\n"
        "relay = relay_plugins:Relay\n"
        "hasty = relay_plugins:Hasty\n"
        "[ekiden.stores]\n"
        "dict = relay_plugins:DictStore\n"
        "never-deletes = relay_plugins:NeverDeletes\n"
    )
    shutil.copy(Path(__file__).with_name("plugins.py"), folder / "relay_plugins.py")
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}
