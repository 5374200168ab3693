"""Walks a row chunk by chunk, either unrolled with the row held in registers or in a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from norm_mlir.dialect import columns
from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.values import Value, index, integer, loop
from norm_mlir.passes.schedule.record import Schedule


@dataclass
class Chunk:
    column: Value
    remaining: Value | None = None
    """The number of columns from here to the row's end, or None if the chunk is full."""
    mask: Value | None = None
    maps: tuple[ir.AffineMap, ...] = ()
    """The column maps of the gathers through which this chunk is read, from the outermost in."""
    values: dict[tuple[ir.Value, int], Value] = field(default_factory=dict)
    """The row program's values that have been computed for these columns, by grain."""
    _seen_through: dict[ir.AffineMap, "Chunk"] = field(default_factory=dict)

    def through(self, *maps: ir.AffineMap) -> "Chunk":
        """Returns the chunk that gathers with these maps read. Their operand is computed again there."""
        if not maps:
            return self
        if maps[0] not in self._seen_through:
            self._seen_through[maps[0]] = Chunk(self.column, self.remaining, self.mask, (*self.maps, maps[0]))
        return self._seen_through[maps[0]].through(*maps[1:])

    def source_of(self, column: Any) -> Any:
        for columns_map in self.maps:
            column = columns.apply(columns_map, column)
        return column


SweepStep = Callable[[list[Chunk], list[Value]], list[Value]]
"""A function from some chunks and the running state to the next state."""


class ChunkedRow:
    def __init__(self, schedule: Schedule, length: Value) -> None:
        self.schedule, self.length = schedule, length
        self.held: list[Chunk] = []
        if schedule.resident:
            for start in range(0, schedule.lengths[-1], schedule.chunk_length):
                self.held.append(self._chunk(index(start), self._left(start)))

    def _left(self, start: int) -> Value | None:
        """Returns `Chunk.remaining` for the chunk at `start`, which may lie past the end of a short row."""
        shortest = self.schedule.lengths[0]
        if start + self.schedule.chunk_length <= shortest:
            return None
        if self.schedule.row_length:
            return index(shortest - start)
        return (self.length if start <= shortest else self.length.maximum(start)) - start

    def _chunk(self, column: Value, remaining: Value | None = None) -> Chunk:
        return Chunk(column, remaining, None if remaining is None else self.mask(remaining))

    def ends_inside(self, group: int) -> bool:
        """Returns whether the row's last group of so many columns is partial."""
        return self.schedule.row_length % group != 0

    def vector_of(self, element: ir.Type, grain: int = 1) -> ir.Type:
        return ir.VectorType.get([self.schedule.chunk_length // grain], element)

    def mask(self, count: Value, grain: int = 1) -> Value:
        """Returns a mask that is true for the first `count` elements."""
        return Value(vector.create_mask(self.vector_of(integer(1), grain), [count.ir]))

    def columns(self, chunk: Chunk) -> Value:
        """Returns the index of each column that `chunk` reads."""
        own = (Value(vector.step(self.vector_of(chunk.column.type))) + chunk.column).apply(
            arith.index_castui, integer(32)
        )
        source: Value = chunk.source_of(own)
        return source.apply(arith.index_castui, chunk.column.type)

    def sweep(self, state: Sequence[Value], step: SweepStep, backwards: bool = False) -> list[Value]:
        """Emits one pass over the row. A resident row reuses its chunks, and their values, in every pass."""
        if self.schedule.resident:
            return step(self.held, list(state))
        size, known = self.schedule.chunk_length, self.schedule.row_length
        tile = size * self.schedule.chunks

        def whole(column: Value, state: list[Value]) -> list[Value]:
            return step([Chunk(column + at if at else column) for at in range(0, tile, size)], state)

        def rest(column: Value, state: list[Value]) -> list[Value]:
            remaining = None if known and known % size == 0 else self.length - column
            return step([self._chunk(column, remaining)], state)

        split = index(known // tile * tile) if known else self.length // tile * tile

        def tiles(state: Sequence[Value]) -> list[Value]:
            body = (lambda done, state: whole(split - tile - done, state)) if backwards else whole
            return loop(index(0), split, tile, state, body)

        def remainder(state: Sequence[Value]) -> list[Value]:
            return list(state) if known and known % tile == 0 else loop(split, self.length, size, state, rest)

        return tiles(remainder(state)) if backwards else remainder(tiles(state))
