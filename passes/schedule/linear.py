"""Chooses the schedule of a kernel of linear layers, and lays out its workgroup's memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import MAX_FEATURES
from norm_mlir.dialect.sizes import ceil_div, power_of_two, round_up
from norm_mlir.passes.linear_program import LinearProgram
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.linear_record import LinearSchedule
from norm_mlir.passes.schedule.pins import LARGE_BATCH, LINEAR_PINS, ROW_PINS, Pins, pins_from
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.passes.targets import Target, find_target

_FEW_ROWS = 16
"""The rows of one matrix instruction. A tile has this many if the number of rows is not known."""
_SHORTEST_STEP = 64
_LIGHT_SUMS = 4
"""The most sums in a prologue that fit the vendor's budget of registers. More would spill."""
_HALF, _WORD = 2, 4
"""The bytes of a factor, and of a sum."""


class SharedLayout(NamedTuple):
    """Where things lie in a workgroup's memory. The waves' sums reuse the place of x, which starts it."""

    pitch: int
    """The elements from one row of x to the next."""
    statistics: int
    size: int
    """In bytes, as is the start of the statistics."""


def shared_layout(program: LinearProgram, schedule: LinearSchedule) -> SharedLayout:
    # No two rows that are read together share a bank if the pitch is an odd multiple of a row's bytes there.
    together = schedule.unit.rows.divisor * MAX_ACCESS
    pitch = round_up(max(schedule.panel * _HALF - together, 0), 2 * together) + together
    pitch *= bool(schedule.panel_steps)
    sums = program.together * schedule.waves * schedule.tile_columns * _WORD
    statistics = schedule.tile_rows * max(pitch, sums)
    size = statistics + program.reductions * schedule.tile_rows * schedule.waves * _WORD
    return SharedLayout(pitch // _HALF, statistics, size)


def count_tiles(program: LinearProgram, shapes: Sequence[tuple[int, ...]], schedule: LinearSchedule) -> int:
    """Returns the number of workgroups, given the shapes of a call's inputs."""
    x, *results = (whole for _, whole in program.sides(shapes))
    columns = sum(ceil_div(result[-1], schedule.tile_columns) for result in results)
    return ceil_div(math.prod(x[:-1]), schedule.tile_rows) * columns


def linear_key(program: LinearProgram) -> str:
    """Returns the kernel's key in tuning files, such as `linear=bf16 weights=bf16+bf16 reductions=1`."""
    weights = "+".join([program.weight.name] * program.together)
    return f"linear={program.x.element} weights={weights} reductions={program.reductions}"


def rows_of_tile(rows: int, target: Target) -> int:
    return min(power_of_two(max(rows, 1)), target.heuristics.linears.most_rows)


def schedule_linear(program: LinearProgram, options: ScheduleOptions) -> LinearSchedule:
    target, (*leading, length) = find_target(options.target), program.x.shape
    if not (length := length or options.row_length):
        raise NormError("a linear layer whose K is dynamic needs a row-length")
    rows = math.prod(size or LARGE_BATCH for size in leading)
    tile_rows = rows_of_tile(options.tile_rows or (_FEW_ROWS if None in leading else rows), target)
    tuning = as_tuning(options.tuning).narrowed(target.name, rows, length)
    entry = tuning.find(linear_key(program), LINEAR_PINS.keys() - ROW_PINS.keys() - {"tile_rows"})
    with pins_from(entry) as pins:
        return choose_linear(program, length, options.alignment, target, tile_rows, pins)


def choose_linear(
    program: LinearProgram, length: int, alignment: int, target: Target, rows: int, pins: Pins
) -> LinearSchedule:
    """Returns the default schedule with `pins` applied. How K is divided never follows the rows."""
    limits = target.heuristics.linears
    widths = (program.inputs[side.weights[0]].shape[0] or MAX_FEATURES for side in program.epilogues)
    workgroups, depth = ceil_div(sum(widths), limits.tile_columns), limits.wave_depth
    if target.require_matrix_unit().replicates:  # A lane holds all of k.
        depth //= 2
    while depth > _SHORTEST_STEP and length % depth:
        depth //= 2
    steps = max(length // pins.get("wave_depth", depth), 1)
    waves = min(1 << steps.bit_length() - 1, limits.waves * (2 if workgroups <= limits.few_workgroups else 1))
    is_one_step = waves * depth == length and not pins.keys() & {"wave_depth", "depth_waves"}
    if is_one_step and program.weight.size == _HALF and _shares_unit(program, target, waves, workgroups):
        waves, depth = waves // 2, depth * 2  # Two workgroups then fit a compute unit at up to four rows.
    schedule = LinearSchedule(
        target.name,
        length,
        alignment if target.is_gpu else 1,
        tile_rows=rows,
        tile_columns=limits.tile_columns,
        depth_waves=waves,
        wave_depth=depth,
        panel_steps=1,
        waves_per_eu=_waves_per_eu(program, target, rows, waves, workgroups),
        cache_hint="stream_loads" if target.is_gpu else "none",
        dependent_launch=target.dependent_launch,
    )
    schedule = replace(schedule, **pins)
    schedule.check()
    if program.has_plain_x and not pins.get("panel_steps", limits.stages_plain_x):
        schedule = replace(schedule, panel_steps=0)
    elif not pins.get("panel_steps"):
        fitting = max(limits.panel_bytes // (schedule.tile_rows * schedule.stride * _HALF), 1)
        needed = ceil_div(length, schedule.stride)
        schedule = replace(schedule, panel_steps=ceil_div(needed, ceil_div(needed, fitting)))
    if (size := shared_layout(program, schedule).size) > target.shared_bytes:
        raise NormError(
            f"it needs {size} bytes of shared memory, but {target.name} has {target.shared_bytes}"
        )
    return schedule


def _waves_per_eu(program: LinearProgram, target: Target, rows: int, waves: int, workgroups: int) -> int:
    limits = target.heuristics.linears
    if not limits.waves_per_eu or program.reductions * rows > _LIGHT_SUMS:
        return target.heuristics.tiles.waves_per_eu
    return limits.waves_per_eu * (2 if rows == 1 and _shares_unit(program, target, waves, workgroups) else 1)


def _shares_unit(program: LinearProgram, target: Target, waves: int, workgroups: int) -> bool:
    """Returns whether two large workgroups should fit a compute unit, and have few enough sums to do so.

    Otherwise the second one's prologue would leave the memory idle.
    """
    limits, units = target.heuristics.linears, target.heuristics.tiles.compute_units
    return waves > limits.waves and workgroups > units and program.reductions == program.together == 1
