"""The matrix units: where each lane of a wave holds its elements of a product's operands and result.

A product is `result[row, column] += left[row, k] * right[column, k]`. The rows are the few things, such as
queries, and the columns are keys or a head's dimensions. The order of k is free, as long as both operands
agree, so the records leave it out.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Spread(NamedTuple):
    """How one axis lies in a wave: lane l has `l // divisor % lanes * stride + offset` for each offset."""

    divisor: int
    lanes: int
    stride: int
    offsets: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.lanes * len(self.offsets)


@dataclass(frozen=True)
class MatrixUnit:
    name: Literal["mfma", "wmma", "mma", "contract"]
    lanes: int
    rows: Spread
    """The rows of the left operand and of the result. The right operand's columns lie on the same lanes."""
    columns: Spread
    """The result's columns. The operands' k is spread over the same lanes."""
    depth: int = 16
    """The most k in one instruction. 16 is always possible."""
    replicates: bool = False
    """Whether every lane holds all of k, so that a result must be exchanged before it can be an operand."""
    transposes: bool = False
    """Whether a load from workgroup memory can transpose 16-bit elements."""


# On AMD the right operand is the instruction's A, which gives each lane a single row.
_ONE_ROW = Spread(1, 16, 1, (0,))
MFMA = MatrixUnit("mfma", 64, _ONE_ROW, Spread(16, 4, 4, (0, 1, 2, 3)))
MFMA_CDNA4 = MatrixUnit("mfma", 64, _ONE_ROW, MFMA.columns, depth=32, transposes=True)
WMMA_RDNA3 = MatrixUnit("wmma", 32, _ONE_ROW, Spread(16, 2, 1, tuple(range(0, 16, 2))), replicates=True)
WMMA_RDNA4 = MatrixUnit("wmma", 32, _ONE_ROW, Spread(16, 2, 8, tuple(range(8))))
MMA_SYNC = MatrixUnit("mma", 32, Spread(4, 8, 1, (0, 8)), Spread(1, 4, 2, (0, 1)), transposes=True)
CONTRACT = MatrixUnit("contract", 1, Spread(1, 1, 1, (0,)), Spread(1, 1, 1, (0,)))
"""A CPU thread is a wave of one lane, which holds whole tiles."""
