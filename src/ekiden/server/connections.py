"""Bounds how many HTTP connections there are, and how long one may take to ask for something."""

import asyncio
import logging
import resource
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

from ekiden.server.limits import MAX_HEADER_SECONDS
from ekiden.server.refusals import Refusal

_SPARE_FILES = 256  # for the links to workers, the trials of grammars, and the like

log = logging.getLogger(__name__)


def make_protocol(wanted_connections: int) -> type[asyncio.Protocol]:
    """The protocol class for one server."""
    limit = _make_room(wanted_connections)
    idle: dict[H11Protocol, None] = {}  # those with no request in progress, longest first

    class Connection(H11Protocol):
        _alarm: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(self.connections) > limit:
                if not idle:
                    transport.write(_refusal(limit))
                    _drop(self)
                    return
                _drop(next(iter(idle)))
            self._watch(started=True)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._watch(started=True)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._watch(started=False)  # until a byte comes, uvicorn's keep-alive timer runs

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._unwatch()

        def _watch(self, started: bool) -> None:
            if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
                self._unwatch()
                return
            idle[self] = None
            if started and self._alarm is None:
                self._alarm = self.loop.call_later(MAX_HEADER_SECONDS, _drop, self)

        def _unwatch(self) -> None:
            idle.pop(self, None)
            if self._alarm is not None:
                self._alarm.cancel()
                self._alarm = None

    def _drop(connection: H11Protocol) -> None:
        idle.pop(connection, None)
        connection.connections.discard(connection)
        if connection.transport.get_write_buffer_size():  # closing would wait for the reader
            connection.transport.abort()
        else:
            connection.transport.close()

    return Connection


def _make_room(wanted: int) -> int:
    """Raise the limit on open files if need be, and return how many connections fit under it."""
    needed = wanted + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    if soft >= needed:
        return wanted
    fitting = min(max(soft - _SPARE_FILES, soft // 2), wanted)
    log.warning("The limit on open files (ulimit -n) leaves room for %d connections.", fitting)
    return fitting


def _refusal(limit: int) -> bytes:
    message = f"All {limit:,} connections are busy. Try again, or raise --max-connections."
    body = Refusal(503, message, code="too_many_connections").body()
    return (
        b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
        b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )
