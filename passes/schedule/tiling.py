"""How a row is cut into chunks and vectors. This alone fixes the reduction tree, and so a row's bits."""

import math
from typing import NamedTuple

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div, power_of_two
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import slices
from norm_mlir.passes.schedule.record import MAX_ACCESS, MAX_BLOCK, MAX_CHUNKS, max_vector
from norm_mlir.passes.targets import Target

BLOCK = 256
"""Threads in a workgroup of short rows."""
_HALF_BLOCK = MAX_BLOCK // 2
"""Two such workgroups share a multiprocessor, so that one loads while the other reduces."""
_SEGMENT_BYTES = 128
"""What the threads of a row should read together: a cache line."""
_ELEMENTS_PER_THREAD = ((10, 32), (24, 16), (48, 8), (math.inf, 4))
"""By the bytes of all operands in one column: the most elements that a thread holds without spilling."""
_KEPT_BYTES = 6
"""What a value kept across a reduction counts for there: an f32, and room to work on it."""
_BYTES_PER_THREAD = 384
"""The most that the threads of a full workgroup hold."""
_GATHER_ELEMENTS = 24
"""With these and half a cache line, heads of 96 and 160 leave few lanes idle: 86% of streaming, not 65%."""
_NARROW_BYTES, _NARROW_CHUNKS = 8, 9
"""Vectors of fewer bytes, which odd rows have, ran fastest at about this many to a thread."""
_F32_STEPS = 64
"""On the CPU, the most additions in a chain before a running sum moves to f64."""


class Layout(NamedTuple):
    threads: int
    width: int
    chunks: int
    resident: bool
    wide_sums: bool = False
    lookahead: bool = False


