"""How a row is cut into chunks and vectors. This alone fixes the reduction tree, and so a row's bits."""

import math
from typing import NamedTuple

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import MAX_ACCESS, MAX_BLOCK, MAX_CHUNKS, max_vector
from norm_mlir.passes.targets import Target

BLOCK = 256
"""Threads in a workgroup of short rows."""
_MIN_THREADS = 8
"""Threads of 16 bytes that make a 128-byte cache line."""
_ELEMENTS_PER_THREAD = ((10, 32), (24, 16), (math.inf, 8))
"""By the bytes of all operands in one column: the most elements that a thread holds without spilling."""
_NARROW_CHUNKS = 16
"""A narrow vector takes a whole register, so a thread holds fewer elements of an odd row."""
_F32_STEPS = 64
"""On the CPU, the most additions in a chain before a running sum moves to f64."""


class Layout(NamedTuple):
    threads: int
    width: int
    chunks: int
    resident: bool
    wide_sums: bool = False


def choose_layout(program: RowProgram, length: int, target: Target) -> Layout:
    """`length` is 0 if the kernel takes it as an argument."""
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
    if program.gathers and (not layout.resident or layout.threads > target.wave):
        # Only then has every column been read before any is stored, as it must be for a kernel run in place.
        return "a kernel that reads other columns must hold its row in the registers of one wave"
    return None


def column_bytes(program: RowProgram) -> int:
    """What a thread loads for one column. A gather loads its sources a second time."""
    gathered = [i for op in program.gathers for i in program.leaves([op.result])]
    loaded = [program.inputs[i] for i in (*program.used, *gathered) if program.varies(program.inputs[i])]
    return sum(Tensor.of(value).element.size for value in loaded)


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
    floats = [program.input_types[i].element.size for i in program.streamed]
    widest = MAX_ACCESS // max(min(floats), 2)
    width = _width(program, length, target, widest)
    elements = next(count for limit, count in _ELEMENTS_PER_THREAD if column_bytes(program) <= limit)
    most_chunks, vectors = min(max(elements // width, 1), _NARROW_CHUNKS), length // width
    most_threads = MAX_BLOCK if width <= elements else BLOCK  # A smaller workgroup leaves more registers.
    if program.gathers:
        most_threads, most_chunks = target.wave, max(most_chunks, -(-vectors // target.wave))
    if not 0 < vectors <= most_chunks * most_threads:
        return Layout(most_threads if length else BLOCK, width, max(most_chunks // 2, 1), resident=False)

    def chunks(threads: int) -> int:
        return -(-vectors // threads)

    def cost(threads: int) -> tuple[bool, int]:
        """The fewest threads, and so the least reducing, among the layouts that leave few lanes idle."""
        return threads * chunks(threads) > vectors * 1.2, threads

    parts_of_wave = [1 << bits for bits in range(target.wave.bit_length() - 1)]
    candidates = [*parts_of_wave, *range(target.wave, most_threads + 1, target.wave)]
    fewest = min(_MIN_THREADS, vectors & -vectors if width == widest else _power_of_two(vectors))
    fewest = max([fewest, *(group // width for group in program.groups)])
    threads = min((t for t in candidates if t >= fewest and chunks(t) <= most_chunks), key=cost)
    return Layout(threads, width, chunks(threads), resident=True)


def _cpu_layout(program: RowProgram, length: int, target: Target) -> Layout:
    width = 4 * target.wave  # Four registers at a time hide the latency of an addition.
    if program.groups or program.gathers:
        width = _width(program, length, target, width)
    elif 0 < length < width:
        width = _power_of_two(length)
    if program.gathers or 0 < length <= width:
        return Layout(1, width, -(-length // width), resident=True)
    long = not 0 < length <= _F32_STEPS * 4 * width
    unrolls = width <= 64 and (long or length > _F32_STEPS * width)
    return Layout(1, width, 4 if unrolls else 1, resident=False, wide_sums=long)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
