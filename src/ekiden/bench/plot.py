"""Results as an SVG picture: lines against the arrival rate, and bars for everything else.

It is drawn by hand because `--plot` is in the base install, for which matplotlib is too heavy.
"""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from ekiden.bench.report import LETTERS, Report, Row
from ekiden.bench.workloads import Figure
from ekiden.errors import EkidenError

_COLOURS = (
    "#2f6fde",
    "#e8820c",
    "#2a9d5c",
    "#d1403f",
    "#8a5cd0",
    "#8c6239",
    "#d85fae",
    "#19a7b8",
    "#1b1d21",
)
_INK, _SOFT, _GRID = "#1b1d21", "#666b73", "#e3e3de"
_COLUMNS = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 320, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 300, 44, 176  # of a panel's axes
_LINE_HEIGHT = 20


def check_path(path: Path) -> None:
    """Call it before a long run, so that the run is not lost."""
    if path.suffix.lower() != ".svg":
        raise EkidenError(f"--plot draws SVG, so give {path} a name that ends in .svg.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise EkidenError(f"Cannot write {path}. Choose a folder that exists and is yours.")


def save(path: Path, svg: bytes) -> None:
    try:
        path.write_bytes(svg)
    except OSError as error:
        raise EkidenError(f"Cannot write {path}: {error.strerror}.") from None


def as_svg(report: Report) -> bytes:
    servers = zip(LETTERS, report.clients, strict=False)
    legend = [f"{letter}: {client.url!r} {client.model!r}" for letter, client in servers]
    return draw(f"Medians of {report.turns} turn{'s' * (report.turns > 1)}", legend, report.rows)


def draw(title: str, legend: Sequence[str], results: Sequence[Row]) -> bytes:
    """`legend` names the series, of which each row has one value."""
    panels = _panels(results)
    header = _LINE_HEIGHT * (len(legend) + 2)
    width = min(max(len(panels), 2), _COLUMNS) * _PANEL_WIDTH
    height = header + math.ceil(len(panels) / _COLUMNS) * _PANEL_HEIGHT
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"width": str(width), "font-family": "sans-serif", "font-size": "12"}
    _add(svg, "rect", width=width, height=height, fill="white")
    _text(svg, title, 16, 24, "start")
    for server, name in enumerate(legend):
        y = 24 + _LINE_HEIGHT * (server + 1)
        _add(svg, "rect", x=16, y=y - 10, width=10, height=10, fill=_colour(server))
        _text(svg, name, 32, y, "start", _INK)
    for place, rows in enumerate(panels):
        line, column = divmod(place, _COLUMNS)
        corner = f"translate({column * _PANEL_WIDTH} {header + line * _PANEL_HEIGHT})"
        _draw(_add(svg, "g", transform=corner), rows)
    return bytes(tostring(svg, encoding="utf-8"))


def _panels(rows: Sequence[Row]) -> list[list[Row]]:
    """One figure's rows share a panel if they differ only in their rate."""
    panels: defaultdict[tuple[str, Figure], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.rate or 0):
        swept = row.rate is not None and math.isfinite(row.rate)
        panels["" if swept else row.workload, row.figure].append(row)
    return list(panels.values())


def _draw(panel: Element, rows: Sequence[Row]) -> None:
    figure = rows[0].figure
    _text(panel, f"{figure.name}, {figure.unit}", 16, 20, "start", _INK).set("font-weight", "bold")
    top = _round_up(max((value or 0 for row in rows for value in row.medians), default=0))
    for share in (0, 0.5, 1):
        y = _height(share)
        _add(panel, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID)
        _text(panel, f"{share * top:,.10g}", _LEFT - 6, y + 4, "end")
    (_draw_lines if len(rows) > 1 else _draw_bars)(panel, rows, top)


def _draw_lines(panel: Element, rows: Sequence[Row], top: float) -> None:
    rates = [row.rate or 0 for row in rows]
    xs = [_LEFT + (_RIGHT - _LEFT) * rate / rates[-1] for rate in rates]
    labelled = -math.inf
    for rate, x in zip(rates, xs, strict=True):
        if x - labelled > 24:
            _text(
                panel, f"{rate:.3g}" if rate < 1000 else f"{rate:.0f}", labelled := x, _BOTTOM + 16
            )
    _text(panel, "arrivals, requests/s", (_LEFT + _RIGHT) / 2, _BOTTOM + 32)
    for server, values in enumerate(zip(*(row.medians for row in rows), strict=True)):
        colour = _colour(server)
        points = [(x, _height(v / top)) for x, v in zip(xs, values, strict=True) if v is not None]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        _add(panel, "polyline", points=path, fill="none", stroke=colour).set("stroke-width", "2")
        for x, y in points:
            _add(panel, "circle", cx=x, cy=y, r=3.5, fill=colour)


def _draw_bars(panel: Element, rows: Sequence[Row], top: float) -> None:
    (row,) = rows
    step = (_RIGHT - _LEFT) / len(row.medians)
    width = min(60, 0.8 * step)
    _text(panel, row.workload, (_LEFT + _RIGHT) / 2, _BOTTOM + 16)
    for server, value in enumerate(row.medians):
        x, y = _LEFT + step * (server + 0.5), _height((value or 0) / top)
        _add(
            panel,
            "rect",
            x=x - width / 2,
            y=y,
            width=width,
            height=_BOTTOM - y,
            fill=_colour(server),
        )
        _text(panel, "none" if value is None else row.figure.format(value), x, y - 5, colour=_INK)


def _colour(series: int) -> str:
    return _COLOURS[series % len(_COLOURS)]


def _height(share: float) -> float:
    return _BOTTOM - share * (_BOTTOM - _TOP)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next((step * unit for step in (1, 2, 3, 4, 6, 8) if step * unit >= value), 10 * unit)


def _text(
    parent: Element, text: str, x: float, y: float, anchor: str = "middle", colour: str = _SOFT
) -> Element:
    element = _add(parent, "text", x=x, y=y, fill=colour)
    element.set("text-anchor", anchor)
    element.text = text
    return element


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    texts = {k: v if isinstance(v, str) else f"{v:.1f}" for k, v in attributes.items()}
    return SubElement(parent, tag, texts)
