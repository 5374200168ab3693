"""Builders for the reductions and broadcasts of a row program, and the attributes that mark its ops."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import shape_of, tensor_type
from norm_mlir.dialect.values import Value, f32

NORMAL = "norm.normal"
"""On `math.rsqrt` and `arith.divf`: no operand or result is subnormal, so a GPU's fast unit may serve."""

IN_RANGE = "norm.in_range"
"""On `arith.truncf` to a minifloat: the operand is NaN or within the format's range, and needs no clamp."""

SHRINK = 1 - 2.0**-21
"""A factor that outweighs all the rounding errors between an amax and its scaled value."""


def mark_normal(value: Value) -> None:
    value.ir.owner.attributes[NORMAL] = ir.UnitAttr.get()


def reduce(kind: str, x: Value, centre: Value | None = None, group: int | None = None) -> Value:
    *leading, length = shape_of(x.type)
    result = tensor_type((*leading, length and ceil_div(length, group)) if group else (*leading, 1), f32())
    return Value(ops.Reduce.create([x.ir, centre and centre.ir], [result], kind=kind, group_size=group)[0])


def spread(reduced: Value, like: Value, group: int | None) -> Value:
    """Gives each column of `like` the value of its row, or of its group."""
    if group is None:
        return reduced.broadcast(like.type)
    return Value(ops.Broadcast.create([reduced.ir], [like.type], group_size=group)[0])


def gather(operands: list[ir.Value], type_: ir.Type, column: ir.AffineExpr) -> Value:
    """Builds a `norm.gather` that reads `column`, an expression of the result's own column."""
    columns = ir.AffineMapAttr.get(ir.AffineMap.get(1, 0, [column]))
    return Value(ops.Gather.create(operands, [type_], columns=columns)[0])
