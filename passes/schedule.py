"""--norm-schedule"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes import targets
from norm_mlir.passes.kernels import KernelPass
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import MAX_ACCESS, MAX_BLOCK, MAX_ROW_LENGTH, SCHEDULE, Schedule
from norm_mlir.passes.targets import Target, find_target

_BLOCK = 256
"""Threads in a workgroup of short rows."""
_MIN_THREADS = 8
"""Threads of 16 bytes that make a 128-byte cache line."""
_ELEMENTS_PER_THREAD = ((10, 32), (24, 16), (math.inf, 8))
"""By the bytes of all operands in one column: the most elements that a thread holds without spilling."""
_MAX_CHUNKS = 16
"""A narrow vector takes a whole register, so a thread holds fewer elements of an odd row."""
_LOAD_REGISTERS = 44
"""What loads in flight may take of the 64 registers that let a chip hold its most waves."""
_F32_STEPS = 64
"""On the CPU, the most additions in a chain before a running sum moves to f64."""


@dataclass(frozen=True)
class ScheduleOptions:
    """All that a schedule depends on besides the row program."""

    target: str = targets.DEFAULT
    alignment: int = MAX_ACCESS
    """The bytes that every row's address is a multiple of."""
    row_length: int = 0
    """The length to specialise a dynamic row to. With 0 it stays an argument."""

    def __post_init__(self) -> None:
        find_target(self.target)
        if self.alignment not in (1, 2, 4, 8, 16):
            raise NormError(f"alignment must be 1, 2, 4, 8 or 16, but is {self.alignment}")
        if not 0 <= self.row_length <= MAX_ROW_LENGTH:
            raise NormError(f"row-length must be from 0 to {MAX_ROW_LENGTH}, but is {self.row_length}")


@dataclass(frozen=True)
class AttachSchedule(ScheduleOptions, KernelPass):
    """Choose how each kernel's rows are spread over threads.

    Needs a row program. Leaves a `norm.schedule` attribute on it, unless one for this target is there.
    """

    name = "norm-schedule"

    def rewrite_function(self, function: ir.OpView) -> None:
        program = RowProgram(function, self.name)
        if SCHEDULE in function.attributes:
            if (pinned := Schedule.of(function, self.name).target) != self.target:
                raise IRError.at(function, f"@{program.name} is scheduled for {pinned}, not {self.target}")
            return
        length = program.shape[-1] or self.row_length
        schedule = choose(program, length, self.alignment, find_target(self.target))
        try:
            schedule.check()
        except NormError as error:
            raise IRError.at(function, str(error)) from None
        schedule.attach(function)


class _Layout(NamedTuple):
    """What fixes the reduction tree. Alignment and the number of rows have no say in it."""

    threads: int
    width: int
    chunks: int
    resident: bool
    wide_sums: bool = False


def choose(program: RowProgram, length: int, alignment: int, target: Target) -> Schedule:
    """The default schedule for rows of `length` elements, or of any length if that is 0."""
    layout = _gpu_layout(program, length, target) if target.is_gpu else _cpu_layout(length, target)
    if not target.is_gpu:
        alignment = 1  # Its unaligned instructions are as fast, so one kernel serves every view.
    return Schedule(
        target=target.name,
        rows_per_block=_BLOCK // layout.threads if target.is_gpu and layout.threads <= target.wave else 1,
        threads_per_row=layout.threads,
        vector_width=layout.width,
        chunks=layout.chunks,
        resident=layout.resident,
        passes=1 if layout.resident else program.passes,
        prefetch=_prefetch(program, layout),
        wide_sums=layout.wide_sums,
        alignment=alignment,
        row_length=length,
    )


def _gpu_layout(program: RowProgram, length: int, target: Target) -> _Layout:
    widest = MAX_ACCESS // min(program.input_types[i].element.size for i in program.streamed)
    # A width that divides the row keeps every row of a packed tensor aligned, and leaves no partial vector.
    width = math.gcd(widest, length)
    elements = next(count for limit, count in _ELEMENTS_PER_THREAD if _column_bytes(program) <= limit)
    most_chunks = min(elements // width, _MAX_CHUNKS)
    vectors = length // width
    if not 0 < vectors <= most_chunks * MAX_BLOCK:
        return _Layout(MAX_BLOCK if length else _BLOCK, width, max(most_chunks // 2, 1), resident=False)

    def chunks(threads: int) -> int:
        return -(-vectors // threads)

    def cost(threads: int) -> tuple[bool, int]:
        """The fewest threads, and so the least reducing, among the layouts that leave few lanes idle."""
        return threads * chunks(threads) > vectors * 1.2, threads

    parts_of_wave = [1 << bits for bits in range(target.wave.bit_length() - 1)]
    candidates = [*parts_of_wave, *range(target.wave, MAX_BLOCK + 1, target.wave)]
    fewest = min(_MIN_THREADS, vectors & -vectors if width == widest else _power_of_two(vectors))
    threads = min((t for t in candidates if t >= fewest and chunks(t) <= most_chunks), key=cost)
    return _Layout(threads, width, chunks(threads), resident=True)


def _cpu_layout(length: int, target: Target) -> _Layout:
    width = 4 * target.wave  # Four registers at a time hide the latency of an addition.
    if 0 < length <= width:
        return _Layout(1, _power_of_two(length), 1, resident=True)
    long = not 0 < length <= _F32_STEPS * 4 * width
    return _Layout(1, width, 4 if long or length > _F32_STEPS * width else 1, resident=False, wide_sums=long)


def _prefetch(program: RowProgram, layout: _Layout) -> int:
    streamed = sum(program.input_types[i].element.size for i in program.streamed)
    cached = _column_bytes(program) - streamed
    if not (layout.resident and cached):
        return 0
    held = max(streamed, 3)  # A lone 16-bit x grows to 4 bytes an element as the pass goes on.
    spare = _LOAD_REGISTERS * 4 - held * layout.chunks * max(layout.width, 2)
    return min(max(spare // (cached * max(layout.width, 2)) - 1, 0), program.passes * layout.chunks - 1)


def _column_bytes(program: RowProgram) -> int:
    varying = [program.inputs[i] for i in program.used if program.varies(program.inputs[i])]
    return sum(Tensor.of(value).element.size for value in varying)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
