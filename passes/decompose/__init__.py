"""The --norm-decompose pass, which expands layer ops into elementwise ops and row reductions."""

from collections.abc import Callable

import numpy as np

from norm_mlir.dialect import elementwise, ops
from norm_mlir.dialect.bindings import ir, math
from norm_mlir.dialect.rewriting import before, clone_with, name_of, pattern, producer, replace, walk
from norm_mlir.dialect.types import BF16, F16, Tensor, per_row, run_of, shape_of, tensor_type
from norm_mlir.dialect.values import Value, constant, element_of, f32, fma, integer, select, with_element
from norm_mlir.passes.base import tidy
from norm_mlir.passes.decompose import quantization, rotary
from norm_mlir.passes.kernels import DECOMPOSED_NAMES, KIND, KernelPass
from norm_mlir.passes.linear_program import LINEAR
from norm_mlir.passes.row_ops import gather, mark_normal, reduce

_LONGEST_EXACT_ROWS = {BF16: 1 << 16, F16: 1 << 13}


class Decompose(KernelPass):
    """Rewrite each kernel as a row program.

    Needs the kernels of --norm-fuse. Leaves elementwise arith and math ops in f32, `norm.reduce`,
    `norm.sum_rows`, `norm.pool`, `norm.broadcast`, `norm.gather` and `norm.store`, with an `arith.truncf` at
    each rounding point. A `norm.linear` is left with no bias and a result of f32.
    """

    name = "norm-decompose"

    def rewrite_function(self, function: ir.OpView) -> None:
        compute_in_f32(function, constants=True)
        _read_groups(function)
        for op in walk(function, *DECOMPOSED_NAMES):
            decompose(op)
        if walk(function, ops.Linear.OPERATION_NAME):
            _bare_product(function)
            function.attributes[KIND] = ir.StringAttr.get(LINEAR)
        tidy(function)


def decompose(op: ops.NormOp) -> list[ir.Value]:
    """Replaces one op with its part of a row program, and returns the new values of its results."""
    with before(op):
        values = _RULES[type(op)](op, *map(_widened, op.operands))
        rounded = [value.to(result.type.element_type).ir for value, result in zip(values, op.results)]
    replace(op, rounded)
    return rounded


@pattern("norm.linear")
def _bare_product(op: ops.Linear) -> Value | None:
    """Moves a product's bias and rounding into the row program after it."""
    x, weight, *bias = op.operands
    if not bias and element_of(op.result.type) == f32():
        return None
    wide = with_element(op.result.type, f32())
    y = Value(ops.Linear.create([x, weight], [wide], stable_weight=op.option("stable_weight"))[0])
    return (y + _widened(bias[0]) if bias else y).to(element_of(op.result.type))


def _rmsnorm(op: ops.NormOp, x: Value, *affine: Value) -> list[Value]:
    rstd = _rstd(op, reduce("mean", x * x))
    return [_weighted(op, x * rstd, *affine), rstd]


def _rstd(op: ops.NormOp, mean_square: Value) -> Value:
    eps = op.option("eps")
    rstd = Value(math.rsqrt((mean_square + eps).ir))
    if eps >= np.finfo(np.float32).smallest_normal:
        mark_normal(rstd)
    return rstd


def _l2norm(op: ops.NormOp, x: Value, *affine: Value) -> list[Value]:
    eps, floor, gain = map(op.option, ("eps", "floor", "gain"))
    inverse = Value(math.rsqrt((reduce("mean", x * x) * x.type.shape[-1] + (eps or 0)).ir))
    if max(eps or 0, (floor or 0) ** 2) >= np.finfo(np.float32).smallest_normal:
        mark_normal(inverse)  # A subnormal sum that counts as 0 is below the floor either way.
    if floor:
        inverse = inverse.minimum(1 / floor)
    return [_weighted(op, x * (inverse if gain is None else inverse * gain), *affine)]


def _weighted(op: ops.NormOp, y: Value, weight: Value | None = None, bias: Value | None = None) -> Value:
    y = _rounded_before_weight(op, y)
    if weight is not None:
        weight = _with_offset(op, weight)
        y = y * weight if bias is None else fma(y, weight, bias)
    return y


def _layernorm(op: ops.NormOp, x: Value, *affine: Value) -> list[Value]:
    mean = _mean(op, x)
    y, rstd = _rmsnorm(op, x - mean, *affine)
    return [y, mean, rstd]


def _groupnorm(op: ops.NormOp, x: Value, *_: Value) -> list[Value]:
    mean = _mean(op, x)
    variance = reduce("variance", x, mean)
    if ops.rows_in_group(shape_of(x.type)) > 1:
        moments = [mean.ir, variance.ir]
        mean, variance = (
            Value(ops.Pool.create(moments, [mean.type], kind=k)[0]) for k in ("mean", "variance")
        )
    factor, affine = _rstd(op, variance), [_by_column(each, x) for each in list(op.operands)[1:]]
    if affine:
        factor *= affine[0]
    return [fma(x - mean, factor, affine[1]) if affine[1:] else (x - mean) * factor]


def _by_column(parameter: ir.Value, x: Value) -> Value:
    """Returns a GroupNorm's weight or bias in f32, with one element for each row of x or for each column."""
    shape, whole = shape_of(parameter.type), shape_of(x.type)
    if run := run_of(shape, whole):
        return _widened(_repeated(parameter, x.type, run).ir)
    return _widened(parameter).broadcast(tensor_type(per_row(whole), f32()) if shape[-1] == 1 else x.type)


