"""Runs workloads in turns, and presents their medians."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from ekiden.bench.client import Client
from ekiden.bench.workloads import WORKLOADS, Figure
from ekiden.errors import EkidenError

FORMAT_VERSION = 1
_LETTERS = "AB"


@dataclass(frozen=True, slots=True)
class Row:
    workload: str
    figure: Figure
    samples: list[list[float]]  # for each server; empty where the workload failed

    @property
    def medians(self) -> list[float | None]:
        return [median(samples) if samples else None for samples in self.samples]

    @property
    def ratio(self) -> float | None:
        """The first server's median over the second's."""
        first, second, *_ = *self.medians, None
        return first / second if first and second else None


@dataclass(frozen=True, slots=True)
class Report:
    clients: Sequence[Client]
    turns: int
    rows: list[Row] = field(default_factory=list)
    failures: dict[tuple[str, int], str] = field(default_factory=dict)  # by workload and server


def measure(
    clients: Sequence[Client], names: Sequence[str], turns: int, say: Callable[[str], None]
) -> Report:
    """A workload that fails on one server is reported, and the others go on."""
    report = Report(clients, turns)
    for client in clients:
        client.complete(32, 8)  # warms the server up
    for name in names:
        rows = [Row(name, figure, [[] for _ in clients]) for figure in WORKLOADS[name].figures]
        report.rows.extend(rows)
        for turn in range(turns):
            # Taking turns to go first cancels a steady drift in the machine's speed.
            for server in sorted(range(len(clients)), reverse=turn % 2 == 1):
                if (name, server) not in report.failures:
                    say(f"{name}, turn {turn + 1} of {turns}: {clients[server].url}")
                    _sample(report, name, server, rows)
    return report


def _sample(report: Report, name: str, server: int, rows: Sequence[Row]) -> None:
    try:
        for row, value in zip(rows, WORKLOADS[name].run(report.clients[server]), strict=True):
            row.samples[server].append(value)
    except EkidenError as error:
        report.failures[name, server] = str(error)
        for row in rows:
            row.samples[server].clear()


def as_json(report: Report) -> dict[str, object]:
    return {
        "version": FORMAT_VERSION,
        "turns": report.turns,
        "servers": [{"url": client.url, "model": client.model} for client in report.clients],
        "results": [
            {
                "workload": row.workload,
                "figure": row.figure.name,
                "unit": row.figure.unit,
                "higher_is_better": row.figure.higher_is_better,
                "medians": row.medians,
                "ratio": row.ratio,
                "samples": row.samples,
            }
            for row in report.rows
        ],
        "failures": [
            {"workload": name, "url": report.clients[server].url, "message": message}
            for (name, server), message in report.failures.items()
        ],
    }


def as_table(report: Report) -> str:
    letters = _LETTERS[: len(report.clients)]
    comparing = len(letters) == 2
    table = [["Workload", "Figure", "Better", *letters, *["A / B"] * comparing]]
    for row in report.rows:
        better = "higher" if row.figure.higher_is_better else "lower"
        cells = [row.workload, f"{row.figure.name}, {row.figure.unit}", better]
        cells += ["failed" if value is None else f"{value:,.1f}" for value in row.medians]
        table.append(cells + ["-" if row.ratio is None else f"{row.ratio:#.3g}"] * comparing)
    servers = zip(letters, report.clients, strict=True)
    lines = [f"{letter}: {client.url} {client.model!r}" for letter, client in servers]
    lines += [f"Medians of {report.turns} turn{'s' * (report.turns > 1)}.", "", *_align(table)]
    for (name, server), message in report.failures.items():
        lines += ["", f"{name} failed on {letters[server]}. {message}"]
    return "\n".join(lines)


def _align(table: list[list[str]]) -> list[str]:
    """Three columns of words, then numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[place]) if place < 3 else cell.rjust(widths[place])
            for place, cell in enumerate(cells)
        )
        for cells in table
    ]
