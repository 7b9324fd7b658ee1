"""How many of the workers of `--workers` should prefill, as the load shifts.

Streams come first, since they cannot wait. They get enough decode workers to run within the ITL
target, with headroom for a burst. Prompts get the others, which then take steps of any length. When
there are workers to spare, each role gets them in proportion to its load.
"""

import math
from collections.abc import Iterable

from ekiden.router.worker import Worker

DECODE_FULLNESS = 0.75  # that decode workers are sized for
MEMORY_TTFTS = 3  # the prefill load is averaged over this many times the TTFT target
_HYSTERESIS = 0.75  # of a worker, by which the wanted number must differ before a role changes


class Roles:
    def __init__(self) -> None:
        self.changes = 0
        self._prefill_load = 0.0  # seconds of compute that arrive in a second
        self._arrived = 0.0
        self._updated: float | None = None

    def observe(self, prefill_seconds: float) -> None:
        self._arrived += prefill_seconds

    def update(self, workers: Iterable[Worker], now: float) -> list[Worker]:
        """Change roles if that is due, and return the new prefill workers."""
        fleet = [worker for worker in workers if worker.is_flexible and not worker.draining]
        if not fleet:
            return []
        memory = MEMORY_TTFTS * min(worker.ttft_target for worker in fleet)
        elapsed = 0.0 if self._updated is None else now - self._updated
        self._prefill_load = self._prefill_load * math.exp(-elapsed / memory)
        self._prefill_load += self._arrived / memory
        self._arrived, self._updated = 0.0, now

        decode = [worker for worker in fleet if worker.role != "prefill"]
        prefill = [worker for worker in fleet if worker.role == "prefill"]
        change = self._decode_workers_wanted(fleet, len(decode)) - len(decode)
        # Those with the least of their present work to finish or move.
        decode.sort(key=lambda worker: worker.load)
        prefill.sort(key=lambda worker: worker.load.prefill_us)
        to_prefill, to_decode = decode[: max(-change, 0)], prefill[: max(change, 0)]
        for worker in to_prefill:
            worker.role = "prefill"
        for worker in to_decode:
            worker.role = "decode"
        self.changes += abs(change)
        return to_prefill

    def _decode_workers_wanted(self, fleet: list[Worker], now: int) -> int:
        count = len(fleet)
        streams = sum(worker.fullness() for worker in fleet) / DECODE_FULLNESS  # in workers
        # The small terms split an idle fleet in half.
        share = (streams + 0.01) / (streams + self._prefill_load / DECODE_FULLNESS + 0.02)
        wanted = max(streams, min(share * count, count - 1), 1)
        if now >= streams and now > 0 and abs(wanted - now) < _HYSTERESIS:
            return now
        return min(max(round(wanted), math.ceil(streams)), count)
