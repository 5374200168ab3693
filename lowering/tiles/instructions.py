"""Builds each matrix unit's instructions, as ops of the amdgpu and nvgpu dialects."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from norm_mlir.dialect.bindings import amdgpu, gpu, ir, nvgpu, ub, vector
from norm_mlir.dialect.values import Value
from norm_mlir.lowering.tiles.layouts import DEPTH, Term
from norm_mlir.passes.targets.matrix_units import MatrixUnit


class Instructions(NamedTuple):
    multiply: Callable[[MatrixUnit, Value, Value, Value], Value]
    """Takes a lane's parts of the left operand, of the right one and of the sum, and returns the new sum."""
    uniform: Callable[[Value], Value]
    """Tells the compiler that all lanes hold the same scalar."""
    load_transposed: Callable[[ir.Value, Value], Sequence[Value]] | None = None
    """Loads a 16x16 block as the right operands for its columns, given the offset that each lane supplies."""
    supplied: tuple[tuple[Term, ...], tuple[Term, ...]] = ((), ())
    """The row and the column of that block whose offset a lane supplies."""


def _mfma(unit: MatrixUnit, left: Value, right: Value, total: Value) -> Value:
    depth = left.lanes * unit.columns.lanes
    return Value(amdgpu.mfma(16, 16, depth, right.ir, left.ir, total.ir))


def _wmma(unit: MatrixUnit, left: Value, right: Value, total: Value) -> Value:
    return Value(amdgpu.wmma(16, 16, DEPTH, right.ir, left.ir, total.ir))


def _first_lane(value: Value) -> Value:
    return Value(gpu.subgroup_broadcast(value.ir, gpu.BroadcastType.first_active_lane))


def _transpose_load(memory: ir.Value, offset: Value) -> list[Value]:
    return [
        Value(amdgpu.transpose_load(ir.VectorType.get([4], memory.type.element_type), memory, [offset.ir]))
    ]


def _mma_sync(unit: MatrixUnit, left: Value, right: Value, total: Value) -> Value:
    a, b, c = map(_in_pairs, (left, right, total))
    return _joined(nvgpu.mma_sync(c.type, a, b, c, [16, 8, DEPTH]), 0)


def _ldmatrix(memory: ir.Value, offset: Value) -> list[Value]:
    loaded = nvgpu.ldmatrix(ir.VectorType.get([4, 2], memory.type.element_type), memory, [offset.ir], True, 4)
    return [_joined(loaded, first) for first in (0, 2)]


def _in_pairs(values: Value) -> ir.Value:
    pairs = ub.poison(ir.VectorType.get([values.lanes // 2, 2], values.element))
    for number in range(values.lanes // 2):
        pairs = vector.insert(values.pick([2 * number, 2 * number + 1]).ir, pairs, [], [number])
    return pairs


def _joined(pairs: ir.Value, first: int) -> Value:
    """Returns two adjacent rows of a vector of pairs as one vector."""
    return Value(vector.shuffle(*(vector.extract(pairs, [], [first + n]) for n in (0, 1)), [0, 1, 2, 3]))


INSTRUCTIONS = {
    "mfma": Instructions(_mfma, _first_lane, _transpose_load, ((Term(4, 16, 1),), (Term(1, 4, 4),))),
    "wmma": Instructions(_wmma, _first_lane),
    "mma": Instructions(_mma_sync, lambda value: value, _ldmatrix, ((Term(1, 16, 1),), (Term(16, 2, 8),))),
}
