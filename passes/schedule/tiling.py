"""Chooses how a row is cut into chunks and vectors, which alone fixes the order of its reductions."""

import math
from typing import NamedTuple

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.dialect.sizes import ceil_div, power_of_two
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import slices
from norm_mlir.passes.schedule.record import MAX_ACCESS, MAX_CHUNKS
from norm_mlir.passes.targets import Target
from norm_mlir.passes.targets.records import BLOCK, HALF_BLOCK, MAX_BLOCK, Limit, RowFacts

_SEGMENT_BYTES = 128
"""The bytes that the threads of a row should read together: one cache line."""
_ELEMENTS_PER_THREAD = ((10, 32), (24, 16), (48, 8), (math.inf, 4))
"""Pairs of (most bytes in a column, elements that a thread can then hold without spilling)."""
_KEPT_BYTES = 6
"""The bytes counted in that table for a value kept across a reduction: an f32, and room to work."""
_BYTES_PER_THREAD = 384
"""The most bytes of a row that each thread may hold in a workgroup of the largest size."""
_GATHER_ELEMENTS = 24
"""A thread's elements when gathering. Heads of 96 and 160 then reach 86% of streaming speed, not 65%."""
_F32_STEPS = 64
"""On the CPU, the most additions in a chain before a running sum moves to f64."""
_WIDE = 32
"""The longest vector that a busy kernel holds without spilling. Odd groups would ask for longer ones."""


class RowLayout(NamedTuple):
    threads: int
    width: int
    chunks: int
    resident: bool
    wide_sums: bool = False
    lookahead: bool = False


