"""Evaluates the row programs round a product on tiles."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import body_of, producer
from norm_mlir.dialect.types import I1, Tensor
from norm_mlir.dialect.values import Value, element_of, integer, unify, with_element
from norm_mlir.lowering.rows.emitter import copy_elementwise
from norm_mlir.lowering.rows.memory import as_bytes
from norm_mlir.lowering.tiles.memory import Tensors
from norm_mlir.lowering.tiles.tile import full, wide
from norm_mlir.passes.linear_program import LinearKernel, ancestors, input_role, output_role


@dataclass(frozen=True)
class Runs:
    """Runs of adjacent columns, which form a tile with one run in each of its rows."""

    rows: Value
    """The row of the batch that each run lies in, counted over all its leading axes."""
    columns: Value
    """A column of positions, at which the runs start."""
    width: int


class Evaluator:
    """Computes a kernel's values at some runs. One that is the same along a row has a single column."""

    def __init__(
        self, kernel: LinearKernel, tensors: Tensors, runs: Runs, given: Callable[[ir.OpView], Value]
    ) -> None:
        """`given` supplies the results of the products and the reductions."""
        self._kernel, self._tensors, self._runs, self._given = kernel, tensors, runs, given
        self._known: dict[ir.Value, Value] = {}
        self._indices, remaining = list[Value](), runs.rows
        for axis in reversed(range(len(kernel.program.x.shape) - 1)):
            self._indices.insert(0, remaining % tensors.size("x", axis) if axis else remaining)
            remaining //= tensors.size("x", axis)

    def whole(self, value: ir.Value) -> Value:
        """Returns `value` with an element for each column of the runs."""
        return self._value(value).broadcast(full(0, self._runs.columns.lanes, self._runs.width).type)

    def store(self, outputs: Mapping[int, Value]) -> None:
        """Stores the outputs at these positions, each in the runs for which its condition holds."""
        for position, wanted in outputs.items():
            value, role = self._kernel.outputs[position], output_role(position)
            if _varies(Tensor.of(value)):
                data = self.whole(value)
            else:
                data = self._value(value).broadcast(self._runs.columns.type)
                wanted &= self._runs.columns.equals(0)
            self._tensors.memory(role).store_rows(self._starts(role), as_bytes(data), wanted)

    def load(self, values: Container[ir.Value]) -> None:
        """Loads the kernel's inputs that are among `values`, and keeps them for later."""
        for position, argument in enumerate(self._kernel.inputs):
            if argument in values:
                self._known[argument] = self._load(input_role(position))

    def _value(self, value: ir.Value) -> Value:
        self.load(needed := ancestors([value]) - self._known.keys())
        for op in body_of(self._kernel.function).operations:
            if op.results and op.result in needed:
                self._known[op.result] = self._compute(op)
        return self._known[value]

    def _compute(self, op: ir.OpView) -> Value:
        if isinstance(op, ops.Linear | ops.Reduce):
            return self._given(op)
        operands = [self._known[operand] for operand in op.operands]
        if producer(op.result, "arith.constant"):
            return copy_elementwise(op, [], element_of(op.result.type))
        operands = list(map(Value, unify(*operands)))
        return copy_elementwise(op, operands, with_element(operands[0].type, element_of(op.result.type)))

    def _starts(self, role: str) -> Value:
        type_ = self._tensors.types[role]
        leading = self._indices[len(self._indices) + 1 - len(type_.shape) :] if type_.shape else []
        start = self._tensors.offset(role, *leading).broadcast(self._runs.columns.type)
        return start + wide(self._runs.columns) if _varies(type_) else start

    def _load(self, role: str) -> Value:
        type_ = self._tensors.types[role]
        tile = self._tensors.memory(role).load_rows(
            self._starts(role), self._runs.width if _varies(type_) else 1
        )
        if type_.element is I1:
            return tile.apply(arith.trunci, integer(1))
        return tile.bitcast(type_.element.type) if type_.element.minifloat else tile


def _varies(type_: Tensor) -> bool:
    return type_.shape[-1:] not in ((), (1,))
