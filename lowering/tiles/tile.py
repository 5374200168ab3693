"""Builders for tiles, the two-dimensional vectors that one wave holds. A size of 1 broadcasts.

Positions are i32, and offsets in memory are `index`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.bindings import math as math_dialect
from norm_mlir.dialect.types import I8, Element
from norm_mlir.dialect.values import (
    Operand,
    Value,
    constant,
    either,
    f32,
    fma,
    index,
    integer,
    loop,
    unify,
)
from norm_mlir.lowering.expand.logistic import APPROXIMATE

Reduction = Literal["add", "maxnumf", "maxsi", "maxui", "or"]


def word(number: int) -> Value:
    return constant(number, integer(32))


def wide(position: Value) -> Value:
    """Converts a position that is not negative to `index`."""
    return position.apply(arith.index_castui, ir.IndexType.get())


def narrow(value: Value) -> Value:
    return value.apply(arith.index_castui, integer(32))


def least(a: Operand, b: Operand) -> Value:
    return Value(arith.minsi(*unify(a, b)))


def most(a: Operand, b: Operand) -> Value:
    return Value(arith.maxsi(*unify(a, b)))


def negation(condition: Value) -> Value:
    return condition ^ -1


def full(number: float, rows: int, columns: int, element: ir.Type | None = None) -> Value:
    return constant(number, ir.VectorType.get([rows, columns], element or f32()))


def steps(size: int, axis: int) -> Value:
    """Returns the `index` values from 0 along `axis`, in a tile whose other size is 1."""
    line = vector.step(ir.VectorType.get([size], ir.IndexType.get()))
    return _with_axis(line, 1 - axis)


def positions(size: int, axis: int) -> Value:
    return narrow(steps(size, axis))


def _with_axis(line: ir.Value, axis: int) -> Value:
    shape = list(line.type.shape)
    shape.insert(axis, 1)
    return Value(vector.shape_cast(ir.VectorType.get(shape, line.type.element_type), line))


def reduce(kind: Reduction, tile: Value, axis: int) -> Value:
    """Reduces a tile along `axis`, whose size becomes 1."""
    identity = {"add": -0.0, "maxnumf": -math.inf, "maxsi": -(1 << 31), "maxui": 0, "or": 0}[kind]
    start = constant(identity, ir.VectorType.get([tile.type.shape[1 - axis]], tile.element))
    combining = ir.Attribute.parse(f"#vector.kind<{kind}>")
    return _with_axis(vector.multi_reduction(combining, tile.ir, start.ir, [axis]), axis)


def only(tile: Value) -> Value:
    """Returns the element of a 1x1 tile."""
    return Value(vector.extract(tile.ir, [], [0, 0]))


def contract(left: Value, right: Value, total: Value, *, transposed: bool) -> Value:
    """Adds a product to `total`. `right` is k x columns, or if it is `transposed` columns x k."""
    row, column, k = map(ir.AffineDimExpr.get, range(3))
    axes = ([row, k], [column, k] if transposed else [k, column], [row, column])
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(3, 0, each)) for each in axes]
    kinds = [f"#vector.iterator_type<{kind}>" for kind in ("parallel", "parallel", "reduction")]
    iterators = ir.Attribute.parse(f"[{', '.join(kinds)}]")
    return Value(vector.contract(total.type, left.ir, right.ir, total.ir, maps, iterators))


def is_transposed(contraction: ir.OpView) -> bool:
    return bool(contraction.indexing_maps[1].value.results[1] == ir.AffineDimExpr.get(2))


def exp(x: Value, factor: float = 1.0, doublings: int = 0) -> Value:
    """Returns `exp(factor * x) * 2^doublings` for an x that is not positive, by a GPU's fast unit."""
    slope = factor / math.log(2)
    power = math_dialect.exp2((fma(x, slope, doublings) if doublings else x * slope).ir)
    power.owner.attributes[APPROXIMATE] = ir.UnitAttr.get()
    return Value(power)


def as_factor(tile: Value, stored: Element, factor: Element) -> Value:
    """Converts a tile of `stored`, or of its bytes, to a 16-bit type that holds it exactly."""
    if stored is factor:
        return tile
    if stored is I8:
        return tile.apply(arith.sitofp, factor.type)
    # Only bytes can be widened, so codes that have just been rounded go through theirs.
    return (tile.bitcast(integer(8)) if tile.is_float else tile).bitcast(stored.type).to(factor.type)


def repeat(
    start: Value,
    stop: Value,
    step: "Value | int",
    state: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Builds a loop over positions, as `loop` does over indices."""
    stride = wide(step) if isinstance(step, Value) else index(step)
    return loop(wide(start), wide(stop), stride, state, lambda at, carried: body(narrow(at), carried))


def only_if(condition: Value, make: Callable[[], Sequence[Value]], otherwise: Sequence[Value]) -> list[Value]:
    """Returns what `make` builds if `condition` holds, and skips that code if it does not."""
    types = [value.type for value in otherwise]
    branches = lambda: [value.ir for value in make()], lambda: [value.ir for value in otherwise]
    return list(map(Value, either(condition, types, *branches)))
