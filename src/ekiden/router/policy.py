"""What the router knows of each worker, and how it chooses among them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

from ekiden.protocol.cache_identity import cache_identity
from ekiden.protocol.requests import Request
from ekiden.protocol.status import EngineInfo

CHUNK_TOKENS = 16
MAX_REMEMBERED_CHUNKS = 2**16


class Worker:
    def __init__(self, link: str, role: str, info: EngineInfo) -> None:
        self.link = link
        self.role = role
        self.info = info
        self.load = 0  # work that we sent and that has not ended, in tokens of prefill
        self.num_attempts = 0
        self.chosen_at = 0
        self.unanswered_pings = 0
        self.draining = False
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def add_attempt(self, weight: int) -> None:
        assert weight >= 0, weight
        self.num_attempts += 1
        self.load += weight

    def remove_attempt(self, weight: int) -> None:
        self.num_attempts -= 1
        self.load -= weight
        assert min(self.num_attempts, self.load) >= 0, f"{self.link} ended an attempt twice"
        assert self.num_attempts or not self.load, f"{self.link} has load but no attempt"

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        """An estimate of the prefix cache hit, from the prompts that we sent here before."""
        missing = (i for i, digest in enumerate(hashes) if digest not in self._prefixes)
        return next(missing, len(hashes)) * CHUNK_TOKENS

    def remember(self, hashes: Sequence[int]) -> None:
        for digest in reversed(hashes):
            self._prefixes[digest] = None
            self._prefixes.move_to_end(digest)
        while len(self._prefixes) > MAX_REMEMBERED_CHUNKS:
            self._prefixes.popitem(last=False)


def prefix_hashes(request: Request) -> list[int]:
    """A chained hash for each chunk. A collision only costs a worse choice of worker."""
    identity = cache_identity(request)
    hashes, digest = [], xxh3_64_intdigest(identity.namespace.encode())
    for stop in range(CHUNK_TOKENS, len(request.prompt), CHUNK_TOKENS):
        digest = xxh3_64_intdigest(identity.content(stop - CHUNK_TOKENS, stop), seed=digest)
        hashes.append(digest)
    return hashes


def choose_worker(workers: Iterable[Worker], hashes: Sequence[int], prefill: bool) -> Worker | None:
    """The worker with the lowest load. A cached prefix counts against the load.

    A worker of the other role is the next resort, and a draining worker is the last.
    """

    def cost(worker: Worker) -> tuple[bool, bool, int, int]:
        wrong_role = (worker.role == "prefill") != prefill
        work = worker.load - worker.cached_tokens(hashes)
        return worker.draining, wrong_role, work, worker.chosen_at

    return min(workers, key=cost, default=None)
