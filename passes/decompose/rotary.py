"""Decomposes `norm.rope` and `norm.rotate` into the ops of a row program."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.types import F32, shape_of, tensor_type
from norm_mlir.dialect.values import Value, f32, fma, integer, select, with_element
from norm_mlir.passes.row_ops import gather


def rotate(op: ops.Rotate, x: Value) -> list[Value]:
    return [_quarter_turn(x, x.type.shape[-1], _is_interleaved(op))]


def rope(op: ops.Rope, x: Value, _: Value, positions: Value) -> list[Value]:
    table, column = op.operands[1], ir.AffineDimExpr.get(0)
    length, rotary = x.type.shape[-1], table.type.shape[-1]
    # Columns past the rotary ones read angles too, only so that every vector reads in the same pattern.
    angle = ir.AffineExpr.get_floor_div(column % rotary, 2) if _is_interleaved(op) else column % (rotary // 2)
    like = with_element(x.type, table.type.element_type)
    cos, sin = (gather([table, positions.ir], like, at).to(f32()) for at in (angle, angle + rotary // 2))
    turned = fma(_quarter_turn(x, rotary, _is_interleaved(op)), sin, x * cos)
    return [turned if rotary == length else select(_before(x, rotary), turned, x)]


def turn(op: ops.Turn, x: Value, *_: Value) -> list[Value]:
    (start, width), style, length = op.span, op.option("style"), x.type.shape[-1]
    # The columns that are not turned read in the same pattern, so that all vectors are alike.
    column = ir.AffineDimExpr.get(0)
    column = column if width == length else (column + -start % width) % width

    def read(source: ir.AffineExpr) -> Value:
        return gather([x.ir], x.type, source + start)

    own, is_first = x, _before(x, start + width // 2)
    if style == "interleaved":
        partner, is_first = read(column + 1 - column % 2 * 2), (_column(x) & 1).equals(start % 2)
    elif style == "deinterleaved":
        even, odd = (read(column % (width // 2) * 2 + member) for member in (0, 1))
        own, partner = select(is_first, even, odd), select(is_first, odd, even)
    else:
        partner = read((column + width // 2) % width)
    if (negate := op.option("negate")) != "neither":
        partner = _negated(partner, is_first, where=negate != "second")
    along, across = (
        (factor * _angles(op, role, column)).to((op.option("round_products") or F32).type).to(f32())
        for factor, role in ((own, "cos"), (partner, "sin"))
    )
    y = along + across
    y = select(_before(x, start + width), y, x) if start + width < length else y
    return [select(_before(x, start), x, y) if start else y]


def _angles(op: ops.Turn, role: str, column: ir.AffineExpr) -> Value:
    """Returns the cosine or the sine for each column of x."""
    table, x = Value(op.operand(role)), op.operands[0]
    like, size = with_element(x.type, table.element), table.type.shape[-1]
    source = op.columns_of(role).results[0].compose(ir.AffineMap.get(1, 0, [column]))
    if size in (1, x.type.shape[-1]):
        table = table.broadcast(like)
        if size == 1 or source == ir.AffineDimExpr.get(0):
            return table.to(f32())
    return gather([table.ir], like, source).to(f32())


def _negated(x: Value, condition: Value, where: bool = True) -> Value:
    """Flips the sign of x in the columns for which `condition` equals `where`."""
    sign = select(condition, *((-0.0, 0.0) if where else (0.0, -0.0))).bitcast(integer(32))
    return (x.bitcast(integer(32)) ^ sign).bitcast(f32())


def _is_interleaved(op: ops.NormOp) -> bool:
    return bool(op.option("style") == "interleaved")


def _quarter_turn(x: Value, rotary: int, interleaved: bool) -> Value:
    column = ir.AffineDimExpr.get(0)
    partner = gather(
        [x.ir], x.type, column + 1 - column % 2 * 2 if interleaved else (column + rotary // 2) % rotary
    )
    first = (_column(x) & 1).equals(0) if interleaved else _before(x, rotary // 2)
    return _negated(partner, first)


def _before(x: Value, column: int) -> Value:
    """Returns a mask of the columns below `column`. It drops low bits, so a vector shares one answer."""
    zeros = (column & -column).bit_length() - 1
    return _column(x) >> zeros < column >> zeros


def _column(x: Value) -> Value:
    return Value(ops.Column.create([], [tensor_type(shape_of(x.type)[-1:], integer(32))])[0])
