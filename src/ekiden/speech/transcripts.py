"""What recent spoken answers said, since a later turn may name one by its id alone."""

import time
from collections import OrderedDict

KEPT_SECONDS = 3600
MAX_CHARACTERS = 2**24  # beyond this, the oldest go early
_ENTRY_CHARACTERS = 256  # what an entry costs besides its text


class Transcripts:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._characters = 0

    def keep(self, name: str, text: str) -> int:
        """Return the Unix time at which it is forgotten."""
        expires_at = int(time.time()) + KEPT_SECONDS
        self._entries[name] = (expires_at, text)
        self._characters += len(text) + _ENTRY_CHARACTERS
        self._forget()
        return expires_at

    def recall(self, name: str) -> str | None:
        self._forget()
        return self._entries[name][1] if name in self._entries else None

    def _forget(self) -> None:
        while self._entries:
            expires_at, text = next(iter(self._entries.values()))
            if expires_at > time.time() and self._characters <= MAX_CHARACTERS:
                return
            self._entries.popitem(last=False)
            self._characters -= len(text) + _ENTRY_CHARACTERS
