"""norm-tune: searches for the fastest schedule of each kernel, and writes a tuning file."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TextIO, cast

from tabulate import tabulate
from tqdm import tqdm

from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.cases import AnyCase, Case
from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.tune.attention_space import AttentionSpace
from norm_mlir._measure.tune.cost_model import SimulatedAttentionJudge, SimulatedJudge
from norm_mlir._measure.tune.linear_space import LinearSpace
from norm_mlir._measure.tune.search import Judge, Outcome, SearchSpace, search
from norm_mlir._measure.tune.space import Space, pins_of
from norm_mlir._program import machine_for
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import backend_of
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.schedule.record import KernelSchedule
from norm_mlir.passes.schedule.tuning_file import as_tuning, to_yaml
from norm_mlir.passes.targets import Target
from norm_mlir.runtime.machine import Machine, default_target
from norm_mlir.tools import command, workload


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-tune",
        "Searches each kernel's schedules, discards those that are wrong or spill, and records the fastest.\n"
        "For an AMD chip that is not here, it ranks by the simulator's counts, which is only an estimate.",
    )
    workload.add_flags(parser)
    add = parser.add_argument
    add(
        "-o", dest="output", default="-", metavar="FILE", help="other entries stay (default: standard output)"
    )
    add("--budget", type=workload.positive, default=32, metavar="N", help="schedules a kernel (default: 32)")
    add("--list", action="store_true", help="only print each kernel's key and default schedule")
    add("-v", "--verbose", action="store_true", help="print every schedule that is tried")
    return parser


@command.entry_point("norm-tune")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    deadline, target = workload.deadline(options), machine_for(options.target, False).target
    jobs: dict[object, tuple[AnyCase, SearchSpace, Entry]] = {}
    for case in workload.cases(options, apart=True):
        if isinstance(case, Case) and case.variant and case.variant.stores:
            continue  # Its parts follow the entries for their own row programs.
        space = _space(case, target)
        entry = Entry((), target.name, space.key, case.rows, case.shape[-1])
        jobs.setdefault(entry.key, (case, space, entry))
    if options.list:
        rows = [(case.title, space.key, _fields(space.default)) for case, space, _ in jobs.values()]
        print(tabulate(rows, ["name and shape", "kernel", f"default schedule on {target.name}"]))
        return 0
    workload.check_outputs(options.output)
    _existing(options.output)  # A damaged file should not cost a search.
    make_judge, method = _judges(target, options.rounds)
    log = sys.stderr if options.output == "-" else sys.stdout
    print(f"{target.name}: {method}", file=log, flush=True)
    entries, failed = [], False
    try:
        for case, space, entry in workload.progress(list(jobs.values()), deadline, log):
            if isinstance(case, Case) and case.sums and _is_absent_amd(target):
                tqdm.write(f"{case.title}: skipped, since counts cannot rank sums over rows", log)
                continue
            if isinstance(case, LinearCase) and _is_absent_amd(target):
                tqdm.write(
                    f"{case.title}: skipped, since counts cannot rank kernels that only wait for memory", log
                )
                continue
            if isinstance(case, Case) and case.pools:
                tqdm.write(
                    f"{case.title}: skipped, since a search cannot tune a GroupNorm's two launches", log
                )
                continue
            try:
                judge = make_judge(case, space.key)
                outcome = search(
                    space, judge, options.budget, partial(_observe, options, space, judge.unit, log)
                )
            except NormError as error:
                failed = True
                tqdm.write(f"norm-tune: error: {case.title}: {error}", sys.stderr)
                continue
            gain = _gain(outcome, judge.unit)
            tqdm.write(f"{case.title}: {gain}; {_fields(outcome.best, space.default)}", log)
            pins = tuple(pins_of(outcome.best).items())
            entries.append(replace(entry, pins=pins, note=f"{case.name}, {method}: {gain}"))
    finally:  # Also after Ctrl-C, so that the searches that ended are not lost.
        if entries:
            merged = Tuning.of([*_existing(options.output).entries, *entries])
            command.write_output(options.output, to_yaml(merged))
    return int(failed)


def _space(case: AnyCase, target: Target) -> SearchSpace:
    if isinstance(case, Case):
        return Space(case, target)
    if isinstance(case, LinearCase):
        return LinearSpace(case, target)
    return AttentionSpace(
        case,
        target,
        Machine(target, False).tile_units
        if target.name == default_target()
        else target.heuristics.tiles.compute_units,
    )


def _existing(path: str) -> Tuning:
    return as_tuning(path if path != "-" and os.path.isfile(path) else None)


def _is_absent_amd(target: Target) -> bool:
    return backend_of(target).can_simulate and target.name != default_target()


def _judges(target: Target, rounds: int) -> tuple[Callable[[AnyCase, str], Judge], str]:
    """Returns a function that makes the judge of a case, and a description of its method."""
    if _is_absent_amd(target):

        def estimating(case: AnyCase, key: str) -> Judge:
            return (
                SimulatedJudge(case, target)
                if isinstance(case, Case)
                else SimulatedAttentionJudge(cast(AttentionCase, case), target)
            )

        return estimating, "an estimate from the simulator's counts, not a time"
    workload.require("torch", "timing", "torch")
    from norm_mlir._measure.timed.timed_judge import TimedJudge
    from norm_mlir._measure.timed.timing import Stopwatch

    watch = Stopwatch(target)
    return partial(TimedJudge, target=target, watch=watch, rounds=rounds), f"measured on {watch.name}"


def _observe(
    options: argparse.Namespace,
    space: SearchSpace,
    unit: str,
    log: TextIO,
    schedule: KernelSchedule,
    cost: float | str,
) -> None:
    if options.verbose:
        fields = _fields(schedule, None if schedule == space.default else space.default)
        tqdm.write(
            f"  discarded {fields}: {cost}" if isinstance(cost, str) else f"{cost:11.2f} {unit} {fields}", log
        )


def _fields(schedule: KernelSchedule, default: KernelSchedule | None = None) -> str:
    """Formats the fields of a schedule: all of them, or those that differ from `default`."""
    pins = [pin for pin in pins_of(schedule).items() if not default or getattr(default, pin[0]) != pin[1]]
    return " ".join(f"{name}={str(value).lower()}" for name, value in pins) or "the default stays"


def _gain(outcome: Outcome, unit: str) -> str:
    default = "was discarded" if outcome.default_cost is None else f"{outcome.default_cost:.2f}"
    return f"{outcome.cost:.2f} {unit}, the default {default}, best of {outcome.tried}"


if __name__ == "__main__":
    sys.exit(main())
