"""Hosts of a test's own: network namespaces that reach each other and nothing else.

They need no privileges. Run as a program, this file holds one namespace open, relays connections
into it, and ends whatever was started there as soon as its standard input closes.
"""

import functools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

UNSHARE = ("unshare", "--user", "--map-root-user", "--net")
INNER_PORT = 8000  # what `Host.url` leads to
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@functools.cache
def unavailable():
    """Why this machine cannot make hosts, or None."""
    if not (IP and shutil.which("unshare") and shutil.which("nsenter")):
        return "needs Linux, with util-linux and iproute2"
    trial = subprocess.run([*UNSHARE, IP, "link", "add", "type", "veth"], capture_output=True)
    return f"cannot make network namespaces: {trial.stderr.decode()}" if trial.returncode else None


class Host:
    """A command runs on this host if it starts with `enter`."""

    def __init__(self, address, unshare):
        self.address = address
        with socket.create_server(("127.0.0.1", 0)) as door:
            self.url = f"http://127.0.0.1:{door.getsockname()[1]}"
            self._holder = subprocess.Popen(
                [*unshare, sys.executable, "-P", __file__, str(door.fileno()), _network_of("self")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[door.fileno()],
                start_new_session=True,
            )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self.enter = (
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        )
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, IP, *words.split()], check=True)

    def processes(self):
        return _neighbours(self.pid)

    def power_off(self):
        _kill_neighbours(self.pid)

    def close(self):
        self._holder.communicate()


@contextmanager
def two_hosts():
    """Each has an interface `eth0`, which leads to the other's. Neither has any other route."""
    with ExitStack() as stack:
        first = Host("192.0.2.1", UNSHARE)
        stack.callback(first.close)
        second = Host("192.0.2.2", (*first.enter, "unshare", "--net"))
        stack.callback(second.close)
        first.ip(f"link add eth0 type veth peer name eth0 netns {second.pid}")
        for host in (first, second):
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
        yield first, second


def _network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def _neighbours(holder):
    """The live processes in a holder's namespace, all of which the test has started."""
    network, found = _network_of(holder), []
    for process in psutil.process_iter():
        with suppress(OSError):
            if process.pid != holder and _network_of(process.pid) == network:
                found.append(process)
    return found


def _kill_neighbours(holder):
    while processes := _neighbours(holder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _relay(door):
    while True:
        outer, _ = door.accept()
        try:
            inner = socket.create_connection(("127.0.0.1", INNER_PORT))
        except OSError:
            outer.close()
            continue
        for ends in ((outer, inner), (inner, outer)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=ends, daemon=True).start()


if __name__ == "__main__":
    assert _network_of("self") != sys.argv[2], "This is still the test's own namespace."
    threading.Thread(
        target=_relay, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True
    ).start()
    print("ready", flush=True)
    sys.stdin.read()
    _kill_neighbours(os.getpid())
