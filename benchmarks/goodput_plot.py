"""Draws what `benchmarks.goodput` recorded: python -m benchmarks.goodput_plot RESULTS.jsonl OUT.svg

Where a run was repeated, the last one counts.
"""

import argparse
import json
from pathlib import Path

from ekiden.bench.plot import draw
from ekiden.bench.report import Row
from ekiden.bench.workloads import Figure

HIGHEST, WITHIN = Figure("highest rate at 90%", "requests/s"), Figure("within targets", "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--load", type=float, default=0.5, help="of the runs to draw")
    parser.add_argument("--title", default="Goodput")
    arguments = parser.parse_args()
    records = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    servers = list(dict.fromkeys(record["server"] for record in records))
    panels: dict[tuple[str, Figure], dict[str, float | None]] = {}
    for record in sorted(records, key=lambda record: "highest_rate" not in record):
        if "highest_rate" in record:
            name, figure, value = record["slice"], HIGHEST, record["highest_rate"]
        elif record["load"] == arguments.load:
            name = f"{record['slice']}, at {record['rate']:.2f} requests/s"
            figure, value = WITHIN, record["percent"]
        else:
            continue
        panels.setdefault((name, figure), {})[record["server"]] = value
    rows = [
        Row(name, figure, [[] if (v := values.get(s)) is None else [v] for s in servers], None)
        for (name, figure), values in panels.items()
    ]
    arguments.picture.write_bytes(draw(arguments.title, servers, rows))


if __name__ == "__main__":
    main()
