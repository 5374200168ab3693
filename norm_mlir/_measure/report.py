"""The figures of a run, as a table, CSV and JSON."""

import csv
import dataclasses
import io
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from norm_mlir.dialect.errors import NormError

OURS = "norm"
PREALLOCATED = "norm out="
COPY = "copy"
INPUTS = "inputs"
"""Stands for a contender in the row of a case whose tensors could not be made."""
PEERS = ("eager", "inductor", "liger", "aiter", "flashinfer", "vllm")
_VERSION = 1


@dataclass(frozen=True)
class Row:
    """One contender on one case. Times are medians in microseconds; a spread is an interquartile range."""

    suite: str
    variant: str
    shape: str
    type: str
    contender: str
    device_us: float | None = None
    device_spread_us: float | None = None
    wall_us: float | None = None
    wall_spread_us: float | None = None
    gb_per_s: float | None = None
    percent_of_ceiling: float | None = None
    speed_up: float | None = None
    """This contender's device time over ours."""
    failure: str = ""
    """Why there are no figures."""
    workspace_percent: float | None = None
    """Of x's size: what our call allocates for partial sums."""

    @property
    def case(self) -> tuple[str, str, str, str]:
        return self.suite, self.variant, self.shape, self.type


@dataclass
class Report:
    machine: str
    streaming: dict[str, float]
    """GB/s of each kernel that only moves data."""
    absent: dict[str, str]
    """Each peer that could not be loaded, and why."""
    rows: list[Row] = field(default_factory=list)
    compile_seconds: float | None = None
    streaming_by_mix: dict[str, float] = field(default_factory=dict)
    """The best of `streaming` for each ratio of bytes read to bytes written."""

    def cases(self) -> dict[tuple[str, str, str, str], dict[str, Row]]:
        """The rows that have figures, by case and then by contender."""
        found: dict[tuple[str, str, str, str], dict[str, Row]] = {}
        for row in self.rows:
            if not row.failure:
                found.setdefault(row.case, {})[row.contender] = row
        return found

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(row.contender for row in self.rows if not row.failure))


def median_and_spread(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) == 1:
        return samples[0], 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return median, high - low


_LINE = "{:<23} {:>12} {:<4} {:<9} "
_FIGURES = "{:>9} {:>7} {:>9} {:>7} {:>7} {:>7} {:>8}"
HEADER = (_LINE + _FIGURES).format(
    "variant",
    "shape",
    "type",
    "contender",
    "device us",
    "spread",
    "wall us",
    "spread",
    "GB/s",
    "ceiling",
    "speed-up",
)


def line(row: Row) -> str:
    """Of fixed widths, so that rows can be printed as they come."""
    start = _LINE.format(row.variant, row.shape, row.type, row.contender)
    if row.failure:
        return f"{start}failed: {row.failure}"
    figures = row.device_us, row.device_spread_us, row.wall_us, row.wall_spread_us
    times = ("" if time is None else f"{time:.2f}" for time in figures)
    speed_up = "" if row.speed_up is None else f"{row.speed_up:.3f}x"
    text = start + _FIGURES.format(*times, f"{row.gb_per_s:.1f}", f"{row.percent_of_ceiling:.1f}%", speed_up)
    workspace = "" if row.workspace_percent is None else f"  workspace {row.workspace_percent:.2f}% of x"
    return text.rstrip() + workspace


def preamble(report: Report) -> str:
    lines = [report.machine, *(f"absent: {peer} ({reason})" for peer, reason in report.absent.items())]
    if report.streaming:
        best = max(report.streaming, key=report.streaming.__getitem__)
        lines.append(f"ceiling: {report.streaming[best]:.0f} GB/s ({best})")
    if report.streaming_by_mix:
        rates = (f"{rate:.0f} at {mix}" for mix, rate in sorted(report.streaming_by_mix.items()))
        lines.append(f"by bytes read to written, which is a backward pass's ceiling: {', '.join(rates)}")
    return "\n".join(lines)


def summary(report: Report) -> str:
    """One line for each case, with our speed-up over each other contender."""
    others = [name for name in report.contenders if name != OURS]
    table = [
        [
            *case[1:],
            ours.device_us,
            ours.wall_us,
            ours.percent_of_ceiling,
            *(rows[name].speed_up if name in rows else None for name in others),
        ]
        for case, rows in report.cases().items()
        if (ours := rows.get(OURS))
    ]
    headers = [
        "variant",
        "shape",
        "type",
        "device us",
        "wall us",
        "% ceiling",
        *(f"x {name}" for name in others),
    ]
    text = str(tabulate(table, headers, floatfmt=[*[".2f"] * 5, ".1f", *[".3f"] * len(others)]))
    if report.compile_seconds is not None:
        text += f"\n\ncompiling one kernel in a warm process: {report.compile_seconds:.3f} s"
    return text


def to_csv(report: Report) -> str:
    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value  # A spreadsheet would run it.

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(column.name for column in dataclasses.fields(Row))
    writer.writerows(map(cell, dataclasses.astuple(row)) for row in report.rows)
    return text.getvalue()


def to_json(report: Report) -> str:
    return json.dumps({"version": _VERSION, **dataclasses.asdict(report)}, indent=1) + "\n"


def from_json(data: bytes, name: str) -> Report:
    try:
        fields = json.loads(data)
        if (version := fields.pop("version")) != _VERSION:
            raise ValueError(f"its version is {version!r}, not {_VERSION}")
        report = Report(**{**fields, "rows": [Row(**row) for row in fields["rows"]]})
        preamble(report), summary(report), list(map(line, report.rows))  # They fail on values of wrong types.
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise NormError(f"{name} is not a report from norm-bench --json: {error}") from None
    return report
