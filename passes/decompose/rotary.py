"""Decomposes `norm.rope` and `norm.rotate` into the ops of a row program."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.types import shape_of, tensor_type
from norm_mlir.dialect.values import Value, f32, fma, integer, select, with_element


def rotate(op: ops.Rotate, x: Value) -> list[Value]:
    return [_quarter_turn(x, x.type.shape[-1], _is_interleaved(op))]


def rope(op: ops.Rope, x: Value, _: Value, positions: Value) -> list[Value]:
    table, column = op.operands[1], ir.AffineDimExpr.get(0)
    length, rotary = x.type.shape[-1], table.type.shape[-1]
    # Columns past the rotary ones read angles too, only so that every vector reads in the same pattern.
    angle = ir.AffineExpr.get_floor_div(column % rotary, 2) if _is_interleaved(op) else column % (rotary // 2)
    like = with_element(x.type, table.type.element_type)
    cos, sin = (_gather([table, positions.ir], like, at).to(f32()) for at in (angle, angle + rotary // 2))
    turned = fma(_quarter_turn(x, rotary, _is_interleaved(op)), sin, x * cos)
    return [turned if rotary == length else select(_before(x, rotary), turned, x)]


def _is_interleaved(op: ops.NormOp) -> bool:
    return bool(op.option("style") == "interleaved")


def _quarter_turn(x: Value, rotary: int, interleaved: bool) -> Value:
    column = ir.AffineDimExpr.get(0)
    partner = _gather(
        [x.ir], x.type, column + 1 - column % 2 * 2 if interleaved else (column + rotary // 2) % rotary
    )
    first = (_column(x) & 1).equals(0) if interleaved else _before(x, rotary // 2)
    sign = select(first, -0.0, 0.0).bitcast(integer(32))
    return (partner.bitcast(integer(32)) ^ sign).bitcast(f32())


def _before(x: Value, column: int) -> Value:
    """Returns a mask of the columns below `column`. It drops low bits, so a vector shares one answer."""
    zeros = (column & -column).bit_length() - 1
    return _column(x) >> zeros < column >> zeros


def _column(x: Value) -> Value:
    return Value(ops.Column.create([], [tensor_type(shape_of(x.type)[-1:], integer(32))])[0])


def _gather(operands: list[ir.Value], type_: ir.Type, column: ir.AffineExpr) -> Value:
    columns = ir.AffineMapAttr.get(ir.AffineMap.get(1, 0, [column]))
    return Value(ops.Gather.create(operands, [type_], columns=columns)[0])
