"""Rewrites `norm.pool` as sums over rows, which --norm-to-linalg can lower."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import pattern
from norm_mlir.dialect.types import F32, Tensor, shape_of
from norm_mlir.dialect.values import Value, fma


@pattern(ops.Pool.OPERATION_NAME)
def expand_pools(op: ir.OpView) -> Value:
    """Computes the same corrected two-pass sums as a kernel does."""
    shape, (means, variances) = shape_of(op.result.type), map(Value, op.operands)
    per_group = Tensor((*shape[: -ops.GROUP_AXES], *[1] * ops.GROUP_AXES), F32)

    def average(terms: Value) -> Value:
        total = Value(ops.SumRows.create([terms.ir], [per_group.type])[0])
        return total.broadcast(terms.type) / ops.rows_in_group(shape)

    rough = average(means)
    deviations = means - rough
    error = average(deviations)
    if op.option("kind") == "mean":
        return rough + error
    return (average(fma(deviations, deviations, variances)) - error * error).maximum(0)
