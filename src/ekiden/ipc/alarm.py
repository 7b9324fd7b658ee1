"""Wakes a pure state machine, such as the core or the router, at its next deadline."""

import asyncio
from collections.abc import Callable

MIN_DELAY_SECONDS = 0.001  # the event loop's resolution; anything shorter would spin


class Alarm:
    """It may fire early or spuriously, so `callback` must end by calling `set` again."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handle: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def set(self, deadline: float | None, now: float) -> None:
        # Keep an earlier timer: a spurious wake-up costs less than a new timer for every token.
        if deadline is None or (self._handle is not None and self._deadline <= deadline):
            return
        self.cancel()
        self._deadline = deadline
        delay = max(deadline - now, MIN_DELAY_SECONDS)
        self._handle = asyncio.get_running_loop().call_later(delay, self._fire)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _fire(self) -> None:
        self._handle = None
        self._callback()
