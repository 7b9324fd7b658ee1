"""What recent spoken answers said, since a later turn may name one by its id alone."""

import time
from collections import OrderedDict

from ekiden.errors import InvalidRequestError
from ekiden.frontend.chat_format import RecallTranscript
from ekiden.frontend.limits import MAX_BODY_BYTES

KEPT_SECONDS = 3600
MAX_CHARACTERS = 2**24  # beyond this, the oldest are evicted early
_ENTRY_CHARACTERS = 256  # what an entry costs besides its text


class Transcripts:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._characters = 0

    def keep(self, audio_id: str, text: str) -> int:
        """Return the Unix time at which it is forgotten."""
        expires_at = int(time.time()) + KEPT_SECONDS
        self._entries[audio_id] = (expires_at, text)
        self._characters += len(text) + _ENTRY_CHARACTERS
        self._forget()
        return expires_at

    def recall(self, audio_id: str) -> str | None:
        """Only reads, so the thread that processes a large request may call it."""
        expires_at, text = self._entries.get(audio_id, (0, None))
        return text if expires_at > time.time() else None

    def recaller(self) -> RecallTranscript:
        """For one conversation, whose transcripts may add up to no more than a body could hold."""
        room = MAX_BODY_BYTES

        def recall(param: str, audio_id: str | None, text: str | None) -> str:
            nonlocal room
            if text is None:
                if audio_id is None:
                    raise InvalidRequestError(f"{param}.id is required.", f"{param}.id")
                text = self.recall(audio_id)
            if text is None:
                message = f"{param}.id is unknown or has expired. Send the transcript as content."
                raise InvalidRequestError(message, param)
            if (room := room - len(text)) < 0:
                message = "The earlier answers are too long. Send fewer."
                raise InvalidRequestError(message, "messages")
            return text

        return recall

    def _forget(self) -> None:
        while self._entries:
            expires_at, text = next(iter(self._entries.values()))
            if expires_at > time.time() and self._characters <= MAX_CHARACTERS:
                return
            self._entries.popitem(last=False)
            self._characters -= len(text) + _ENTRY_CHARACTERS
