"""A real Ray cluster, on hosts that reach nothing else: Ray probes addresses of its own accord."""

import importlib.util
import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager

from tests.support import namespaces
from tests.support.servers import wait_for

# Ray's own settings take up to a minute to give up on a node.
_IMPATIENCE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 1000,
    "health_check_failure_threshold": 3,
}

_INSPECTOR = """
import json, os, sys, ray
from ray._private import state
answers = open(os.dup(1), "w")
os.dup2(2, 1)  # Ray prints news of its own
ray.init(sys.argv[1], log_to_driver=False)
for line in sys.stdin:
    print(json.dumps(getattr(state, line.strip())(), default=str), file=answers, flush=True)
"""


def unavailable():
    return namespaces.unavailable() if importlib.util.find_spec("ray") else "needs the ray extra"


class Cluster:
    def __init__(self, head, other, folder):
        self.head, self.other = head, other
        # `ray start` refuses an address that any process in any namespace is using.
        self._port = 20000 + os.getpid() % 10000
        self.address = f"{head.address}:{self._port}"
        self.folder = folder
        self._inspector = None
        self.env = {
            "RAY_ADDRESS": "",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def start(self, host, *flags, env=None):
        """Make a host a node, and wait until it has joined."""
        if host is self.head:
            flags += (
                "--head",
                f"--port={self._port}",
                "--include-dashboard=false",
                "--disable-usage-stats",
            )
            flags += (f"--system-config={json.dumps(_IMPATIENCE)}",)
        else:
            flags += (f"--address={self.address}",)
        flags += (f"--node-ip-address={host.address}", "--object-store-memory=80000000")
        env = {"EKIDEN_CLUSTER_KEY": ""} | (env or {})  # workers must get it from the server
        self.python(host, "-m", "ray.scripts.scripts", "start", *flags, env=env)

    def remove_other(self):
        """Leave the head alone, and wait until Ray knows it."""
        self.other.power_off()
        self.other.ip("link set eth0 up")
        wait_for(lambda: sum(node["Alive"] for node in self._ask("nodes")) == 1, "Ray to notice")

    def python(self, host, *arguments, env=None):
        environment = os.environ | self.env | (env or {})
        with tempfile.TemporaryFile("w+") as log:  # not a pipe, which Ray's daemons would hold open
            command = [*host.enter, sys.executable, *arguments]
            code = subprocess.call(command, stdout=log, stderr=log, env=environment, timeout=120)
            log.seek(0)
            output = log.read()
        assert code == 0, output
        return output

    def actors(self):
        """Every actor that the cluster has had, from Ray's own table."""
        return self._ask("actors").values()

    def close(self):
        if self._inspector is not None:
            self._inspector.kill()
            self._inspector.communicate()
            self._inspector = None

    def _ask(self, table):
        self._inspector = self._inspector or subprocess.Popen(
            [*self.head.enter, sys.executable, "-c", _INSPECTOR, self.address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self.env,
            bufsize=0,
        )
        self._inspector.stdin.write(f"{table}\n".encode())
        return json.loads(self._inspector.stdout.readline())


@contextmanager
def ray_cluster():
    """No node is started yet."""
    # Not pytest's folder, which is too deep for the names of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray") as folder,
        namespaces.two_hosts() as hosts,
        closing(Cluster(*hosts, folder)) as cluster,
    ):
        yield cluster
