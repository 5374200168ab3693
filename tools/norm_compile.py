"""The norm-compile command, which compiles norm IR to a binary or to any stage on the way."""

import dataclasses
import sys
from collections.abc import Sequence

from tabulate import tabulate

from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.dump_and_insert import unmatched
from norm_mlir.lowering.pipeline.stages import Build, build
from norm_mlir.passes import targets
from norm_mlir.passes.kernels import require_kernels
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.tools import command


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-compile", "Compiles each fused cluster of norm ops in a module to one kernel."
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="text or bytecode (default: standard input)")
    add(
        "--target", default=targets.DEFAULT, help=f"{', '.join(targets.all_targets())} (default: %(default)s)"
    )
    stages = (
        "fused, decomposed, split, merged, scheduled, vector, gpu, rocdl, nvvm or llvm-dialect for MLIR; "
        "llvm, asm, binary or manifest"
    )
    add("--emit", metavar="STAGE", help=f"{stages} (default: binary)")
    add(
        "--stats",
        action="store_true",
        help="print each AMD kernel's registers, occupancy and simulated counts",
    )
    add("--timing", action="store_true", help="print what each stage took, on standard error")
    add("-o", dest="output", default="-", metavar="FILE", help="default: standard output")
    add(
        "--alignment",
        type=int,
        default=MAX_ACCESS,
        metavar="BYTES",
        help="of every row (default: %(default)s)",
    )
    add(
        "--row-length",
        type=int,
        default=0,
        metavar="N",
        help="fixes a dynamic row length (default: an argument)",
    )
    command.add_tuning_flag(parser)
    return parser


@command.entry_point("norm-compile")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    schedule = ScheduleOptions(options.target, options.alignment, options.row_length, options.tuning)
    code, source = command.read_input(options.input)
    stage = options.emit or "binary"
    with unmatched.kept(), session(), located_in(source):
        module = parse(code)
        require_kernels(module.operation)
        built = build(module, schedule, stage, keep=["binary"] if options.stats else [], cached=True)
    product, to_stdout = built.products[stage], options.output == "-"
    if options.timing:
        rows = [(name, 1000 * seconds) for name, seconds in built.seconds.items()]
        print(tabulate(rows, ["stage", "ms"], floatfmt=".1f"), file=sys.stderr)
    if options.stats:
        table = _table(built, schedule.target)
        print(table, file=sys.stderr if to_stdout and options.emit else sys.stdout)
        if to_stdout and not options.emit:
            return 0
    if isinstance(product, bytes) and to_stdout and sys.stdout.isatty():
        raise NormError("a binary does not belong on a terminal; name a file with -o, or use --emit asm")
    command.write_output(options.output, product)
    return 0


def _table(built: Build, target: str) -> str:
    from norm_mlir._measure.kernel_statistics import Statistics, statistics  # It loads the simulator.

    rows = map(dataclasses.astuple, statistics(built, targets.find_target(target)))
    headers = [field.name.replace("_", " ") for field in dataclasses.fields(Statistics)]
    each = "one row, or one workgroup of a tile kernel"
    note = f"The last four columns are for {each}, counted in the {target} simulator. They are not times."
    return f"{tabulate(rows, headers, floatfmt='.10g')}\n\n{note}"


if __name__ == "__main__":
    sys.exit(main())
