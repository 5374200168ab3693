"""Builds `norm.reduce` and `norm.sum_rows` from linalg ops."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from norm_mlir.dialect.bindings import arith, ir, tensor
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import shape_of, with_rank
from norm_mlir.dialect.values import Value, constant, f32, integer
from norm_mlir.lowering.to_linalg.loops import Size, generic, place, sizes_of, zeros

_CHUNK = 64
"""The terms in one level of a sum's tree. linalg may add in sequence, which is too inexact for long rows."""
_DYNAMIC_LEVELS = 2
"""Levels of chunks in a row of unknown length, which keep each sum short up to half a million elements."""


@dataclass(frozen=True)
class _Reduction:
    term: Callable[..., Value]
    """Maps an element of each operand to the term that it contributes."""
    combine: Callable[[Value, Value], Value]
    """Combines two terms. Zero must be its identity."""
    averages: bool = False


def _square(x: Value) -> Value:
    return x * x


REDUCTIONS = {
    "mean": _Reduction(lambda x: x, operator.add, averages=True),
    "variance": _Reduction(lambda x, centre: _square(x - centre), operator.add, averages=True),
    "amax": _Reduction(abs, Value.maximum),
    "amaxnum": _Reduction(abs, Value.maxnum),
    "or": _Reduction(
        lambda x: x, lambda a, b: (a.bitcast(integer(32)) | b.bitcast(integer(32))).bitcast(f32())
    ),
}


def reduce_terms(terms: ir.Value, reduction: _Reduction, group: int | None) -> ir.Value:
    """Reduces `terms` to one value for each row, or for each group of columns in it."""
    *leading, length = sizes_of(terms)
    if group and isinstance(length, int) and length % group:
        return _fold(_chunks(terms, group), reduction.combine)
    if group:
        count = length // group if isinstance(length, int) else (Value(length) // group).ir
        return _fold(_split(terms, [*leading, count, group]), reduction.combine)
    reduced = _add_up(terms) if reduction.averages else _fold(terms, reduction.combine)

    def finish(known: dict[ir.Value, ir.Value], _: ir.Value) -> ir.Value:
        total = Value(known[reduced])
        return (total / _as_float(length) if reduction.averages else total).ir

    output = tensor.empty([*leading, 1], f32())
    return generic(shape_of(output.type), [reduced], output, finish, inputs_lack_row=True)


def sum_rows(terms: ir.Value, result: ir.Type) -> ir.Value:
    """Sums `terms` over the axes that `result` lacks, by moving them last and adding up each in turn."""
    padded = with_rank(shape_of(result), terms.type.rank)
    kept = [axis for axis, size in enumerate(padded[:-1]) if size != 1] + [len(padded) - 1]
    order = kept + [axis for axis in range(len(padded)) if axis not in kept]
    sizes = sizes_of(terms)
    total = _picked(terms, [sizes[axis] for axis in order], [order.index(axis) for axis in sorted(order)])
    for _ in order[len(kept) :]:
        total = _add_up(total)
    missing, whole = len(padded) - result.rank, shape_of(result)
    shape = [sizes[missing + axis] if size is None else size for axis, size in enumerate(whole)]
    return _picked(total, shape, [axis - missing for axis in kept])


def _picked(source: ir.Value, sizes: Sequence[Size], axes: Sequence[int]) -> ir.Value:
    """Builds a tensor of `sizes`, whose indices on `axes` select each element from `source`."""
    output = tensor.empty(sizes, f32())
    shape = shape_of(output.type)

    def pick(*_: object) -> ir.Value:
        indices = place(shape, len(shape))
        return tensor.extract(source, [indices[axis].ir for axis in axes])

    return generic(shape, [], output, pick)


def _add_up(terms: ir.Value) -> ir.Value:
    for _ in range(_levels(shape_of(terms.type)[-1])):
        terms = _fold(_chunks(terms), operator.add)
    return _fold(terms, operator.add)


def _as_float(size: Size) -> Value:
    if isinstance(size, int):
        return constant(size, f32())
    return Value(size).apply(arith.index_cast, integer(64)).apply(arith.sitofp, f32())


def _levels(length: int | None) -> int:
    if length is None:
        return _DYNAMIC_LEVELS
    return 1 + _levels(ceil_div(length, _CHUNK)) if length > 2 * _CHUNK else 0


def _chunks(rows: ir.Value, size: int = _CHUNK) -> ir.Value:
    """Splits the last axis of `rows` into chunks, after padding the last chunk with zeros."""
    *leading, length = sizes_of(rows)
    if isinstance(length, int):
        count, padding = ceil_div(length, size), -length % size
    else:
        chunks = (Value(length) + (size - 1)) // size
        count, padding = chunks.ir, (chunks * size - Value(length)).ir
    if not isinstance(padding, int) or padding:
        whole = count * size if isinstance(count, int) else count
        none, zero = [0] * len(leading), constant(0, f32())
        dynamic, static = _mixed([*none, padding])
        pad = tensor.PadOp(_f32_tensor([*leading, whole]), rows, [], dynamic, [*none, 0], static)
        with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * rows.type.rank)):
            tensor.YieldOp(zero.ir)
        rows = pad.result
    return _split(rows, [*leading, count, size])


def _split(rows: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    last = len(sizes) - 2
    groups = [*([axis] for axis in range(last)), [last, last + 1]]
    return tensor.expand_shape(_f32_tensor(sizes), rows, groups, *_mixed(sizes))


def _mixed(sizes: Sequence[Size]) -> tuple[list[ir.Value], list[int]]:
    """Splits sizes into the dynamic operands and the static attribute that MLIR's ops take."""
    static = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]
    return [size for size in sizes if not isinstance(size, int)], static


def _f32_tensor(sizes: Sequence[Size]) -> ir.Type:
    return ir.RankedTensorType.get(_mixed(sizes)[1], f32())


def _fold(terms: ir.Value, combine: Callable[[Value, Value], Value]) -> ir.Value:
    """Reduces away the last axis."""

    def step(known: dict[ir.Value, ir.Value], so_far: ir.Value) -> ir.Value:
        return combine(Value(so_far), Value(known[terms])).ir

    return generic(shape_of(terms.type), [terms], zeros(sizes_of(terms)[:-1]), step)
