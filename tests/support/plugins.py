"""Connectors and stores as another package would write them. `install_plugins` installs this."""

import json
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import msgspec

from ekiden.kv_transfer import registry
from ekiden.plugins import Settled


class Tripwire:
    """Our real connectors, with a peer that is stopped at the moment when a read of it begins.

    The file named by TRIPWIRE says which connector to use, and what to do to the peer.
    """

    def __init__(self, setup):
        self._real = {n: registry.open_connector(n, setup) for n in ("tcp", "nixl", "mooncake")}
        endpoints = {name: connector.endpoint for name, connector in self._real.items()}
        self.endpoint = msgspec.msgpack.encode((os.getpid(), endpoints))

    def start(self, transfer):
        name, fault = json.loads(Path(os.environ["TRIPWIRE"]).read_text())
        pid, endpoints = msgspec.msgpack.decode(transfer.endpoint)
        if fault:
            os.kill(pid, signal.SIGSTOP)
        if fault == "kill":
            threading.Timer(0.05, os.kill, (pid, signal.SIGKILL)).start()
        self._real[name].start(msgspec.structs.replace(transfer, endpoint=endpoints[name]))

    def cancel(self, op):
        for connector in self._real.values():
            connector.cancel(op)

    def close(self):
        for connector in self._real.values():
            connector.close()


class Relay:
    """Counts on what the guide says of the pools."""

    def __init__(self, setup):
        assert setup.pools
        assert all(pool.flags.c_contiguous and pool.dtype == "uint8" for pool in setup.pools)
        real = registry.open_connector("tcp", setup)
        self.endpoint, self.close = real.endpoint, real.close
        self.start, self.cancel = real.start, real.cancel


class Hasty:
    """Takes a cancel for a fence, which is the mistake that the contract is there to find."""

    def __init__(self, setup):
        self._report, self._open = setup.report, set()
        self._real = registry.open_connector("tcp", replace(setup, report=self._settle))
        self.endpoint, self.close = self._real.endpoint, self._real.close

    def start(self, transfer):
        self._open.add(transfer.op)
        self._real.start(transfer)

    def cancel(self, op):
        self._settle(Settled(op, False))

    def _settle(self, event):
        if event.op in self._open:
            self._open.discard(event.op)
            self._report(event)


class DictStore:
    def __init__(self, url):
        self._entries = {}

    def has(self, keys):
        return [key in self._entries for key in keys]

    def get(self, keys):
        return [self._entries.get(key) for key in keys]

    def put(self, entries):
        self._entries.update(entries)

    def delete(self, keys):
        for key in keys:
            self._entries.pop(key, None)

    def close(self):
        pass


class NeverDeletes(DictStore):
    def delete(self, keys):
        pass
