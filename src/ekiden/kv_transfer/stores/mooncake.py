"""A store in a Mooncake Store cluster.

The library's client runs in a process of its own. It holds the GIL while it connects and while it
closes, for minutes if the master is down, which would freeze the engine.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from msgspec import msgpack

from ekiden.errors import EkidenError
from ekiden.ipc import addresses
from ekiden.kv_transfer.stores import urls

PREFIX = "ekiden-"
BUFFER_BYTES = 512 * 2**20  # bounds one call; memory is used only where it is touched
CALL_SECONDS = 40  # longer than the library's own timeouts
CLOSE_SECONDS = 1

_QUIET = "MC_LOG_LEVEL" not in os.environ  # it logs each second for which the master is away


class MooncakeStore:
    def __init__(self, url: str) -> None:
        from ekiden.kv_transfer.transports.mooncake import warn_of_listeners

        self._arguments = [str(value) for value in urls.mooncake(url)]
        self._lock = threading.Lock()
        self._client: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._call("load", None)  # a missing system library is a mistake in the set-up
        warn_of_listeners("the store's entries")

    def has(self, keys: Sequence[str]) -> list[bool]:
        return list(self._call("has", [PREFIX + key for key in keys]))

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [value or None for value in self._call("get", [PREFIX + key for key in keys])]

    def put(self, entries: Mapping[str, bytes]) -> None:
        self._call("put", {PREFIX + key: value for key, value in entries.items()})

    def delete(self, keys: Sequence[str]) -> None:
        self._call("delete", [PREFIX + key for key in keys])

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _call(self, method: str, argument: object) -> Any:
        with self._lock:
            _, pipe = self._client = self._client or self._start()
            try:
                pipe.send_bytes(msgpack.encode((method, argument)))
                error, result = msgpack.decode(pipe.recv_bytes())
            except (OSError, EOFError):
                self._stop()
                raise ConnectionError("Mooncake's client has hung or crashed") from None
        if error:
            raise ConnectionError(error)
        return result

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if _QUIET else None,
            )
        return process, ours

    def _stop(self) -> None:
        if self._client is not None:
            (process, pipe), self._client = self._client, None
            pipe.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(CLOSE_SECONDS)
            process.kill()
            process.wait()


class _Client:
    """Runs in the child process. It ends when its pipe closes, so it cannot outlive the engine."""

    def __init__(self, host: str, port: int, lent_bytes: int) -> None:
        self._master = (host, port)
        self._lent_bytes = lent_bytes
        self._store: Any = None

    def serve(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                method, argument = msgpack.decode(pipe.recv_bytes())
                signal.alarm(CALL_SECONDS)  # ends this process, whoever has the GIL
                reply: tuple[str | None, object]
                try:
                    reply = (None, self._execute(method, argument))
                except (OSError, EkidenError) as error:
                    reply = (str(error), None)
                signal.alarm(0)
                pipe.send_bytes(msgpack.encode(reply))
        signal.alarm(CLOSE_SECONDS)
        if self._store is not None:
            self._store.close()  # tells the master that the lent memory is gone

    def _execute(self, method: str, argument: Any) -> Any:
        from ekiden.kv_transfer.transports.mooncake import load, protocol

        library = load("store")
        if method == "load":
            return None
        store = self._store = self._store or self._connect(library, protocol())
        if method == "has":
            return [_checked(code) == 1 for code in store.batch_is_exist(argument)]
        if method == "get":
            return store.get_batch(argument) or [b""] * len(argument)
        if method == "put":
            return _checked(store.put_batch(list(argument), list(argument.values())))
        for key in argument:
            store.remove(key, True)  # even though our own read has just leased it
        return None

    def _connect(self, library: Any, protocol: str) -> Any:
        # This fails at once if the master is down, and tells us by which address it knows us.
        with socket.create_connection(self._master, timeout=5) as probe:
            ours, master = probe.getsockname()[0], addresses.join(*probe.getpeername()[:2])
        store = library.MooncakeDistributedStore()
        _checked(
            store.setup(ours, "P2PHANDSHAKE", self._lent_bytes, BUFFER_BYTES, protocol, "", master)
        )
        return store


def _checked(code: int) -> int:
    if code < 0:
        meaning = {-200: "no room in the cluster", -900: "the master does not answer"}
        raise OSError(f"{meaning.get(code, 'Mooncake has failed')} (code {code})")
    return code


if __name__ == "__main__":
    _Client(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])).serve(Connection(0))
    os._exit(0)