def choose_layout(program: RowProgram, length: int, target: Target) -> Layout:
    """`length` is 0 if the kernel takes it as an argument."""
    if program.adds_slices:
        if not target.is_gpu:
            return Layout(1, target.wave // 2, 1, resident=False, wide_sums=True)
        return Layout(BLOCK if length > slices.FEW_SLICES else 16, 1, 8, resident=False)
    return (_gpu_layout if target.is_gpu else _cpu_layout)(program, length, target)


def misfit(program: RowProgram, layout: Layout, length: int, target: Target) -> str | None:
    """Why `layout` cannot run `program`, if it cannot."""
    together = min(layout.threads, target.wave)
    for group in program.groups:
        if length % group:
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
    """What a thread loads for one column. A gather loads its sources a second time."""
    gathered = [i for op in program.gathers for i in program.leaves([op.result])]
    loaded = [program.inputs[i] for i in (*program.used, *gathered) if program.varies(program.inputs[i])]
    return sum(Tensor.of(value).element.size for value in loaded)


def quantises(program: RowProgram) -> bool:
    return any(output.element.size == 1 for output in program.output_types)


def _holds_groups(width: int, group: int, threads: int) -> bool:
    return width % group == 0 or (group % width == 0 and threads % (group // width) == 0)


def _per_byte(program: RowProgram) -> int:
    return max(output.element.per_byte for output in program.output_types)


def _width(program: RowProgram, length: int, target: Target, widest: int) -> int:
    """The narrowest vector that makes the widest accesses.

    One that divides the row keeps every row of a packed tensor aligned, and leaves no partial vector.
    """
    threads = target.wave if target.is_gpu else 1
    reads = [columns.apply(op.option("columns"), np.arange(length)) for op in program.gathers]
    widths = [
        width
        for width in range(_per_byte(program), max_vector(target) + 1, _per_byte(program))
        if length % width == 0
        and all(_holds_groups(width, group, threads) for group in program.groups)
        and (not reads or length <= width * threads * MAX_CHUNKS)
    ]
    if not widths:
        needs = f"groups of {' and '.join(map(str, program.groups))}" if program.groups else "its rotation"
        raise NormError(
            f"cannot schedule rows of {length} on {target.name}: {needs} must fit {threads} equal vectors "
            f"or fewer, a power of two, of at most {max_vector(target)} elements"
        )
    return min(
        widths,
        key=lambda width: (
            any(columns.window(read, width) is None for read in reads),
            -math.gcd(width, widest),
            width,
        ),
    )


def _gpu_layout(program: RowProgram, length: int, target: Target) -> Layout:
    size = max(min(program.input_types[i].element.size for i in program.streamed), 2)
    width = _width(program, length, target, MAX_ACCESS // size)
    pressure = max(column_bytes(program), _KEPT_BYTES * program.kept)
    elements = next(count for limit, count in _ELEMENTS_PER_THREAD if pressure <= limit)
    vectors, most_chunks = length // width, max(elements // width, 1)
    # A smaller workgroup leaves each thread more registers.
    most_threads = MAX_BLOCK if max(elements, width) * pressure <= _BYTES_PER_THREAD else BLOCK
    if program.sums and not program.gathers:
        limits = slices.limits(program, width, vectors, target)
        would_spill = target.vendor == "amd" and column_bytes(program) > 8
        most_threads, step = _HALF_BLOCK, (8 if would_spill else 16) // width
    else:
        pairs = _limits(program, width, width * size, vectors, most_chunks, target)
        limits = [(chunks, min(threads, most_threads), False) for chunks, threads in pairs]
        step = most_chunks // 2
    fewest = min(
        _SEGMENT_BYTES // (1 + bool(program.gathers)) // (width * size),
        32,
        1 << max(vectors.bit_length() - 1, 0),
    )
    fewest = max([fewest, *(group // width for group in program.groups)])
    for chunks, threads, lookahead in limits:
        if 0 < vectors <= chunks * threads:
            layout = _resident(vectors, width, range(fewest, threads + 1), chunks, target.wave)
            return layout._replace(lookahead=lookahead)
    return Layout(most_threads if length else BLOCK, width, min(max(step, 1), 8), resident=False)


def _limits(
    program: RowProgram, width: int, vector_bytes: int, vectors: int, most_chunks: int, target: Target
) -> list[tuple[int, int]]:
    """The most chunks and threads for a resident row. The first pair that holds the row is used."""
    fullest, is_nvidia = (most_chunks, MAX_BLOCK), target.vendor == "nvidia"
    adds = len(program.streamed) > 1
    if program.gathers:
        return [(max(_GATHER_ELEMENTS // width, ceil_div(vectors, target.wave)), target.wave)]
    if vector_bytes < _NARROW_BYTES:
        # With two rows to load, more threads ran 2% to 4% faster. With one they ran 10% slower.
        threads = MAX_BLOCK * 3 // 4
        wider = (min(ceil_div(vectors, threads), most_chunks), threads)
        second = wider if is_nvidia and adds and width == 1 else (most_chunks, _HALF_BLOCK)
        return [(min(most_chunks, _NARROW_CHUNKS), _HALF_BLOCK), second, fullest]
    if not is_nvidia or _centres(program):
        return [fullest]
    # Half the elements a thread ran 0.2% to 0.5% faster. On AMD it would add to the instruction count.
    # It cost LayerNorm, with its second barrier, 9%. Short rows take it only if no lane is left idle.
    uneven = [] if vectors.bit_count() == 1 else [(most_chunks, target.wave)]
    half = max(most_chunks // 2, 1)
    if adds and quantises(program):  # A long row gained 0.6% more from one vector a thread.
        return [*uneven, *[(1, MAX_BLOCK)] * (vectors > _HALF_BLOCK), (half, _HALF_BLOCK), fullest]
    return [*uneven, (half, MAX_BLOCK if adds else _HALF_BLOCK), fullest]


def _centres(program: RowProgram) -> bool:
    return any(op.option("kind") == "variance" for op in program.reductions)


def _resident(vectors: int, width: int, threads: range, most_chunks: int, wave: int) -> Layout:
    """The fewest threads, and so the least reducing, among the layouts that leave few lanes idle."""
    valid = [count for count in threads if count and (wave % count == 0 or count % wave == 0)]
    layouts = [Layout(count, width, ceil_div(vectors, count), resident=True) for count in valid]
    return min(
        (layout for layout in layouts if layout.chunks <= most_chunks),
        key=lambda layout: (layout.threads * layout.chunks > vectors * 1.2, layout.threads),
    )


def _cpu_layout(program: RowProgram, length: int, target: Target) -> Layout:
    width = 4 * target.wave  # Four registers at a time hide the latency of an addition.
    if program.groups or program.gathers:
        width = _width(program, length, target, width)
    elif 0 < length < width:
        width = power_of_two(length)
    if program.gathers or 0 < length <= width:
        return Layout(1, width, ceil_div(length, width), resident=True)
    long = not 0 < length <= _F32_STEPS * 4 * width
    unrolls = width <= 64 and (long or length > _F32_STEPS * width)
    return Layout(1, width, 4 if unrolls else 1, resident=False, wide_sums=long)
