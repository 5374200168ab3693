"""The --norm-merge-reductions pass, which lets dependent reductions share one pass over the row."""

import functools
import operator

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import before, pattern, producer, users
from norm_mlir.dialect.types import per_row, shape_of
from norm_mlir.dialect.values import Value
from norm_mlir.passes.base import tidy
from norm_mlir.passes.kernels import KernelPass
from norm_mlir.passes.parts import parts_of
from norm_mlir.passes.row_ops import IN_RANGE, SHRINK, reduce, spread
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.tile_program import is_tiled


class MergeReductions(KernelPass):
    """Make consecutive reductions independent, so that they share a pass and a barrier.

    Needs a row program, and leaves one. The patterns look only through f32 arithmetic, so a rounding or a
    bias between two reductions keeps them apart.
    """

    name = "norm-merge-reductions"

    def rewrite_function(self, function: ir.OpView) -> None:
        if is_tiled(function):
            return
        with parts_of(function) as parts:
            for part in parts:
                RowProgram(part, self.name)  # Refuses any other stage.
        _variance(function)
        _amax_before_rstd(function)
        tidy(function)


@pattern("norm.reduce")
def _variance(op: ops.Reduce) -> Value | None:
    """Rewrites mean((x - c) * (x - c)) as variance(x, c), which can read x before c is known."""
    square = producer(op.operands[0], "arith.mulf")
    if op.option("kind") != "mean" or square is None or square.lhs != square.rhs:
        return None
    difference = producer(square.lhs, "arith.subf")
    if difference is None or (centre := _row_value(difference.rhs)) is None:
        return None
    return reduce("variance", Value(difference.lhs), Value(centre))


@pattern("norm.reduce")
def _amax_before_rstd(op: ops.Reduce) -> Value | None:
    """Rewrites amax(x * rstd * w) as amax(x * w) * rstd, which does not wait for rstd."""
    if op.option("kind") != "amax":
        return None
    x, factors = op.operands[0], list[ir.Value]()
    while (product := producer(x, "arith.mulf")) is not None:
        x, rstd = product.lhs, _row_value(product.rhs)
        if rstd is not None and producer(rstd, "math.rsqrt"):
            break
        factors.insert(0, product.rhs)
    else:
        return None
    unscaled = functools.reduce(operator.mul, map(Value, factors), Value(x))
    amax = reduce("amax", unscaled, group=op.option("group_size")) * Value(rstd)
    # Fold rstd into the quantiser's own factor too: a row then costs one multiply an element, not three.
    for user in users(op.operands[0]):
        broadcast = producer(user.rhs, "norm.broadcast") if user.name == "arith.mulf" else None
        if broadcast is None or broadcast.operands[0].type != op.result.type:
            continue
        if op.is_before_in_block(user):
            with before(user):
                factor = Value(broadcast.operands[0]) * Value(rstd)
                if any(IN_RANGE in reader.attributes for reader in users(user.result)):
                    factor *= SHRINK  # The new order of the products brings new rounding errors.
                scaled = unscaled * spread(factor, unscaled, broadcast.option("group_size"))
            user.result.replace_all_uses_with(scaled.ir)
    return amax


def _row_value(value: ir.Value) -> ir.Value | None:
    """Returns the source of `value` if it is a broadcast of one value for each row."""
    broadcast = producer(value, "norm.broadcast")
    if broadcast is None or not isinstance(broadcast.operands[0].type, ir.RankedTensorType):
        return None
    source = broadcast.operands[0]
    return source if shape_of(source.type) == per_row(shape_of(value.type)) else None
