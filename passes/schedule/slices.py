"""Counts the registers of a kernel that sums over rows, and the slices into which it cuts the batch."""

from norm_mlir.dialect.rewriting import name_of
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import find_target

FEW_SLICES = 1024
"""The kernel that adds up a workspace has one layout for this many slices or fewer, and one for more."""
_PLAIN_OPS = {
    *(f"arith.{name}" for name in ("addf", "subf", "mulf", "negf", "extf", "truncf")),
    *("math.fma", "norm.broadcast", "norm.sum_rows"),
}
_MOST_ROWS = 256
"""The most rows in a slice, which keeps the rounding error of its f32 sum small."""


def registers(program: RowProgram, width: int, lookahead: bool) -> int:
    """Counts the registers for one vector: its sums, what outlives a reduction, and what is loaded early."""
    count = (program.kept + len(program.sums)) * width
    for position in program.used if lookahead else ():
        if program.varies(program.inputs[position]):
            size = program.input_types[position].element.size if program.follows_sums(position) else 4
            count += ceil_div(size * width, 4)
    return count


def is_plain_backward(program: RowProgram) -> bool:
    """Returns whether `program` is at most one backward op and an add, the case that `registers` models."""
    varying = [program.inputs[i] for i in program.used if program.varies(program.inputs[i])]
    names = {name_of(op) for op in program.ops if program.varies(op.result)}
    is_plain = names <= _PLAIN_OPS and len(varying) <= 4 and len(program.sums) <= 2 and program.passes <= 2
    return is_plain and len(program.reductions) in (1, 2)


def count_slices(schedule: Schedule, compute_units: int, steps: int, sums: int) -> int:
    """Returns how many slices fill the GPU in whole rounds, for `sums` sums of `steps` rows each."""
    at_once = compute_units * max(schedule.blocks_per_unit, 1) * schedule.rows_per_block
    rounds = ceil_div(steps * sums, _MOST_ROWS * at_once)
    fewest = find_target(schedule.target).heuristics.fewest_slice_rows
    return max(min(rounds * at_once // max(sums, 1), ceil_div(steps, fewest)), 1)
