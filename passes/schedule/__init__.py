"""Chooses a row program's schedule: the default for its target, or what a tuning file pins."""

import math
from dataclasses import dataclass, replace

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.passes import targets
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.pins import (
    LARGE_BATCH,
    ROW_PINS,
    Pins,
    Tuning,
    kernel_key,
    pinned_layout,
    pins_from,
)
from norm_mlir.passes.schedule.record import MAX_ACCESS, Schedule
from norm_mlir.passes.schedule.tiling import (
    RowLayout,
    choose_layout,
    column_bytes,
    facts_of,
    misfit,
    streamed_bytes,
)
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.passes.targets import Target, find_target
from norm_mlir.passes.targets.records import BLOCK

_LOAD_REGISTERS = 44
"""The registers that pending loads may use, out of the 64 at which a chip has full occupancy."""


@dataclass(frozen=True)
class ScheduleOptions:
    """The inputs to scheduling, other than the row program itself."""

    target: str = targets.DEFAULT
    alignment: int = MAX_ACCESS
    """The alignment of every row's address, in bytes."""
    row_length: int = 0
    """The length to specialise a dynamic row to. With 0 it stays an argument."""
    tuning: Tuning | str = ""
    """Pinned schedules, or the file to read them from."""
    tile_rows: int = 0
    """The most rows in a workgroup of a tile kernel, which in attention are queries times heads.

    With 0 it follows the types.
    """
    splits: int = 0
    """For the merge of attention's splits: how many to load together, if they are known to be few."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tuning", as_tuning(self.tuning))
        object.__setattr__(self, "target", find_target(self.target).name)
        if self.alignment not in (1, 2, 4, 8, 16):
            raise NormError(f"alignment must be 1, 2, 4, 8 or 16, but is {self.alignment}")
        if self.tile_rows not in (0, *(1 << bits for bits in range(8))):
            raise NormError(f"tile-rows must be 0 or a power of two up to 128, but is {self.tile_rows}")
        if not 0 <= self.row_length <= MAX_ROW_LENGTH:
            raise NormError(f"row-length must be from 0 to {MAX_ROW_LENGTH}, but is {self.row_length}")


def schedule_rows(program: RowProgram, options: ScheduleOptions) -> Schedule:
    length, target = program.shape[-1] or options.row_length, find_target(options.target)
    rows = math.prod(size or LARGE_BATCH for size in program.shape[:-1])
    tuning = as_tuning(options.tuning).narrowed(target.name, rows, length)
    entry = tuning.find(kernel_key(program), ROW_PINS) if tuning.entries and not program.adds_slices else None
    with pins_from(entry) as pins:
        schedule = choose(program, length, options.alignment, target, pins)
        schedule.check()
    return schedule


def choose(program: RowProgram, length: int, alignment: int, target: Target, pins: Pins) -> Schedule:
    """Returns the default schedule with `pins` applied. A `length` of 0 means that it is an argument."""
    layout = pinned_layout(choose_layout(program, length, target), pins, program, length, target)
    if program.adds_slices:
        length = 0  # The number of slices follows the batch, so it stays an argument.
    if reason := misfit(program, layout, length, target):
        raise NormError(reason)
    if not target.is_gpu:
        alignment = 1  # Its unaligned instructions are as fast, so one kernel serves every view.
    # Only a row that is read again gains: its last pass then finds more of it in the cache, and frees it.
    rereads = target.is_gpu and not layout.resident and not program.adds_slices
    rows_per_block = _rows_per_block(program, layout, target)
    row, heuristics = facts_of(program, length, layout.width), target.heuristics
    held = layout.chunks * (row.registers_ahead if layout.lookahead else row.registers_alone)
    derived = Schedule(
        target=target.name,
        rows_per_block=rows_per_block,
        threads_per_row=layout.threads,
        vector_width=layout.width,
        chunks=layout.chunks,
        resident=layout.resident,
        passes=1 if layout.resident else program.passes,
        prefetch=_prefetch(program, layout),
        wide_sums=layout.wide_sums,
        alignment=alignment,
        row_length=length,
        cache_hint="stream" if rereads else _cache_hint(program, target),
        backwards=rereads,
        waves_per_eu=heuristics.sum_waves(row, held, layout.threads * rows_per_block) if program.sums else 0,
        warm_rows=heuristics.warm_rows(row, layout.threads, layout.resident) if length else 0,
        dependent_launch=target.dependent_launch,
        # A load that comes in pieces takes a register for each.
        lookahead=layout.lookahead and alignment >= min(layout.width * 2, 4),
    )
    return replace(derived, **pins)


def _cache_hint(program: RowProgram, target: Target) -> str:
    """Picks AITER's policy: x and the residual bypass the cache, and y stays for the next matmul.

    A gather reads its row a second time, and a workspace has only just been written. A kernel that keeps
    only its rows' variances is followed by one that reads those rows again.
    """
    if not program.streamed_outputs and any(op.option("kind") == "variance" for op in program.reductions):
        return "none"
    streams = target.streams_by_default and not program.gathers and not program.adds_slices
    return "stream_residual" if streams else "none"


def _rows_per_block(program: RowProgram, layout: RowLayout, target: Target) -> int:
    if not target.is_gpu or layout.threads > target.wave:
        return 1
    if program.gathers:  # These take more registers, of which a smaller workgroup wastes fewer.
        return BLOCK // 2 // layout.threads
    return target.heuristics.short_row_block(layout.chunks * layout.width) // layout.threads


def _prefetch(program: RowProgram, layout: RowLayout) -> int:
    streamed = streamed_bytes(program)
    cached = column_bytes(program) - streamed
    if not layout.resident:  # A CPU has too few registers to load ahead, and its hardware does that anyway.
        return layout.chunks - 1 if layout.threads > 1 else 0
    if not cached or program.gathers:
        return 0
    held = max(streamed, 3)  # A lone 16-bit x grows to 4 bytes an element as the pass goes on.
    spare = _LOAD_REGISTERS * 4 - held * layout.chunks * max(layout.width, 2)
    return min(max(spare // (cached * max(layout.width, 2)) - 1, 0), program.passes * layout.chunks - 1)
