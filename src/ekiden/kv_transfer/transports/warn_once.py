"""Keeps a connector to one warning for each peer that it cannot read."""

MAX_REMEMBERED = 1024


class FailingPeers:
    def __init__(self) -> None:
        self._known: set[bytes] = set()

    def is_news(self, endpoint: bytes) -> bool:
        if endpoint in self._known:
            return False
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        self._known.add(endpoint)
        return True
