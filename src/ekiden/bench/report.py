"""Runs workloads in turns, and presents their medians."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from ekiden.bench.client import BenchClient
from ekiden.bench.workloads import Figure, Workload
from ekiden.errors import EkidenError

FORMAT_VERSION = 1
LETTERS = "AB"


@dataclass(frozen=True, slots=True)
class Row:
    workload: str
    figure: Figure
    samples: list[list[float]]  # for each server; empty where the workload failed
    rate: float | None  # of the workload's arrivals

    @property
    def medians(self) -> list[float | None]:
        return [median(samples) if samples else None for samples in self.samples]

    @property
    def ratio(self) -> float | None:
        """The first server's median over the second's."""
        first, second, *_ = *self.medians, None
        return first / second if first is not None and second else None


@dataclass(frozen=True, slots=True)
class Report:
    clients: Sequence[BenchClient]
    turns: int
    rows: list[Row] = field(default_factory=list)
    failures: dict[tuple[str, int], str] = field(default_factory=dict)  # by workload and server


def measure(
    clients: Sequence[BenchClient],
    workloads: Mapping[str, Workload],
    turns: int,
    say: Callable[[str], None],
) -> Report:
    """A workload that fails on one server is reported, and the others go on."""
    report = Report(clients, turns)
    for client in clients:
        next(iter(workloads.values())).warm_up(client)
    for name, workload in workloads.items():
        rows = [Row(name, each, [[] for _ in clients], workload.rate) for each in workload.figures]
        report.rows.extend(rows)
        for turn in range(turns):
            # Taking turns to go first cancels a steady drift in the machine's speed.
            for server in sorted(range(len(clients)), reverse=turn % 2 == 1):
                if (name, server) not in report.failures:
                    say(f"{name}, turn {turn + 1} of {turns}: {clients[server].url}")
                    _sample(report, name, workload, server, rows)
    return report


def _sample(
    report: Report, name: str, workload: Workload, server: int, rows: Sequence[Row]
) -> None:
    try:
        for row, value in zip(rows, workload.run(report.clients[server]), strict=True):
            if value is not None:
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
    letters = LETTERS[: len(report.clients)]
    comparing = len(letters) == 2
    table = [["Workload", "Figure", "Better", *letters, *["A / B"] * comparing]]
    for row in report.rows:
        better = "higher" if row.figure.higher_is_better else "lower"
        cells = [row.workload, f"{row.figure.name}, {row.figure.unit}", better]
        for server, value in enumerate(row.medians):
            missing = "failed" if (row.workload, server) in report.failures else "-"
            cells.append(missing if value is None else row.figure.format(value))
        table.append(cells + ["-" if row.ratio is None else f"{row.ratio:#.3g}"] * comparing)
    servers = zip(letters, report.clients, strict=True)
    lines = [f"{letter}: {client.url} {client.model!r}" for letter, client in servers]
    lines += [f"Medians of {report.turns} turn{'s' * (report.turns > 1)}.", "", *align(table, 3)]
    for (name, server), message in report.failures.items():
        lines += ["", f"{name} failed on {letters[server]}. {message}"]
    return "\n".join(lines)


def align(table: list[list[str]], text_columns: int) -> list[str]:
    """Columns of words, then of numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[place]) if place < text_columns else cell.rjust(widths[place])
            for place, cell in enumerate(cells)
        )
        for cells in table
    ]
