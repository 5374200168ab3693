"""The --norm-canonicalize pass, whose rewrite patterns simplify norm ops and change no bit of a result.

A rule has to keep the bits of the compiled kernel too. So it leaves an op that hides an f32 product from the
passes that contract and reorder those, and one that affects the kernels or their schedules, which fix the
order of a sum. Only a NaN's sign and payload may change, since LLVM keeps neither.
"""

from collections.abc import Sequence

from norm_mlir.dialect import elementwise, ops
from norm_mlir.dialect.bindings import ir, rewrite
from norm_mlir.dialect.rewriting import Rule, pattern_set, producer, users
from norm_mlir.dialect.types import broadcasts_to, shape_of
from norm_mlir.dialect.values import element_of, f32, repeated_number
from norm_mlir.passes.base import Pass

_NO_LIMIT = -1


class Canonicalize(Pass):
    """Simplify norm ops in ways that change no bit.

    Needs norm ops on tensors, at any stage and among any other ops. Leaves them without unused statistics,
    weights and scales of one, attributes that restate a default, or needless broadcasts.
    """

    name = "norm-canonicalize"
    anchors = ("builtin.module", "func.func")

    def rewrite(self, op: ir.OpView) -> None:
        config = rewrite.GreedyRewriteConfig()
        config.enable_folding = config.enable_constant_cse = False  # Those are --canonicalize's work.
        config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
        config.max_iterations = _NO_LIMIT  # Each rule makes the IR smaller.
        rules = [
            (kind.OPERATION_NAME, rule)
            for rule, bases in _RULES.items()
            for kind in ops.NormDialect.operations
            if issubclass(kind, bases)
        ]
        with pattern_set(rules) as patterns:
            rewrite.apply_patterns_and_fold_greedily(op.operation, patterns, config)


def _unused_results(op: ops.NormOp) -> list[ir.Value] | None:
    """Drops unused statistics. An unused dweight stays, since it decides which ops share its kernel."""
    needed = max((result.result_number + 1 for result in op.results if users(result)), default=0)
    count = min(count for count in op.result_counts if count >= needed)
    return _rebuilt(op, results=count) if count < len(op.results) else None


def _default_attributes(op: ops.NormOp) -> list[ir.Value] | None:
    """Drops the attributes that restate a default, so that CSE finds equal ops."""
    restated = [name for name, kind in op.known.items() if _restates(op, name, kind.default)]
    if "gain" in restated and _is_unrounded(op.results[0]):  # A gain of 1 is still a product.
        restated.remove("gain")
    return _rebuilt(op, without=restated) if restated else None


def _restates(op: ops.NormOp, name: str, default: float | str | None) -> bool:
    return default is not None and op.option(name) == default


def _weight_of_ones(op: ops.Normalization) -> list[ir.Value] | None:
    """Drops a weight that is 1 once its offset is added. A bias stays, as adding +0 changes a -0."""
    if op.weight is None or op.bias is not None or (weight := repeated_number(op.weight)) is None:
        return None
    if weight + (op.option("weight_offset") or 0) != 1:
        return None
    # --norm-merge-reductions finds the rstd before a quantiser with or without a weight.
    if _is_unrounded(op.y) and not all(_quantizes(each, op.y) for each in users(op.y)):
        return None
    return _rebuilt(op, operands=[op.x], without=["weight_offset"])


def _quantizes(op: ir.OpView, value: ir.Value) -> bool:
    return isinstance(op, ops.Quantization) and value not in list(op.operands)[1:]


def _scale_of_one(op: ops.Quantization) -> list[ir.Value] | None:
    """Drops a smoothing scale, or a static scale, that is 1."""
    *others, last = op.operands
    is_optional = len(others) in op.operand_counts
    return _rebuilt(op, operands=others) if is_optional and repeated_number(last) == 1 else None


def _identity_broadcast(op: ops.Broadcast) -> list[ir.Value] | None:
    """Replaces a broadcast to the same type by its operand."""
    if op.x.type != op.repeated.type or op.group_size:
        return None
    if not any(map(_is_in_a_kernel, users(op.repeated))) or repeated_number(op.x) is not None:
        return [op.x]
    if sum(map(_is_in_a_kernel, users(op.x))) > 1:  # The schedule counts a value and its copy as two.
        return None
    # A result after the first, such as dweight, has its own rules for which kernel may read it.
    is_computed = _is_in_a_kernel(producer(op.x))
    return None if is_computed and (op.x.result_number or _is_unrounded(op.repeated)) else [op.x]


def _broadcast_of_broadcast(op: ops.Broadcast) -> list[ir.Value] | None:
    """Replaces two broadcasts by one."""
    inner = producer(op.x, op.OPERATION_NAME)
    if inner is None or inner.group_size or op.group_size or inner.repeated.type.encoding is not None:
        return None
    source, middle, whole = (shape_of(value.type) for value in (inner.x, op.x, op.repeated))
    # --norm-merge-reductions looks for the broadcasts of one value for each row.
    is_per_row = (1,) in (source[-1:], middle[-1:])
    if not broadcasts_to(source, whole) or (is_per_row and _is_unrounded(op.repeated)):
        return None
    return _rebuilt(op, operands=[inner.x])


def _rows_of_rows(op: ops.Rows) -> list[ir.Value] | None:
    """Replaces `norm.rows` of `norm.rows` by the first, if both would be in one kernel."""
    inner = producer(op.x, op.OPERATION_NAME)
    return [op.x] if inner is not None and inner.operation.block == op.operation.block else None


def _is_in_a_kernel(op: ir.OpView | None) -> bool:
    return op is not None and (isinstance(op, ops.NormOp) or elementwise.is_elementwise(op))


def _is_unrounded(value: ir.Value) -> bool:
    """Returns whether `value` is an f32 that its kernel goes on to compute with."""
    return element_of(value.type) == f32() and any(map(_is_in_a_kernel, users(value)))


def _rebuilt(
    op: ops.NormOp,
    operands: Sequence[ir.Value] | None = None,
    results: int | None = None,
    without: Sequence[str] = (),
) -> list[ir.Value]:
    """Builds `op` again with other operands, its first `results` only, or `without` some attributes."""
    types = [result.type for result in op.results][:results]
    attributes = {name: attribute for name, attribute in op.attributes.items() if name not in without}
    built = list(
        ir.Operation.create(op.OPERATION_NAME, types, list(operands or op.operands), attributes).results
    )
    return built + built[:1] * (len(op.results) - len(built))  # MLIR wants a value for an unused result too.


_RULES: dict[Rule, tuple[type, ...]] = {
    _unused_results: (ops.Normalization, ops.Attention),
    _default_attributes: (ops.NormOp,),
    _weight_of_ones: (ops.RMSNorm, ops.LayerNorm, ops.L2Norm),  # A GroupNorm's affects its schedule.
    _scale_of_one: (ops.Quantization,),
    _identity_broadcast: (ops.Broadcast,),
    _broadcast_of_broadcast: (ops.Broadcast,),
    _rows_of_rows: (ops.Rows,),
}
