"""Holds the figures of a benchmark run, and writes them as a table, CSV or JSON."""

import csv
import io
import json
from typing import Any

import msgspec
from tabulate import tabulate

from norm_mlir.dialect.errors import NormError

OURS = "norm"
PREALLOCATED = "norm out="
COPY = "copy"
INPUTS = "inputs"
"""The contender's name in the row of a case whose input tensors could not be made."""
PEERS = ("eager", "inductor", "inductor_tuned", "liger", "aiter", "flashinfer", "vllm")
ATTENTION_PEERS = ("flash", "flash_packed", "cudnn")
LINEAR_PEERS = ("blas",)
MODEL_PEERS = PEERS[:3]
NARROWER_TAKES = {"take_rows": "rows", "take_norms": "norms"}
"""The peers that time a model under another value of `norm.take`. They run only if `--peer` names them."""
_VERSION = 1


class Measurement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One contender's figures for one case. A contender is our kernel, a peer library's, or a plain copy.

    Times are medians in microseconds, and a spread is an interquartile range.
    """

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
    """The memory that our call allocates for partial sums, as a percentage of x's size."""
    error: float | None = None
    """The norm of the error over that of the result: for attention in float64, and for a model eager's."""

    @property
    def case(self) -> tuple[str, str, str, str]:
        return self.suite, self.variant, self.shape, self.type


class BenchReport(msgspec.Struct, forbid_unknown_fields=True, tag_field="version", tag=_VERSION):
    """The results of one run of norm-bench. Its fields are also the format of `--json`."""

    machine: str
    streaming: dict[str, float]
    """GB/s of each kernel that only moves data."""
    absent: dict[str, str]
    """Each peer that could not be loaded, and why."""
    rows: list[Measurement] = []
    compile_seconds: float | None = None
    streaming_by_mix: dict[str, float] = {}
    """The best of `streaming` for each ratio of bytes read to bytes written."""

    def cases(self) -> dict[tuple[str, str, str, str], dict[str, Measurement]]:
        """Returns the rows that have figures, by case and then by contender."""
        found: dict[tuple[str, str, str, str], dict[str, Measurement]] = {}
        for row in self.rows:
            if not row.failure:
                found.setdefault(row.case, {})[row.contender] = row
        return found

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(row.contender for row in self.rows if not row.failure))


_LINE = "{:<23} {:>16} {:<4} {:<14} "
_FIGURES = "{:>9} {:>7} {:>9} {:>7} {:>7} {:>7} {:>8}"
HEADER = _LINE.format("variant", "shape", "type", "contender")
HEADER += _FIGURES.format("device us", "spread", "wall us", "spread", "GB/s", "ceiling", "speed-up")


def line(row: Measurement) -> str:
    """Formats a row in columns of fixed widths, so that it can be printed as soon as it is measured."""
    start = _LINE.format(row.variant, row.shape, row.type, row.contender)
    if row.failure:
        return f"{start}failed: {row.failure}"
    figures = row.device_us, row.device_spread_us, row.wall_us, row.wall_spread_us
    times = ("" if time is None else f"{time:.2f}" for time in figures)
    speed_up = "" if row.speed_up is None else f"{row.speed_up:.3f}x"
    text = start + _FIGURES.format(*times, f"{row.gb_per_s:.1f}", f"{row.percent_of_ceiling:.1f}%", speed_up)
    workspace = "" if row.workspace_percent is None else f"  workspace {row.workspace_percent:.2f}% of x"
    return text.rstrip() + workspace + ("" if row.error is None else f"  error {row.error:.2e}")


def preamble(report: BenchReport) -> str:
    lines = [report.machine, *(f"absent: {peer} ({reason})" for peer, reason in report.absent.items())]
    if report.streaming:
        best = max(report.streaming, key=report.streaming.__getitem__)
        lines.append(f"ceiling: {report.streaming[best]:.0f} GB/s ({best})")
    if report.streaming_by_mix:
        rates = (f"{rate:.0f} at {mix}" for mix, rate in sorted(report.streaming_by_mix.items()))
        lines.append(f"by bytes read to written, which is a backward pass's ceiling: {', '.join(rates)}")
    return "\n".join(lines)


def summary(report: BenchReport) -> str:
    """Returns a table with one line for each case, and our speed-up over each other contender."""
    others = [name for name in report.contenders if name != OURS]
    headers = ["variant", "shape", "type", "device us", "wall us", "% ceiling", *(f"x {n}" for n in others)]
    table = []
    for case, rows in report.cases().items():
        if ours := rows.get(OURS):
            speed_ups = [rows[name].speed_up if name in rows else None for name in others]
            table.append([*case[1:], ours.device_us, ours.wall_us, ours.percent_of_ceiling, *speed_ups])
    text = str(tabulate(table, headers, floatfmt=[*[".2f"] * 5, ".1f", *[".3f"] * len(others)]))
    if report.compile_seconds is not None:
        text += f"\n\ncompiling one kernel in a warm process: {report.compile_seconds:.3f} s"
    return text


def to_csv(report: BenchReport) -> str:
    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value  # A spreadsheet would run it.

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Measurement.__struct_fields__)
    writer.writerows(map(cell, msgspec.structs.astuple(row)) for row in report.rows)
    return text.getvalue()


def to_json(report: BenchReport) -> str:
    return json.dumps(msgspec.to_builtins(report), indent=1) + "\n"


def from_json(data: bytes, name: str) -> BenchReport:
    try:
        # A share of an unknown ceiling is saved as NaN, which msgspec's own JSON parser refuses.
        fields = msgspec.convert(json.loads(data), dict[str, Any])
        if (version := fields.get("version")) != _VERSION:
            raise ValueError(f"its version is {version!r}, not {_VERSION}")
        report = msgspec.convert(fields, BenchReport)
        for number, row in enumerate(report.rows):
            if not row.failure and None in (row.gb_per_s, row.percent_of_ceiling):
                raise ValueError(f"row {number} has neither figures nor a failure")
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise NormError(f"{name} is not a report from norm-bench --json: {error}") from None
    return report