def choose_layout(program: RowProgram, length: int, target: Target) -> RowLayout:
    """Returns the default layout for rows of `length`, which is 0 if the kernel takes it as an argument."""
    if program.adds_slices:
        if not target.is_gpu:
            return RowLayout(1, target.wave // 2, 1, resident=False, wide_sums=True)
        return RowLayout(BLOCK if length > slices.FEW_SLICES else 16, 1, 8, resident=False)
    return (_gpu_layout if target.is_gpu else _cpu_layout)(program, length, target)


def misfit(program: RowProgram, layout: RowLayout, length: int, target: Target) -> str | None:
    """Returns the reason why `layout` cannot run `program`, or None if it can."""
    together = min(layout.threads, target.wave)
    for group in program.groups:
        if length % group and group in program.whole_groups:
            return f"groups of {group} do not divide the row length {length}"
        if not _holds_groups(layout.width, group, together):
            return f"vectors of {layout.width} across {together} threads cannot hold whole groups of {group}"
    if (length | layout.width) % (per_byte := _per_byte(program)):
        return (
            f"{per_byte} codes share a byte, which must divide the row length {length} and the vector width"
        )
    if program.gathers and not length:
        return "a kernel that reads other columns needs a row length"
    if program.gathers and (not layout.resident or layout.threads > target.wave):
        # Only then has every column been read before any is stored, as it must be for a kernel run in place.
        return "a kernel that reads other columns must hold its row in the registers of one wave"
    return None


def column_bytes(program: RowProgram) -> int:
    """Returns the bytes that a thread loads for one column. A gather loads its sources a second time."""
    gathered = [i for op in (*program.gathers, *program.slices) for i in program.leaves([op.result])]
    direct = [i for i in program.used if i not in program.resized]
    loaded = [program.inputs[i] for i in (*direct, *gathered) if program.varies(program.inputs[i])]
    return sum(Tensor.of(value).element.size for value in loaded)


def facts_of(program: RowProgram, length: int, width: int) -> RowFacts:
    written = [program.output_types[i].element for i in program.streamed_outputs]
    return RowFacts(
        length,
        width,
        vector_bytes=width * _narrowest(program),
        most_chunks=max(_elements_per_thread(program) // width, 1),
        adds=len(program.streamed) > 1,
        quantises=any(output.element.size == 1 for output in program.output_types),
        centres=any(op.option("kind") == "variance" for op in program.reductions),
        exponentiates=any(name_of(op) == "math.exp" for op in program.ops),
        sums=bool(program.sums),
        is_plain_backward=bool(program.sums) and slices.is_plain_backward(program),
        bytes_read=length * streamed_bytes(program),
        bytes_written=sum(length * element.size // element.per_byte for element in written),
        column_bytes=column_bytes(program),
        registers_ahead=slices.registers(program, width, lookahead=True),
        registers_alone=slices.registers(program, width, lookahead=False),
    )


def streamed_bytes(program: RowProgram) -> int:
    """Returns the bytes of one column that come from memory."""
    return sum(program.input_types[i].element.size for i in program.streamed)


def _narrowest(program: RowProgram) -> int:
    return max(min(program.input_types[i].element.size for i in program.streamed), 2)


def _pressure(program: RowProgram) -> int:
    return max(column_bytes(program), _KEPT_BYTES * program.kept)


def _elements_per_thread(program: RowProgram) -> int:
    return next(count for limit, count in _ELEMENTS_PER_THREAD if _pressure(program) <= limit)


def _holds_groups(width: int, group: int, threads: int) -> bool:
    return width % group == 0 or (group % width == 0 and threads % (group // width) == 0)


def _per_byte(program: RowProgram) -> int:
    return max(output.element.per_byte for output in program.output_types)


def _width(program: RowProgram, length: int, target: Target, widest: int) -> int:
    """Returns the narrowest vector that makes the widest accesses.

    One that divides the row keeps every row of a packed tensor aligned, and leaves no partial vector. A row
    that ends in part of a group may have no such width.
    """
    threads = target.wave if target.is_gpu else 1
    reads = [
        (columns.apply(op.option("columns"), np.arange(length)), op.operands[0].type.shape[-1])
        for op in (*program.gathers, *program.slices)
    ]
    widths = [
        width
        for width in range(_per_byte(program), target.heuristics.max_vector + 1, _per_byte(program))
        if (length % width == 0 or program.whole_groups != program.groups)
        and all(_holds_groups(width, group, threads) for group in program.groups)
        and (not program.gathers or length <= width * threads * MAX_CHUNKS)
    ]
    if not widths:
        needs = f"groups of {' and '.join(map(str, program.groups))}" if program.groups else "its rotation"
        raise NormError(
            f"cannot schedule rows of {length} on {target.name}: {needs} must fit {threads} equal vectors "
            f"or fewer, a power of two, of at most {target.heuristics.max_vector} elements"
        )
    return min(
        widths,
        key=lambda width: (
            length % width != 0,
            any(columns.window(read, width, source) is None for read, source in reads),
            target.is_gpu and width > _WIDE and width * _pressure(program) > _BYTES_PER_THREAD,
            -math.gcd(width, widest),
            width,
        ),
    )


def _gpu_layout(program: RowProgram, length: int, target: Target) -> RowLayout:
    width = _width(program, length, target, MAX_ACCESS // _narrowest(program))
    row, limits = facts_of(program, length, width), target.heuristics.resident
    # A smaller workgroup leaves each thread more registers.
    is_light = max(_elements_per_thread(program), width) * _pressure(program) <= _BYTES_PER_THREAD
    is_odd = _WIDE // 2 < width <= _WIDE and width * _narrowest(program) % MAX_ACCESS != 0
    most_threads = looping_threads = MAX_BLOCK if is_light and not is_odd else BLOCK
    step = row.most_chunks // 2
    if program.gathers:
        elements = _GATHER_ELEMENTS // (3 if program.sums else 1)  # Sums over rows stay in registers too.
        chunks = max(elements // width, ceil_div(row.vectors, target.wave))
        limits = (Limit(lambda row: chunks, target.wave),)
    elif program.sums:
        limits, step = target.heuristics.resident_with_sums, target.heuristics.sum_step(row) // width
        most_threads, looping_threads = MAX_BLOCK, HALF_BLOCK
    segment = _SEGMENT_BYTES // (1 + bool(program.gathers)) // row.vector_bytes
    fewest = min(segment, 32, 1 << max(row.vectors.bit_length() - 1, 0))
    fewest = max([fewest, *(group // width for group in program.groups)])
    for limit in (limit for limit in limits if limit.when(row)):
        threads = min(limit.threads if isinstance(limit.threads, int) else limit.threads(row), most_threads)
        if 0 < row.vectors <= limit.chunks(row) * threads:
            layout = _resident(row.vectors, width, range(fewest, threads + 1), limit.chunks(row), target.wave)
            return layout._replace(lookahead=limit.lookahead)
    return RowLayout(looping_threads if length else BLOCK, width, min(max(step, 1), 8), resident=False)


def _resident(vectors: int, width: int, threads: range, most_chunks: int, wave: int) -> RowLayout:
    """Returns the resident layout with the fewest threads among those that leave few lanes idle."""
    valid = [count for count in threads if count and (wave % count == 0 or count % wave == 0)]
    layouts = [RowLayout(count, width, ceil_div(vectors, count), resident=True) for count in valid]
    return min(
        (layout for layout in layouts if layout.chunks <= most_chunks),
        key=lambda layout: (layout.threads * layout.chunks > vectors * 1.2, layout.threads),
    )


def _cpu_layout(program: RowProgram, length: int, target: Target) -> RowLayout:
    width = 4 * target.wave  # Four registers at a time hide the latency of an addition.
    if program.groups or program.gathers or program.slices:
        width = _width(program, length, target, width)
    elif 0 < length < width:
        width = power_of_two(length)
    if program.gathers or 0 < length <= width:
        return RowLayout(1, width, ceil_div(length, width), resident=True)
    long = not 0 < length <= _F32_STEPS * 4 * width
    unrolls = width <= 64 and (long or length > _F32_STEPS * width)
    return RowLayout(1, width, 4 if unrolls else 1, resident=False, wide_sums=long)
