"""--norm-to-linalg"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, linalg, tensor
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, name_of, producer, replace, symbol_of, users, walk
from norm_mlir.dialect.types import Shape, shape_of
from norm_mlir.dialect.values import Value, constant, f32, index, integer
from norm_mlir.passes.base import FunctionPass
from norm_mlir.passes.decompose import decompose
from norm_mlir.passes.kernels import LAYER_OP_NAMES, is_kernel

_CHUNK = 64
"""linalg may add in sequence, which loses too much on a long row. So a sum is a tree of chunks."""
_DYNAMIC_LEVELS = 2
"""Levels of chunks in a row of unknown length, which keep each sum short up to half a million elements."""

_Size: TypeAlias = "int | ir.Value"


@dataclass(frozen=True)
class ToLinalg(FunctionPass):
    """Rewrite norm ops as linalg on tensors, for another compiler to take on.

    Needs norm ops on tensors, at any stage before --norm-to-vector and among any other ops. Leaves only
    upstream ops in their place, with the same roundings.
    """

    name = "norm-to-linalg"

    def rewrite(self, op: ir.OpView) -> None:
        for function in walk(op, "func.func"):
            if is_kernel(function) and function.is_external:
                raise IRError.at(
                    function,
                    f"--{self.name} works on tensors, but @{symbol_of(function)} is past --norm-to-vector",
                )
        super().rewrite(op)

    def rewrite_function(self, function: ir.OpView) -> None:
        is_row_program = is_kernel(function) or walk(function, "norm.reduce", "norm.broadcast")
        foreign = set() if is_row_program else {op.result for op in walk(function) if _is_elementwise(op)}
        results = {value for op in walk(function, *LAYER_OP_NAMES) for value in decompose(op)}
        program = [op for op in walk(function) if _is_row_op(op) and op.result not in foreign]
        _Lowering(function, program).run(results)
        for op in walk(function):
            for name in [name for name in op.attributes if name.startswith("norm.")]:
                del op.attributes[name]


@dataclass(frozen=True)
class _Reduction:
    term: Callable[..., Value]
    """What an element contributes, given one of each operand."""
    combine: Callable[[Value, Value], Value]
    """Zero must be neutral among the terms."""
    averages: bool = False


def _square(x: Value) -> Value:
    return x * x


_REDUCTIONS = {
    "mean": _Reduction(lambda x: x, operator.add, averages=True),
    "variance": _Reduction(lambda x, centre: _square(x - centre), operator.add, averages=True),
    "amax": _Reduction(abs, Value.maximum),
    "amaxnum": _Reduction(abs, Value.maxnum),
}


def _is_elementwise(op: ir.OpView) -> bool:
    on_tensors = len(op.results) == 1 and isinstance(op.result.type, ir.RankedTensorType)
    return on_tensors and len(op.operands) > 0 and name_of(op).startswith(("arith.", "math."))


def _is_row_op(op: ir.OpView) -> bool:
    return isinstance(op, ops.Reduce | ops.Broadcast) or _is_elementwise(op)


class _Lowering:
    """Gives each value that must exist as a tensor one `linalg.generic`, which computes the rest inline.

    A broadcast so becomes an indexing map, and each generic takes its sizes from the tensors that it reads.
    That keeps a broadcast right when CSE has shared it between rows of different dynamic sizes.
    """

    def __init__(self, function: ir.OpView, program: list[ir.OpView]) -> None:
        # By result, since an op's hash changes with its operands.
        self._pending = {op.result: op for op in program}
        # Only a kernel's arguments are known to share their dynamic sizes.
        arguments = body_of(function).arguments if is_kernel(function) else ()
        self._implied = [argument for argument in arguments if _is_tensor(argument) and users(argument)]

    def run(self, results: set[ir.Value]) -> None:
        """`results` are kept as tensors, so that a chain of layers is not computed again by each."""
        self._erase_unused()
        stored = [op for op in self._pending.values() if op.result in results or self._needs_tensor(op)]
        for op in stored:
            with before(op):
                lowered = self._reduce(op) if isinstance(op, ops.Reduce) else self._map([op.result])
            del self._pending[op.result]
            replace(op, [lowered])
        self._erase_unused()

    def _erase_unused(self) -> None:
        for op in list(reversed(self._pending.values())):
            if users(op.result):
                continue
            scalars = {producer(operand, "arith.constant") for operand in op.operands}
            del self._pending[op.result]
            op.operation.erase()
            for scalar in scalars:
                if scalar is not None and not users(scalar.result):
                    scalar.operation.erase()

    def _needs_tensor(self, op: ir.OpView) -> bool:
        if isinstance(op, ops.Reduce) or not all(map(self._is_pending, users(op.result))):
            return True
        # Inline, a value such as rstd would be computed again for every element of its row.
        return _is_elementwise(op) and any(isinstance(user, ops.Broadcast) for user in users(op.result))

    def _is_pending(self, op: ir.OpView) -> bool:
        return any(result in self._pending for result in op.results)

    def _map(self, values: Sequence[ir.Value], function: Callable[..., Value] = lambda x: x) -> ir.Value:
        """A tensor like the first of `values`, with `function` of their elements."""
        like, inputs = values[0], self._inputs(values)

        def body(known: dict[ir.Value, ir.Value], _: ir.Value) -> ir.Value:
            return function(*(Value(self._element(value, known)) for value in values)).ir

        output = tensor.empty(self._sizes(like, inputs), like.type.element_type)
        return _generic(shape_of(like.type), inputs, output, body)

    def _reduce(self, op: ops.Reduce) -> ir.Value:
        reduction = _REDUCTIONS[op.option("kind")]
        partial = self._map(list(op.operands), reduction.term)
        *leading, length = _sizes_of(partial)
        if reduction.averages:
            for _ in range(_levels(length)):
                partial = _fold(_chunks(partial), reduction.combine)
        reduced = _fold(partial, reduction.combine)

        def finish(known: dict[ir.Value, ir.Value], _: ir.Value) -> ir.Value:
            total = Value(known[reduced])
            return (total / _as_float(length) if reduction.averages else total).ir

        output = tensor.empty([*leading, 1], f32())
        return _generic(shape_of(output.type), [reduced], output, finish, inputs_lack_row=True)

    def _inputs(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """The tensors that computing `values` reads."""
        seen: dict[ir.Value, None] = {}

        def visit(value: ir.Value) -> None:
            if value not in seen:
                seen[value] = None
                for operand in self._pending[value].operands if value in self._pending else ():
                    visit(operand)

        for value in values:
            visit(value)
        return [value for value in seen if _is_tensor(value) and value not in self._pending]

    def _element(self, value: ir.Value, known: dict[ir.Value, ir.Value]) -> ir.Value:
        """One element of `value`, built from the `known` elements of other values."""
        if value not in known and (op := self._pending.get(value)) is not None:
            operands = [self._element(operand, known) for operand in op.operands]
            if isinstance(op, ops.Broadcast):
                return operands[0]
            scalar = op.operation.clone()
            for position, operand in enumerate(operands):
                scalar.operands[position] = operand
            scalar.result.set_type(value.type.element_type)
            known[value] = scalar.result
        return known.get(value, value)

    def _sizes(self, value: ir.Value, inputs: Sequence[ir.Value]) -> list[_Size]:
        def dynamic_size(axis: int) -> ir.Value:
            for source in (*inputs, *self._implied):
                if len(shape := shape_of(source.type)) >= -axis and shape[axis] != 1:
                    return tensor.dim(source, index(len(shape) + axis).ir)
            raise IRError.at(
                value.owner, f"cannot tell the dynamic sizes of {value.type}: outside a kernel there is no x"
            )

        shape = shape_of(value.type)
        return [dynamic_size(axis) if size is None else size for axis, size in enumerate(shape, -len(shape))]


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _sizes_of(value: ir.Value) -> list[_Size]:
    shape = shape_of(value.type)
    return [tensor.dim(value, index(axis).ir) if size is None else size for axis, size in enumerate(shape)]


def _as_float(size: _Size) -> Value:
    if isinstance(size, int):
        return constant(size, f32())
    return Value(size).apply(arith.index_cast, integer(64)).apply(arith.sitofp, f32())


def _levels(length: _Size) -> int:
    if not isinstance(length, int):
        return _DYNAMIC_LEVELS
    return 1 + _levels(-(-length // _CHUNK)) if length > 2 * _CHUNK else 0


def _chunks(rows: ir.Value) -> ir.Value:
    """`rows` with its last axis split in two, after filling the last chunk with zeros."""
    *leading, length = _sizes_of(rows)
    if isinstance(length, int):
        count, padding = -(-length // _CHUNK), -length % _CHUNK
    else:
        chunks = (Value(length) + (_CHUNK - 1)) // _CHUNK
        count, padding = chunks.ir, (chunks * _CHUNK - Value(length)).ir
    if not isinstance(padding, int) or padding:
        whole = count * _CHUNK if isinstance(count, int) else count
        none, zero = [0] * len(leading), constant(0, f32())
        dynamic, static = _mixed([*none, padding])
        pad = tensor.PadOp(_f32_tensor([*leading, whole]), rows, [], dynamic, [*none, 0], static)
        with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * rows.type.rank)):
            tensor.YieldOp(zero.ir)
        rows = pad.result
    sizes, last = [*leading, count, _CHUNK], len(leading)
    groups = [*([axis] for axis in range(last)), [last, last + 1]]
    return tensor.expand_shape(_f32_tensor(sizes), rows, groups, *_mixed(sizes))


def _mixed(sizes: Sequence[_Size]) -> tuple[list[ir.Value], list[int]]:
    """The operands and the attribute by which MLIR's ops take sizes."""
    static = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]
    return [size for size in sizes if not isinstance(size, int)], static


