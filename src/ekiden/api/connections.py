"""Bounds how many HTTP connections there are, and how long one may stall."""

import asyncio
import logging
import resource
from contextlib import suppress
from typing import cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from ekiden.api.errors import ErrorResponse
from ekiden.api.listener import BACKLOG
from ekiden.frontend.fields import limits

_SPARE_FILES = 256  # for worker links and restarts, grammar sandboxes and 429 replies
_MAX_LINGERING = 64
_GRACE_SECONDS = 0.5  # ample for a client to send its request, or to read a 429

log = logging.getLogger(__name__)


class _ConnectionPool:
    """The connections of one server."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.idle: dict[_Connection, float] = {}  # since when each has had no whole request
        self.lingering = 0


class _Connection(H11Protocol):
    pool: _ConnectionPool
    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        pool = self.pool
        if len(self.connections) >= pool.limit:
            oldest = next(iter(pool.idle), None)
            if oldest is None or self.loop.time() - pool.idle[oldest] < _GRACE_SECONDS:
                transport.set_protocol(refused := _Refused(pool))
                refused.connection_made(transport)
                return
            oldest._drop()
        super().connection_made(transport)
        self._watch_reads(started=True)
        self._watch_writes(before=0)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_reads(started=True)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch_reads(started=False)  # until a byte comes, uvicorn's keep-alive timer runs

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.pool.idle.pop(self, None)
        for timer in filter(None, (self._header_timer, self._write_timer)):
            timer.cancel()

    def _watch_reads(self, started: bool) -> None:
        serving = self.cycle is not None and not self.cycle.response_complete
        if self.transport.is_closing() or (serving and not self.cycle.more_body):
            self.pool.idle.pop(self, None)
        else:
            self.pool.idle.setdefault(self, self.loop.time())
        if serving and self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
        elif started and not serving and self._header_timer is None:
            self._header_timer = self.loop.call_later(limits.MAX_HEADER_SECONDS, self._drop)

    def _watch_writes(self, before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == before > 0:
            self._drop()
        else:
            seconds = limits.MAX_STALL_SECONDS
            self._write_timer = self.loop.call_later(seconds, self._watch_writes, unsent)

    def _drop(self) -> None:
        self.pool.idle.pop(self, None)
        self.connections.discard(self)
        self.transport.abort()  # closing would wait for the reader


class _Refused(asyncio.Protocol):
    """Sends a 429 and lingers: closing with unread data sends a reset, which may discard it."""

    def __init__(self, pool: _ConnectionPool) -> None:
        self._pool = pool

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        pool = self._pool
        message = f"All {pool.limit:,} connections are busy. Try again, or raise --max-connections."
        body = ErrorResponse(429, message, code="too_many_connections").body()
        cast(asyncio.Transport, transport).write(
            b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\n"
            b"retry-after: 1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
            % (len(body), body)
        )
        pool.lingering += 1
        seconds = _GRACE_SECONDS if pool.lingering <= _MAX_LINGERING else 0
        asyncio.get_running_loop().call_later(seconds, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.lingering -= 1


def make_protocol(wanted_connections: int) -> type[asyncio.Protocol]:
    """The protocol class for one server. Call it before the engines start, which inherit limits."""

    class Connection(_Connection):
        pool = _ConnectionPool(_raise_file_limit(wanted_connections))

    return Connection


def _raise_file_limit(wanted: int) -> int:
    """Raise the limit on open files if need be, and return how many connections fit under it."""
    ample = wanted + _SPARE_FILES + BACKLOG  # a whole backlog may be accepted before it is refused
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= ample:
        return wanted
    with suppress(ValueError, OSError):
        raised = ample if hard == resource.RLIM_INFINITY else min(ample, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    fitting = min(max(soft - _SPARE_FILES, soft // 2), wanted)
    if fitting < wanted:
        log.warning("The limit on open files (ulimit -n) leaves room for %d connections.", fitting)
    return fitting
