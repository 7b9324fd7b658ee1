"""What the router knows of each worker, and how it chooses among them."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ekiden.protocol.status import EngineInfo

CHUNK_TOKENS = 16
MAX_REMEMBERED_CHUNKS = 2**16


class Worker:
    def __init__(self, link: str, role: str, info: EngineInfo) -> None:
        self.link = link
        self.role = role
        self.info = info
        self.load = 0  # work that we sent and that has not ended, in tokens of prefill
        self.chosen_at = 0
        self.unanswered_pings = 0
        self.draining = False
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, marks: Sequence[int]) -> int:
        """A guess, from what we sent here before. The worker's own cache has the last word."""
        missing = (i for i, mark in enumerate(marks) if mark not in self._prefixes)
        return next(missing, len(marks)) * CHUNK_TOKENS

    def remember(self, marks: Sequence[int]) -> None:
        for mark in reversed(marks):
            self._prefixes[mark] = None
            self._prefixes.move_to_end(mark)
        while len(self._prefixes) > MAX_REMEMBERED_CHUNKS:
            self._prefixes.popitem(last=False)


def prefix_hashes(tokens: tuple[int, ...], cache_salt: str) -> list[int]:
    """Cheap names for a prompt's prefixes. A collision can only cost a worse choice of worker."""
    marks, mark = [], zlib.crc32(cache_salt.encode())
    for end in range(CHUNK_TOKENS, len(tokens), CHUNK_TOKENS):
        mark = hash((mark, tokens[end - CHUNK_TOKENS : end]))
        marks.append(mark)
    return marks


def choose(workers: Iterable[Worker], marks: Sequence[int], prefill: bool) -> Worker | None:
    """The worker with the least to do, less what it has cached. Another role is a last resort."""

    def cost(worker: Worker) -> tuple[bool, bool, int, int]:
        wrong_role = (worker.role == "prefill") != prefill
        work = worker.load - worker.cached_tokens(marks)
        return worker.draining, wrong_role, work, worker.chosen_at

    return min(workers, key=cost, default=None)
