"""norm-bench: times our kernels beside their peers and the machine's streaming bandwidth."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tqdm import tqdm

from norm_mlir._measure import report as reports
from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.cases import Case
from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.model_cases import MODELS, ModelCase
from norm_mlir._measure.report import (
    ATTENTION_PEERS,
    INPUTS,
    LINEAR_PEERS,
    MODEL_PEERS,
    NARROWER_TAKES,
    OURS,
    PEERS,
    PREALLOCATED,
    BenchReport,
)
from norm_mlir._program import machine_for
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.types import BF16
from norm_mlir.dialect.user_input import read_file
from norm_mlir.runtime.machine import default_target
from norm_mlir.tools import command, workload

if TYPE_CHECKING:
    from norm_mlir._measure.timed.run import Bench

_ALL_PEERS = PEERS + ATTENTION_PEERS + LINEAR_PEERS
_PEERS_OF = {Case: PEERS, AttentionCase: ATTENTION_PEERS, LinearCase: LINEAR_PEERS}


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
        workload.one_of("peer", (*_ALL_PEERS, *NARROWER_TAKES, "none")),
        f"{', '.join(_ALL_PEERS)}, or none (default: all); for a model also {' and '.join(NARROWER_TAKES)}",
    )
    _add_model_flags(parser)
    add("--csv", metavar="FILE", help="also write the rows as CSV; - is standard output")
    add("--json", metavar="FILE", help="also write everything as JSON; - is standard output")
    add("--plot", metavar="FILE", help="also draw a plot, in the format of its extension: png, svg, pdf")
    add("--from-json", nargs="+", metavar="FILE", help="time nothing, and report these saved runs as one")
    return parser


def _add_model_flags(parser: command.Parser) -> None:
    named = f"{', '.join(MODELS)}, or a folder or hub name with a transformers configuration"
    parser.several("--model", "NAME", str, f"time a decode step of a model with random weights: {named}")
    parser.several("--batch", "N", workload.positive, "the sequences in a model's step (default: 1)")
    for flag, default, meaning in (("--layers", 4, "layers"), ("--context", 2048, "tokens of its cache")):
        parser.add_argument(
            flag,
            type=workload.positive,
            default=default,
            metavar="N",
            help=f"the model's {meaning} (default: {default})",
        )
    parser.add_argument("--prefill", action="store_true", help="time a step that fills the model's context")
    parser.add_argument("--fp8", action="store_true", help="quantise the model's linear layers by row")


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
    if not options.model and (options.batch or options.prefill or options.fp8):
        raise NormError("--batch, --prefill and --fp8 are for --model")
    measure = _measured_models if options.model else _measured
    report, fault = (_saved(options.from_json, table), "") if options.from_json else measure(options, table)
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


def _bench(options: argparse.Namespace, peers: Sequence[str], table: TextIO) -> "Bench":
    target = machine_for(options.target, False).target
    workload.require("torch", "timing", "torch")
    with workload.step("loading PyTorch and the peers, and finding the ceiling"):
        from norm_mlir._measure.timed.run import Bench

        bench = Bench(target, peers, options.rounds, options.tuning, workload.step)
    print(reports.preamble(bench.report), "", reports.HEADER, sep="\n", file=table, flush=True)
    return bench


def _measured_models(options: argparse.Namespace, table: TextIO) -> tuple[BenchReport, str]:
    """Does for models what `_measured` does for kernels."""
    if options.input or options.suite or options.variant or options.shape or options.width:
        raise NormError("--model takes no file, --suite, --variant, --shape or --width")
    if options.tuning.entries or machine_for(options.target, False).target.name not in (
        "cpu",
        default_target(),
    ):
        raise NormError("--model runs only on this machine's target, and takes a tuning by NORM_TUNING_FILE")
    for package in ("torch", "transformers"):
        workload.require(package, "--model", "torch")
    deadline = workload.deadline(options)
    cases = [
        ModelCase(name, options.layers, batch, options.context, element, options.prefill, options.fp8)
        for name, batch, element in product(options.model, options.batch or [1], options.type or [BF16])
    ]
    from norm_mlir._measure.timed.model import config_of, measure_model

    for name in options.model:  # A misspelt one should not wait for the others.
        config_of(name)
    bench = _bench(options, [], table)
    for case in workload.progress(cases, deadline, table):
        rows = measure_model(bench, case, options.peer or MODEL_PEERS, partial(tqdm.write, file=table))
        tqdm.write("\n".join(map(reports.line, rows)), table)
        if bench.culprit:
            return bench.report, f"{bench.culprit} broke the device on {case.title}"
    return bench.report, ""


def _measured(options: argparse.Namespace, table: TextIO) -> tuple[BenchReport, str]:
    """Runs the cases. Returns the report, and a message if a device fault ended the run early."""
    deadline = workload.deadline(options)
    cases = workload.cases(options)
    kinds = dict.fromkeys(_PEERS_OF[type(case)] for case in cases)
    peers, passed = [name for names in kinds for name in names if name in (options.peer or names)], []
    bench = _bench(options, peers, table)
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
