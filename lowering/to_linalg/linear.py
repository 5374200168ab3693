"""Builds `norm.linear` from linalg ops."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, linalg, tensor
from norm_mlir.dialect.rewriting import pattern
from norm_mlir.dialect.types import shape_of
from norm_mlir.dialect.values import Value, f32
from norm_mlir.lowering.to_linalg.loops import generic, generic_op, sizes_of, zeros


@pattern(ops.Linear.OPERATION_NAME)
def lower_linears(op: ir.OpView) -> Value:
    """Builds one contraction in f32, in the form that linalg knows, and then adds the bias and rounds."""
    sizes, rank = [*sizes_of(op.x)[:-1], sizes_of(op.weight)[0]], op.y.type.rank
    *leading, n, k = map(ir.AffineDimExpr.get, range(rank + 1))
    maps = [ir.AffineMap.get(rank + 1, 0, each) for each in ([*leading, k], [n, k], [*leading, n])]
    contraction = generic_op([op.x, op.weight], zeros(sizes), maps)
    with ir.InsertionPoint(block := contraction.regions[0].blocks[0]):
        x, weight, total = map(_widened, block.arguments)
        linalg.YieldOp([(total + x * weight).ir])
    sums, element = contraction.result, op.y.type.element_type
    if op.bias is None and element == f32():
        return Value(sums)

    def finish(known: dict[ir.Value, ir.Value], _: ir.Value) -> ir.Value:
        total = Value(known[sums])
        return (total if op.bias is None else total + _widened(known[op.bias])).to(element).ir

    inputs = [sums, *list(op.operands)[2:]]
    return Value(generic(shape_of(op.y.type), inputs, tensor.empty(sizes, element), finish))


def _widened(number: ir.Value) -> Value:
    value = Value(number)
    return value.to(f32()) if value.is_float else value.apply(arith.sitofp, f32())
