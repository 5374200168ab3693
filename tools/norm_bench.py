"""norm-bench: times our kernels beside their peers and the machine's streaming bandwidth."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from norm_mlir._measure import report as reports
from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.report import ATTENTION_PEERS, INPUTS, OURS, PEERS, PREALLOCATED, BenchReport
from norm_mlir._program import machine_for
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.user_input import read_file
from norm_mlir.tools import command, workload


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-bench",
        "Checks and times each kernel, its installed peers, and code that only moves data.\n"
        "A speed-up is the other's device time over ours.\n"
        "Exits 1 if one of our kernels fails, or if a case could not run.",
    )
    workload.add_flags(parser)
    command.add_tuning_flag(parser)
    add = parser.add_argument
    parser.several(
        "--peer",
        "NAME",
        workload.one_of("peer", (*PEERS, *ATTENTION_PEERS, "none")),
        f"{', '.join(PEERS + ATTENTION_PEERS)}, or none (default: all)",
    )
    add("--csv", metavar="FILE", help="also write the rows as CSV; - is standard output")
    add("--json", metavar="FILE", help="also write everything as JSON; - is standard output")
    add("--plot", metavar="FILE", help="also draw a plot, in the format of its extension: png, svg, pdf")
    add("--from-json", nargs="+", metavar="FILE", help="time nothing, and report these saved runs as one")
    return parser


@command.entry_point("norm-bench")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    if options.csv == options.json == "-":
        raise NormError("only one of --csv and --json can go to standard output")
    if options.plot:
        workload.require("matplotlib", "--plot", "plot")
        from norm_mlir._measure import plot

        if (format_ := Path(options.plot).suffix[1:].lower()) not in plot.FORMATS:
            raise NormError(f"--plot {options.plot}: {unknown('extension', format_, plot.FORMATS)}")
    workload.check_outputs(options.csv, options.json, options.plot)
    table = sys.stderr if "-" in (options.csv, options.json) else sys.stdout
    report, fault = (_saved(options.from_json, table), "") if options.from_json else _measured(options, table)
    print(f"\n{reports.summary(report)}", file=table)
    if options.json:
        command.write_output(options.json, reports.to_json(report))
    if options.csv:
        command.write_output(options.csv, reports.to_csv(report))
    if options.plot:
        command.write_output(options.plot, plot.draw(report, format_))
    if fault:
        raise NormError(fault)
    return int(any(row.failure and row.contender in (OURS, PREALLOCATED, INPUTS) for row in report.rows))


def _saved(paths: Sequence[str], table: TextIO) -> BenchReport:
    first, *others = (reports.from_json(read_file(path), path) for path in paths)
    for path, other in zip(paths[1:], others):
        if other.machine != first.machine:
            raise NormError(f"{paths[0]} is from {first.machine}, but {path} is from {other.machine}")
        first.rows += other.rows
    print(reports.preamble(first), "", reports.HEADER, *map(reports.line, first.rows), sep="\n", file=table)
    return first


def _measured(options: argparse.Namespace, table: TextIO) -> tuple[BenchReport, str]:
    """Runs the cases. Returns the report, and a message if a device fault ended the run early."""
    deadline = workload.deadline(options)
    target, cases = machine_for(options.target, False).target, workload.cases(options)
    workload.require("torch", "timing", "torch")
    kinds = dict.fromkeys(ATTENTION_PEERS if isinstance(case, AttentionCase) else PEERS for case in cases)
    peers, passed = [name for names in kinds for name in names if name in (options.peer or names)], []
    with workload.step("loading PyTorch and the peers, and finding the ceiling"):
        from norm_mlir._measure.timed.run import Bench

        bench = Bench(target, peers, options.rounds, options.tuning, workload.step)
    print(reports.preamble(bench.report), "", reports.HEADER, sep="\n", file=table, flush=True)
    for number, case in enumerate(workload.progress(cases, deadline, table), 1):
        rows = bench.measure(case)
        tqdm.write("\n".join(map(reports.line, rows)), table)
        if bench.culprit:
            advice = "; leave it out with --peer" if bench.culprit in peers else ""
            return bench.report, f"{bench.culprit} broke the device in case {number} of {len(cases)}{advice}"
        if any(row.contender == OURS and not row.failure for row in rows):
            passed.append(case)
    if passed:
        bench.time_compiler(passed)
    return bench.report, ""


if __name__ == "__main__":
    sys.exit(main())
