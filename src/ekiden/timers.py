"""Deadlines for code that has no clock of its own."""

import heapq
from collections.abc import Callable, Hashable


class Timers:
    """Named, cancellable actions. `now` is the last time that the event loop told us."""

    def __init__(self) -> None:
        self.now = 0.0
        self._serial = 0
        self._heap: list[tuple[float, int, Hashable]] = []
        self._live: dict[Hashable, tuple[int, Callable[[], None]]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._live

    def set(self, name: Hashable, seconds: float, action: Callable[[], None]) -> None:
        """Run `action` after `seconds`, in place of any other with this name."""
        self._serial += 1
        self._live[name] = (self._serial, action)
        heapq.heappush(self._heap, (self.now + seconds, self._serial, name))

    def cancel(self, name: Hashable) -> None:
        self._live.pop(name, None)

    def advance(self, now: float) -> None:
        self.now = now
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            _, action = self._live.pop(heapq.heappop(self._heap)[2])
            action()

    def next_deadline(self) -> float | None:
        while self._heap:
            deadline, serial, name = self._heap[0]
            live = self._live.get(name)
            if live is not None and live[0] == serial:
                return deadline
            heapq.heappop(self._heap)
        return None