def _f32_tensor(sizes: Sequence[_Size]) -> ir.Type:
    return ir.RankedTensorType.get(_mixed(sizes)[1], f32())


def _fold(terms: ir.Value, combine: Callable[[Value, Value], Value]) -> ir.Value:
    """Reduces away the last axis."""
    empty = tensor.empty(_sizes_of(terms)[:-1], f32())
    zeros = linalg.FillOp([empty.type], [constant(0, f32()).ir], [empty])
    with ir.InsertionPoint(block := zeros.regions[0].blocks.append(f32(), f32())):
        linalg.YieldOp([block.arguments[0]])

    def step(known: dict[ir.Value, ir.Value], so_far: ir.Value) -> ir.Value:
        return combine(Value(so_far), Value(known[terms])).ir

    return _generic(shape_of(terms.type), [terms], zeros.result, step)


def _generic(
    shape: Shape,
    inputs: Sequence[ir.Value],
    output: ir.Value,
    body: Callable[[dict[ir.Value, ir.Value], ir.Value], ir.Value],
    inputs_lack_row: bool = False,
) -> ir.Value:
    """Loops over `shape`, and reduces along the row if `output` lacks that axis.

    `body` gives an element of the output from each input's element and the output's own.
    """

    def indexing(value: ir.Value, lacks_row: bool) -> ir.Attribute:
        own, end = shape_of(value.type), len(shape) - lacks_row
        indices = [
            ir.AffineConstantExpr.get(0) if size == 1 and shape[axis] != 1 else ir.AffineDimExpr.get(axis)
            for axis, size in enumerate(own, end - len(own))
        ]
        return ir.AffineMapAttr.get(ir.AffineMap.get(len(shape), 0, indices))

    reduces = output.type.rank < len(shape)
    maps = [*(indexing(value, inputs_lack_row) for value in inputs), indexing(output, reduces)]
    loops = ["parallel"] * output.type.rank + ["reduction"] * reduces
    iterators = [ir.Attribute.parse(f"#linalg.iterator_type<{loop}>") for loop in loops]
    op = linalg.GenericOp(
        [output.type], inputs, [output], ir.ArrayAttr.get(maps), ir.ArrayAttr.get(iterators)
    )
    block = op.regions[0].blocks.append(*(value.type.element_type for value in (*inputs, output)))
    with ir.InsertionPoint(block):
        *elements, own = block.arguments
        linalg.YieldOp([body(dict(zip(inputs, elements)), own)])
    return op.result
