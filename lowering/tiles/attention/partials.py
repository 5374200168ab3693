"""Softmax-weighted sums over some of the keys: how they are stored, merged and finished.

One merge serves the waves of a workgroup and the splits of a sequence.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from norm_mlir.dialect.attention_sizes import STATISTICS
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.bindings import math as math_dialect
from norm_mlir.dialect.types import F32, LOWEST
from norm_mlir.dialect.values import Value, fma, select
from norm_mlir.lowering.tiles.interface import MergeInterface
from norm_mlir.lowering.tiles.memory import Memory, Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import exp, full, least, narrow, positions, repeat, wide, word

Place = tuple[Value, Value, Value]
"""Each row's batch index, query and head."""


class Partial(NamedTuple):
    """For each row, the sum of `exp(score - largest) * value`, and the sum of those weights.

    The largest score is kept apart from the sum, since a huge one would absorb the sum's logarithm. It is
    never below f32's lowest number, so a row with no key needs no branch.
    """

    values: Value
    largest: Value
    total: Value

    @staticmethod
    def empty(rows: int, columns: int) -> "Partial":
        return Partial(full(0, rows, columns), full(LOWEST[F32], rows, 1), full(0, rows, 1))


class Columns(NamedTuple):
    """Which of the result's columns a `Partial` holds."""

    first: Value
    is_own: Value
    """Whether to store each, since another wave may hold some of them too."""
    leads: Value
    """Whether to store the row's statistics."""


def merge(parts: Sequence[Partial]) -> Partial:
    largest = functools.reduce(Value.maxnum, (part.largest for part in parts))
    factor = exp(parts[0].largest - largest)
    values, total = parts[0].values * factor, parts[0].total * factor
    for part in parts[1:]:
        factor = exp(part.largest - largest)
        values, total = fma(part.values, factor, values), fma(part.total, factor, total)
    return Partial(values, largest, total)


def store(memory: Memory, rows: Value, size: int, part: Partial, columns: Columns, wanted: Value) -> None:
    """Stores at the row numbers `rows`, in memory whose rows have `size` columns and then the statistics."""
    starts = rows * (size + STATISTICS)
    memory.store_rows(starts + wide(columns.first), part.values, wanted & columns.is_own)
    statistics = select(positions(STATISTICS, 1).equals(0), part.largest, part.total)
    memory.store_rows(starts + size, statistics, wanted & columns.leads)


def load(memory: Memory, rows: Value, size: int, first_column: Value, width: int) -> Partial:
    starts = rows * (size + STATISTICS)
    values = memory.load_rows(starts + wide(first_column), width)
    return Partial(values, memory.load(starts + size), memory.load(starts + (size + 1)))


def workspace_rows(tensors: Tensors, split: Value, place: Place) -> Value:
    batch, queries, heads = (tensors.size("q", axis) for axis in range(3))
    return wide(split) * wide(batch * queries * heads) + wide(
        (place[0] * queries + place[1]) * heads + place[2]
    )


def finish(
    tensors: Tensors, place: Place, part: Partial, columns: Columns, wanted: Value, empty: object
) -> None:
    """Stores the result of rows whose `part` covers all their keys. `empty` is the op's attribute."""
    factor = select(part.total.equals(0.0), math.nan if empty == "nan" else 0.0, 1.0 / part.total)
    out, column = (part.values * factor).to(tensors.types["out"].element.type), part.total.type
    starts = (tensors.offset("out", *place) + wide(columns.first)).broadcast(column)
    tensors.memory("out").store_rows(starts, out, wanted & columns.is_own)
    if "lse" in tensors:
        lse = part.largest + Value(math_dialect.log(part.total.ir))
        tensors.memory("lse").store(
            tensors.offset("lse", *place).broadcast(column), lse, wanted & columns.leads
        )


def vectors(numbers: Value, size: int, width: int) -> tuple[Value, Columns]:
    """Cuts rows of `size` columns into vectors of `width`. Returns the row and the columns of each."""
    first = numbers % (size // width) * width
    return numbers // (size // width), Columns(first, word(0).equals(0), first.equals(0))


def emit_merge(
    _: ir.OpView, interface: MergeInterface, tensors: Tensors, group: Workgroup, item: Value
) -> None:
    """Emits one item of the kernel that merges the splits."""
    schedule = interface.schedule
    size, width = schedule.row_length, schedule.vector_width
    batch, queries, heads = (tensors.size("out", axis) for axis in range(3))
    # The vectors before this item's may be too many for 32 bits, so whole rows are taken off first.
    first = wide(item) * schedule.block
    thread = narrow(first % (size // width)) + group.wave * group.lanes + positions(group.lanes, 0)
    rows, columns = vectors(thread, size, width)
    rows += narrow(first // (size // width))
    wanted, rows = rows < batch * queries * heads, least(rows, batch * queries * heads - 1)
    place = rows // heads // queries, rows // heads % queries, rows % heads

    def add_splits(start: Value, state: list[Value]) -> Partial:
        parts = [Partial(*state)]
        for split in (start + number for number in range(schedule.chunks)):
            stored = wide(least(split, tensors.slices - 1)) * wide(batch * queries * heads) + wide(rows)
            part = load(tensors.memory("workspace"), stored, size, columns.first, width)
            parts.append(part._replace(largest=select(split < tensors.slices, part.largest, -math.inf)))
        return merge(parts)

    merged = repeat(word(0), tensors.slices, schedule.chunks, Partial.empty(group.lanes, width), add_splits)
    empty = interface.program.options.get("empty")
    finish(tensors, place, Partial(*merged), columns, wanted & (tensors.slices > 1), empty)
