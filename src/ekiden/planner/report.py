"""Predictions for several fleets at several rates, as a table, as JSON and as a plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ekiden.bench.plot import draw
from ekiden.bench.report import Row, align
from ekiden.bench.traces import mean_rate
from ekiden.bench.workloads import Figure
from ekiden.planner.replay import MISSES, Prediction, Run

FORMAT_VERSION = 1
ENOUGH = 0.9  # the share of requests with which a fleet counts as meeting its targets
_WITHIN, _GOODPUT = Figure("within targets", "%"), Figure("goodput", "requests/s")


@dataclass(frozen=True)
class Result:
    run: Run
    prediction: Prediction

    @property
    def fleet(self) -> str:
        return self.run.layout.flags

    @property
    def rate(self) -> float:
        return mean_rate(self.run.requests)

    @property
    def percent(self) -> float:
        return 100 * self.prediction.within_targets

    @property
    def goodput(self) -> float | None:
        """Arrivals a second that meet both targets. A single burst has no rate."""
        return self.rate * self.prediction.within_targets if math.isfinite(self.rate) else None


def as_table(results: Sequence[Result]) -> str:
    table = [["Fleet", "Arrivals/s", "Goodput/s", "Within targets", *map(str.capitalize, MISSES)]]
    for result in results:
        goodput = "-" if result.goodput is None else _GOODPUT.format(result.goodput)
        rate = "at once" if result.goodput is None else _GOODPUT.format(result.rate)
        misses = [f"{result.prediction.misses[cause]:,}" for cause in MISSES]
        table.append([result.fleet, rate, goodput, f"{result.percent:.1f}%", *misses])
    return "\n".join([_title(results[0].run), "", *align(table, 1), "", *_verdicts(results)])


def as_json(results: Sequence[Result]) -> dict[str, object]:
    run = results[0].run
    return {
        "version": FORMAT_VERSION,
        "requests": len(run.requests),
        "target_ttft_ms": 1000 * run.ttft_seconds,
        "target_itl_ms": 1000 * run.itl_seconds,
        "shared_cores": run.shared_cores,
        "profile": msgspec.to_builtins(run.profile),
        "results": [
            {
                "fleet": result.fleet,
                "rate": None if result.goodput is None else result.rate,
                "goodput": result.goodput,
                "percent": result.percent,
                "misses": result.prediction.misses,
                "decisions": result.prediction.decisions,
            }
            for result in results
        ],
    }


def as_svg(results: Sequence[Result]) -> bytes:
    rows = []
    for rate, group in _by_rate(results).items():
        goodputs = [[] if result.goodput is None else [result.goodput] for result in group]
        name = f"{rate:.3g} a second" if math.isfinite(rate) else "all at once"
        rows += [Row(name, _WITHIN, [[result.percent] for result in group], rate)]
        rows += [Row(name, _GOODPUT, goodputs, rate)]
    return draw(_title(results[0].run), list(dict.fromkeys(r.fleet for r in results)), rows)


def _title(run: Run) -> str:
    return (
        f"Simulated: {len(run.requests):,} requests. Targets: first token "
        f"{1000 * run.ttft_seconds:g} ms, longest gap {1000 * run.itl_seconds:g} ms."
    )


def _verdicts(results: Sequence[Result]) -> list[str]:
    lines = []
    for rate, group in _by_rate(results).items():
        when = f"At {rate:,.4g} a second" if math.isfinite(rate) else "All at once"
        enough = [result for result in group if result.prediction.within_targets >= ENOUGH]
        best = min(enough, key=lambda r: (len(r.run.layout.roles), -r.percent), default=None)
        if best is None:
            lines.append(f"{when}, no fleet serves {ENOUGH:.0%} within the targets.")
        else:
            lines.append(f"{when}, the best of the smallest that serve {ENOUGH:.0%}: {best.fleet}")
    return lines


def _by_rate(results: Sequence[Result]) -> dict[float, list[Result]]:
    groups: dict[float, list[Result]] = {}
    for result in results:
        groups.setdefault(result.rate, []).append(result)
    return groups