def _repeated(runs: ir.Value, like: ir.Type, run: int) -> Value:
    """Reads each element of a kernel's argument for `run` adjacent columns."""
    column = ir.AffineExpr.get_floor_div(ir.AffineDimExpr.get(0), run)
    return gather([runs], with_element(like, runs.type.element_type), column)


@pattern("norm.broadcast")
def _read_groups(op: ops.Broadcast) -> Value | None:
    """Rewrites a broadcast by groups as a gather if it repeats an argument, which no reduction gave."""
    source, run = op.operands[0], op.option("group_size")
    if not run or producer(source) or not run_of(shape_of(source.type), shape_of(op.result.type)):
        return None
    return _repeated(source, op.result.type, run) if Value(source).is_float else None


def _mean(op: ops.NormOp, x: Value) -> Value:
    mean = reduce("mean", x)
    if not _adds_up_exactly(Tensor.of(op.operands[0])):
        # With a small eps, rstd would magnify the rounding error in the mean of a constant row.
        ones, zeros = reduce("or", x), reduce("or", (x.bitcast(integer(32)) ^ -1).bitcast(f32()))
        is_constant = (ones.bitcast(integer(32)) & zeros.bitcast(integer(32))).equals(0)
        mean = select(is_constant, ones, mean)
    return mean


def _adds_up_exactly(x: Tensor) -> bool:
    """Returns whether f32 can sum a row of equal elements of this type without rounding."""
    length = x.shape[-1]
    return length is not None and length <= _LONGEST_EXACT_ROWS.get(x.element, 1)


def _rmsnorm_backward(
    op: ops.Backward, dy: Value, x: Value, rstd: Value, weight: Value | None = None, centred: bool = False
) -> list[Value]:
    normalized, g = x * rstd, dy if weight is None else dy * _with_offset(op, weight)
    along = reduce("mean", g * normalized)
    dx = fma(normalized, -along, g - reduce("mean", g) if centred else g) * rstd
    terms = dy * _rounded_before_weight(op, normalized), dy
    sums = [ops.SumRows.create([t.ir], [with_element(r.type, f32())])[0] for t, r in zip(terms, op.sums)]
    return [dx, *map(Value, sums)]


def _layernorm_backward(
    op: ops.Backward, dy: Value, x: Value, mean: Value, rstd: Value, weight: Value | None = None
) -> list[Value]:
    return _rmsnorm_backward(op, dy, x - mean, rstd, weight, centred=True)


def _rounded_before_weight(op: ops.NormOp, normalized: Value) -> Value:
    element = op.option("round_before_weight")
    return normalized if element is None else normalized.to(element.type).to(f32())


def _with_offset(op: ops.NormOp, weight: Value) -> Value:
    offset = op.option("weight_offset")
    return weight + offset if offset else weight


def _fused_add(op: ops.NormOp, x: Value, residual: Value) -> list[Value]:
    return [x + residual]


def _slice(op: ops.NormOp, x: Value) -> list[Value]:
    if op.operands[0].type == op.result.type:
        return [x]
    column = ir.AffineDimExpr.get(0) * op.option("step") + op.option("start")
    return [gather([op.operands[0]], op.result.type, column)]


@pattern(*elementwise.NAMES, "arith.constant")
def compute_in_f32(op: ir.OpView, constants: bool) -> Value | None:
    """Widens an arith or math op's 16-bit operands and rounds its result, so that the IR shows both."""
    if not (elementwise.is_elementwise(op) or (constants and elementwise.is_constant(op))):
        return None
    name, result = name_of(op), op.result.type
    if "fastmath" in op.attributes:  # With such flags LLVM deletes roundings.
        op.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<none>")
    if name in ("arith.select", "arith.bitcast"):
        return None
    element = element_of(result)
    working = f32() if isinstance(element, ir.FloatType) else element
    if name == "arith.constant":
        return constant(elementwise.scalar_of(op).value, working).broadcast(result).to(element)
    if name in ("arith.extf", "arith.truncf", "arith.convertf"):
        return Value(op.operands[0]).to(working).to(element)
    operands = [_widened(operand).ir for operand in op.operands]
    if name in elementwise.DIVISIONS:
        operands[1] = _safe_divisor(name.endswith("si"), *map(Value, operands)).ir
    copy = clone_with(op, operands)
    copy.result.set_type(with_element(result, working))
    return Value(copy.result).to(element)


def _safe_divisor(signed: bool, dividend: Value, divisor: Value) -> Value:
    """Replaces a divisor on which a CPU would trap, zero or an overflowing -1, with 1."""
    traps = divisor.equals(0)
    if signed:
        traps |= dividend.equals(-(1 << (dividend.element.width - 1))) & divisor.equals(-1)
    return select(traps, 1, divisor)


def _widened(operand: ir.Value) -> Value:
    return Value(operand).to(f32()) if Value(operand).is_float else Value(operand)


_RULES: dict[type, Callable[..., list[Value]]] = {
    ops.RMSNorm: _rmsnorm,
    ops.LayerNorm: _layernorm,
    ops.L2Norm: _l2norm,
    ops.GroupNorm: _groupnorm,
    ops.RMSNormBackward: _rmsnorm_backward,
    ops.LayerNormBackward: _layernorm_backward,
    ops.FusedAdd: _fused_add,
    ops.Quant: quantization.quant,
    ops.QuantBounded: quantization.quant_bounded,
    ops.QuantGlobal: quantization.quant_global,
    ops.QuantStatic: quantization.quant_static,
    ops.Amax: quantization.amax,
    ops.Rope: rotary.rope,
    ops.Rotate: rotary.rotate,
    ops.Turn: rotary.turn,
    ops.Rows: lambda op, _: [Value(op.operands[0])],
    ops.Slice: _slice,
}
