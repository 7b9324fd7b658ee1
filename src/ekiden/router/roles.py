"""How many of the workers of `--workers` should prefill, as the load shifts.

Streams come first, since they cannot wait. They get enough decode workers to run within the ITL
target, with headroom for a burst. Prompts get the others, which then take steps of any length. When
there are workers to spare, each role gets them in proportion to its recent peak load.
"""

import math
from collections.abc import Iterable

from ekiden.router.worker import Worker

MAX_FULLNESS = 0.92  # that decode workers are sized for
EASY_FULLNESS = 0.7  # the same, while prefill is no busier than this
# In TTFT targets: how long the prefill load is averaged, and how long each role's peak is recalled.
PREFILL_AVERAGE_TTFTS = 2
PREFILL_PEAK_TTFTS = 10
DECODE_PEAK_TTFTS = 5
_BACKLOGGED_TTFTS = 0.1  # with this queue on every prefill worker, prefill is the bottleneck
_HYSTERESIS = 0.75  # of a worker, by which the wanted number must differ before a role changes


class Roles:
    """Loads are in workers."""

    def __init__(self) -> None:
        self.changes = 0
        self._prefill_load = self._prefill_peak = self._decode_peak = 0.0
        self._arrived = 0.0  # seconds of prefill, since the last update
        self._updated: float | None = None

    def observe(self, prefill_seconds: float) -> None:
        self._arrived += prefill_seconds

    def update(self, workers: Iterable[Worker], now: float) -> bool:
        """Change roles if that is due, and say whether any has changed."""
        fleet = [worker for worker in workers if worker.is_flexible and not worker.draining]
        if not fleet:
            return False
        self._measure(fleet, now)
        decode = [worker for worker in fleet if worker.role != "prefill"]
        prefill = [worker for worker in fleet if worker.role == "prefill"]
        change = self._decode_workers_wanted(len(fleet), len(decode)) - len(decode)
        # Those with the least of their present work to finish or move.
        decode.sort(key=lambda worker: worker.load)
        prefill.sort(key=lambda worker: (-worker.load.streams, worker.load.prefill_us))
        to_prefill, to_decode = decode[: max(-change, 0)], prefill[: max(change, 0)]
        for worker in to_prefill:
            worker.role = "prefill"
        for worker in to_decode:
            worker.role = "decode"
        self.changes += abs(change)
        return bool(change)

    def _measure(self, fleet: list[Worker], now: float) -> None:
        ttft = min(worker.ttft_target for worker in fleet)
        elapsed = 0.0 if self._updated is None else (now - self._updated) / ttft
        self._prefill_load *= math.exp(-elapsed / PREFILL_AVERAGE_TTFTS)
        self._prefill_load += self._arrived / (PREFILL_AVERAGE_TTFTS * ttft)
        self._arrived, self._updated = 0.0, now
        running = sum(worker.share_of(worker.running) for worker in fleet)
        waiting = max(sum(worker.fullness() for worker in fleet) - running, 0)
        # Requests that wait for a prefill are no reason for more decode workers.
        backlog = min((w.backlog_seconds(now) for w in fleet if w.role == "prefill"), default=0)
        streams = running + waiting * max(1 - backlog / (_BACKLOGGED_TTFTS * ttft), 0)
        # But their reservations do need memory.
        streams = max(streams, sum(w.load.tokens / w.info.pool_tokens for w in fleet))
        self._decode_peak = max(self._decode_peak * math.exp(-elapsed / DECODE_PEAK_TTFTS), streams)
        self._prefill_peak *= math.exp(-elapsed / PREFILL_PEAK_TTFTS)
        self._prefill_peak = max(self._prefill_peak, self._prefill_load)

    def _decode_workers_wanted(self, count: int, present: int) -> int:
        # The small terms split an idle fleet in half.
        share = (self._decode_peak + 0.01) / (self._decode_peak + self._prefill_peak + 0.02)
        spare = count - max(self._prefill_load / EASY_FULLNESS, 1)
        streams = max(
            self._decode_peak / MAX_FULLNESS, min(self._decode_peak / EASY_FULLNESS, spare)
        )
        wanted = max(streams, min(share * count, count - 1), 1)
        if present >= streams and present > 0 and abs(wanted - present) < _HYSTERESIS:
            return present
        return min(max(round(wanted), math.ceil(streams)), count)
