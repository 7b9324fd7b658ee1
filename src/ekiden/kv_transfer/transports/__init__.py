"""Connectors that copy KV cache blocks from one engine's memory to another's."""

import logging

MAX_WARNED_PEERS = 1024


class WarnOnce:
    """Logs one warning for each peer, so that a dead peer does not flood the log."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._warned: set[bytes] = set()

    def __call__(self, endpoint: bytes, message: str, *arguments: object) -> None:
        if endpoint in self._warned:
            return
        if len(self._warned) >= MAX_WARNED_PEERS:
            self._warned.clear()
        self._warned.add(endpoint)
        self._log.warning(message, *arguments)
