"""The two ways to walk a row: held in registers, or in a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from norm_mlir.dialect.bindings import ir, vector
from norm_mlir.dialect.values import Value, index, integer, loop
from norm_mlir.passes.schedule_config import Schedule


@dataclass
class Chunk:
    column: Value
    mask: Value | None
    """Which elements are inside the row; None if all are."""
    values: dict[ir.Value, Value] = field(default_factory=dict)
    """The row program's values that have been computed for these columns."""


Step = Callable[[list[Chunk], list[Value]], list[Value]]
"""Takes some chunks and the running state, and gives the next state."""


class Row:
    def __init__(self, schedule: Schedule, length: Value) -> None:
        self.schedule, self.length = schedule, length
        self._held = []
        if schedule.resident:
            for start in range(0, schedule.row_length, schedule.chunk_length):
                left = schedule.row_length - start
                mask = self.mask(index(left)) if left < schedule.chunk_length else None
                self._held.append(Chunk(index(start), mask))

    def vector_of(self, element: ir.Type) -> ir.Type:
        return ir.VectorType.get([self.schedule.chunk_length], element)

    def mask(self, count: Value) -> Value:
        """True for the first `count` elements of a chunk."""
        return Value(vector.create_mask(self.vector_of(integer(1)), [count.ir]))

    def sweep(self, state: Sequence[Value], step: Step) -> list[Value]:
        """One pass over the row. A resident row gives every pass the same chunks, values and all."""
        if self.schedule.resident:
            return step(self._held, list(state))
        size, known = self.schedule.chunk_length, self.schedule.row_length
        tile = size * self.schedule.chunks

        def whole(column: Value, state: list[Value]) -> list[Value]:
            return step([Chunk(column + at if at else column, None) for at in range(0, tile, size)], state)

        def rest(column: Value, state: list[Value]) -> list[Value]:
            mask = None if known and known % size == 0 else self.mask(self.length - column)
            return step([Chunk(column, mask)], state)

        split = index(known // tile * tile) if known else self.length // tile * tile
        state = loop(index(0), split, tile, state, whole)
        return state if known and known % tile == 0 else loop(split, self.length, size, state, rest)
