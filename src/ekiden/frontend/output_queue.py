"""The results of one client call, waiting to be read."""

import asyncio
from collections.abc import Callable, Sequence

from ekiden.errors import EkidenError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.protocol.requests import Exported, Failed, Generate, Output, Request
from ekiden.router.events import Discard, Pause, RouterEvent, Stop

MAX_UNREAD_OUTPUTS = 1024  # beyond this, generation stops until the reader catches up

_ERRORS: dict[str, type[EkidenError]] = {
    "invalid": InvalidRequestError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
}


class OutputQueue:
    def __init__(self, requests: Sequence[Request], post: Callable[[RouterEvent], None]) -> None:
        self._post = post
        self._open = {
            request.id: set(request.goal.choices) if isinstance(request.goal, Generate) else {0}
            for request in requests
        }
        self._unread: list[Output | Exported] = []
        self._failure: Failed | None = None
        self._paused = False
        self._changed = asyncio.Event()

    async def read(self) -> list[Output | Exported]:
        """All that is waiting, in order; nothing once every request has ended."""
        while not self._unread and self._open and self._failure is None:
            self._changed.clear()
            await self._changed.wait()
        if not self._unread and self._failure is not None:
            raise _ERRORS[self._failure.cause](self._failure.message)
        unread, self._unread = self._unread, []
        self._set_paused(False)
        return unread

    def stop(self, request_id: str, choice: int) -> None:
        """End one choice. Nothing more of it is read."""
        self._unread = [
            item
            for item in self._unread
            if not (isinstance(item, Output) and (item.id, item.choice) == (request_id, choice))
        ]
        self._end(request_id, choice)
        self._post(Stop(request_id, choice))

    def close(self) -> None:
        """Abort whatever still runs, and release the tickets that nobody will read."""
        unread, self._unread = self._unread, []
        for item in unread:
            if isinstance(item, Exported) and item.ticket:
                self._post(Discard(item.ticket))
        self._abort()

    def put(self, message: Output | Exported | Failed) -> None:
        if message.id not in self._open:
            return
        self._changed.set()
        if isinstance(message, Failed):
            self._failure = message
            self._abort()
            return
        self._unread.append(message)
        if isinstance(message, Exported):
            self._end(message.id, 0)
        elif message.finish:
            self._end(message.id, message.choice)
        if len(self._unread) >= MAX_UNREAD_OUTPUTS:
            self._set_paused(True)

    def _abort(self) -> None:
        requests, self._open = self._open, {}
        self._changed.set()
        for request_id in requests:
            self._post(Stop(request_id))

    def _end(self, request_id: str, choice: int) -> None:
        choices = self._open.get(request_id, set())
        choices.discard(choice)
        if not choices:
            self._open.pop(request_id, None)
        self._changed.set()

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for request_id in list(self._open):
                self._post(Pause(request_id, paused))
