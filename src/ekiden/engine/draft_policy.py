"""When drafting with a model pays, from measured acceptance and measured step times."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np

RISK_SHARE = 0.02  # of a stream's decoding time, that drafting may lose before it has saved any
# An answer is expected to be as long as the median of the last few, and the first one this long.
RECENT_ANSWERS, FIRST_ANSWER_TOKENS = 8, 96
FORGET_STEPS = 200  # after which a step's time no longer counts
PROBE_STEPS = 32  # with no drafting, after which a pass is tried, as it may have become faster
_SAMPLES = 3  # of each step size

# With SmolLM2-135M drafting chat for the 1.7B, greedy or at temperature 0.8, a token of
# probability p is accepted about p ** 0.8 of the time, and 60 to 70% of all tokens are.
_PROBABILITY_EXPONENT = 0.8
_PRIOR_RATE = 0.65
_PRIOR_TOKENS = 2.0
_DECAY = 0.9  # of what a stream's earlier draft tokens showed, with each new one
_IDLE_DECAY = 0.97  # the same with each step, so that a stream that stopped drafting tries again


class StepTimes:
    """The target's seconds by the number of rows.

    The cost model is linear, but a few rows are not: they are nearly free until a tile is full.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._samples: defaultdict[int, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )

    def add(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self._samples[rows].append((self._steps, seconds))

    def recent(self, rows: int) -> list[float]:
        samples = self._samples[rows]
        return [seconds for step, seconds in samples if self._steps - step < FORGET_STEPS]

    def curve(self, rows: int, more: int, row_seconds: float) -> list[float] | None:
        """Seconds with 0 to `more` rows added. None until a step with none added has been timed.

        Larger sizes than were timed are tried one at a time, expecting `row_seconds` for the row.
        """
        recent = {size: self.recent(size) for size in sorted(self._samples) if size >= rows}
        if not recent.get(rows):
            return None
        known = {rows: min(recent.pop(rows))}
        for size, times in recent.items():
            expected = known[rows] + (size - rows) * row_seconds
            if len(times) > 1 or (times and times[0] <= expected):  # one slow step may be a stall
                known[size] = min(times)
        largest = max(known)
        known[largest + 1] = known[largest] + row_seconds
        sizes = range(rows, rows + more + 1)
        curve = np.interp(sizes, list(known), list(known.values()), right=np.inf)
        return [float(seconds) for seconds in np.minimum.accumulate(curve[::-1])[::-1]]


class Acceptance:
    """How often one stream's draft tokens are right."""

    def __init__(self) -> None:
        self._drafted = self._accepted = self._expected = 0.0

    @property
    def rate(self) -> float:
        """The chance of a token that is not yet drafted."""
        return (self._accepted + _PRIOR_TOKENS * _PRIOR_RATE) / (self._drafted + _PRIOR_TOKENS)

    def chance(self, probability: float) -> float:
        """The chance of one to which the draft model gave this probability."""
        scale = (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)
        return min(scale * _prior_chance(probability), 1.0)

    def add(self, probability: float, accepted: bool) -> None:
        self._decay(_DECAY)
        self._drafted += 1
        self._accepted += accepted
        self._expected += _prior_chance(probability)

    def idle(self) -> None:
        self._decay(_IDLE_DECAY)

    def _decay(self, factor: float) -> None:
        self._drafted *= factor
        self._accepted *= factor
        self._expected *= factor


def _prior_chance(probability: float) -> float:
    return float(probability**_PROBABILITY_EXPONENT)


class StepPlan:
    """One step's draft rows, chosen for the most tokens a second within a limit of time."""

    def __init__(self, rows: int, curve: Sequence[float], limit_seconds: float) -> None:
        self.token_seconds = curve[0] / rows  # of a token, without drafts
        self._curve = curve
        self._limit = limit_seconds
        self._tokens = float(rows)  # that the step is expected to yield
        self._added = 0
        self._drafting = 0.0  # seconds

    @property
    def spare_seconds(self) -> float:
        return self._limit - self._drafting - self._curve[self._added]

    @property
    def verifying_seconds(self) -> float:
        return self._curve[self._added]

    @property
    def draft_row_seconds(self) -> float:
        return self._curve[self._added] - self._curve[0]

    def choose(self, chances: Mapping[int, float], drafting_seconds: float = 0.0) -> list[int]:
        """The sequences that are worth one more row each, given the chance that it is accepted."""
        ranked = sorted(chances, key=chances.__getitem__, reverse=True)
        count, tokens = 0, self._tokens
        best = tokens / (self._drafting + self._curve[self._added])
        for number, name in enumerate(ranked, 1):
            tokens += chances[name]
            seconds = self._drafting + drafting_seconds + self._curve[self._added + number]
            if seconds <= self._limit and tokens / seconds > best:
                count, best = number, tokens / seconds
        return ranked[:count]

    def add_row(self, chance: float) -> None:
        self._added += 1
        self._tokens += chance

    def add_drafting(self, seconds: float) -> None:
        self._drafting += seconds

    def add_catching_up(self, seconds: float) -> None:
        """It serves later steps too, so it shortens this one's limit but not its yield."""
        self._limit -= seconds
