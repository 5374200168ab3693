"""Draws the figures of a benchmark run. Importing this module needs matplotlib."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from norm_mlir._measure.report import COPY, OURS, BenchReport, Measurement

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())

_Cases = Sequence[Mapping[str, Measurement]]
_PANEL_INCHES = 3.0


def draw(report: BenchReport, format_: str) -> bytes:
    """Returns an image with a panel for each variant of a sweep, and for each shape of the other suites."""
    panels: dict[tuple[str, str], list[Mapping[str, Measurement]]] = {}
    for (suite, variant, shape, type_), rows in report.cases().items():
        titles = dict.fromkeys(("widths", "decode", "attention"), f"{variant}, {type_}") | {"sites": "sites"}
        panels.setdefault((suite, titles.get(suite, f"{shape}, {type_}")), []).append(rows)
    colours = {name: f"C{number}" for number, name in enumerate(report.contenders) if name != COPY}
    figure = Figure(figsize=(11, 0.6 + _PANEL_INCHES * max(len(panels), 1)), layout="constrained")
    figure.suptitle(report.machine, parse_math=False)
    for number, ((suite, title), cases) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, number)
        (_lines if suite == "widths" else _bars)(axes, cases, colours)
        if suite == "decode":
            axes.set_ylabel("device time, us (less is better)")
        else:
            axes.set_ylabel("% of the streaming ceiling")
            axes.axhline(100, color="grey", linestyle="--", linewidth=1)
        axes.set_title(title, loc="left", parse_math=False)
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=format_, dpi=110)
    return image.getvalue()


def _series(cases: _Cases, names: Sequence[str], figure: str) -> dict[str, list[float]]:
    return {
        name: [getattr(rows[name], figure) if name in rows else math.nan for rows in cases]
        for name in names
        if any(name in rows for rows in cases)
    }


def _lines(axes: Any, cases: _Cases, colours: Mapping[str, str]) -> None:
    def width(rows: Mapping[str, Measurement]) -> str:
        return next(iter(rows.values())).shape.rpartition("x")[2]

    cases = sorted(cases, key=lambda rows: (len(width(rows)), width(rows)))
    for name, shares in _series(cases, list(colours), "percent_of_ceiling").items():
        axes.plot(shares, "o-", label=name, color=colours[name], markersize=4, zorder=2 + (name == OURS))
    axes.set_xticks(range(len(cases)), map(width, cases), rotation=45)
    axes.set_xlabel("row length")


def _bars(axes: Any, cases: _Cases, colours: Mapping[str, str]) -> None:
    firsts = [next(iter(rows.values())) for rows in cases]
    is_decode = firsts[0].suite == "decode"  # There the launch, and not memory, is the limit.
    series = _series(cases, list(colours), "device_us" if is_decode else "percent_of_ceiling")
    step = 0.8 / max(len(series), 1)
    for number, (name, values) in enumerate(series.items()):
        places = [case - 0.4 + step * (number + 0.5) for case in range(len(cases))]
        axes.bar(places, values, step, label=name, color=colours[name])
    label = {"decode": "{0.shape}", "attention": "{0.shape}", "sites": "{0.variant}\n{0.shape}"}
    labels = [label.get(row.suite, "{0.variant}").format(row) for row in firsts]
    axes.set_xticks(range(len(cases)), labels, rotation=25, ha="right", fontsize=8, parse_math=False)
