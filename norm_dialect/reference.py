"""What each op computes, in NumPy: float64, rounded at the same points as a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.estimate import Array, Estimate
from norm_mlir.dialect.rewriting import body_of, name_of
from norm_mlir.dialect.types import F32, Tensor

Reference = Callable[[Sequence[Array]], list[Estimate]]
_Step = Callable[..., list[Estimate]]


def reference(function: ir.OpView) -> Reference:
    """`function` as a NumPy function. It holds no IR, so any thread may call it."""
    evaluate = _function(function, ())

    def call(arguments: Sequence[Array]) -> list[Estimate]:
        with np.errstate(all="ignore"):
            return evaluate(*map(Estimate.exact, arguments))

    return call


def _function(function: ir.OpView, callers: tuple[ir.OpView, ...]) -> _Step:
    if function.is_external or function in callers:
        raise IRError.at(function, "the reference needs a function with a body and no recursion")
    *body, terminator = body_of(function).operations
    slots = {argument: slot for slot, argument in enumerate(body_of(function).arguments)}
    steps = []
    for op in body:
        steps.append((_step(op, (*callers, function)), [slots[operand] for operand in op.operands]))
        slots.update({result: len(slots) + offset for offset, result in enumerate(op.results)})
    returned = [slots[operand] for operand in terminator.operands]

    def evaluate(*arguments: Estimate) -> list[Estimate]:
        values = list(arguments)
        for step, operands in steps:
            values += step(*(values[slot] for slot in operands))
        return [values[slot] for slot in returned]

    return evaluate


def _step(op: ir.OpView, callers: tuple[ir.OpView, ...]) -> _Step:
    if name_of(op) == "func.call":
        return _function(ir.SymbolTable(callers[-1].parent)[op.callee.value], callers)
    if type(op) not in _SEMANTICS:
        raise IRError.at(op, f"'{name_of(op)}' has no reference; give the IR from before --norm-decompose")
    options = {name: op.option(name) for name in op.known if name in op.attributes}
    if isinstance(op, ops.Quantization):
        options.pop("qmax", None)
        options["limits"] = op.limits
    elements = [Tensor.of(result).element for result in op.results]
    semantics = _SEMANTICS[type(op)]

    def step(*operands: Estimate) -> list[Estimate]:
        results = zip(semantics(*operands, **options), elements)
        return [result if element.limits else result.rounded(element) for result, element in results]

    return step


def _rmsnorm(
    x: Estimate,
    weight: Estimate | None = None,
    bias: Estimate | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: Any = None,
) -> list[Estimate]:
    rstd = ((x * x).mean() + Estimate.exact(eps)).rsqrt()
    y = x * rstd
    if round_before_weight is not None:
        y = y.rounded(round_before_weight)
    if weight is not None:
        y = y * weight.add_once(Estimate.exact(weight_offset))
    if bias is not None:
        y = y + bias
    return [y, rstd]


def _layernorm(x: Estimate, *affine: Estimate, **options: Any) -> list[Estimate]:
    mean = x.mean()
    y, rstd = _rmsnorm(x - mean, *affine, **options)
    return [y, mean, rstd]


def _fused_add(x: Estimate, residual: Estimate) -> list[Estimate]:
    return [x.add_once(residual)]


def _quant(
    x: Estimate,
    smooth: Estimate | None = None,
    *,
    limits: tuple[float, float],
    amax_min: float = 0.0,
    scale_min: float = 0.0,
) -> list[Estimate]:
    v = x if smooth is None else x * smooth
    amax = v.amax().through(lambda amax: np.maximum(amax, amax_min))
    scale = (amax / Estimate.exact(limits[1])).through(lambda scale: np.maximum(scale, scale_min))
    if not scale_min:
        zero = amax.value < ops.SMALLEST_AMAX
        scale = Estimate(np.where(zero, 1.0, scale.value), np.where(zero, 0.0, scale.error))
    return [*_quant_static(v, scale, limits=limits), scale.rounded(F32)]


def _quant_static(x: Estimate, scale: Estimate, *, limits: tuple[float, float]) -> list[Estimate]:
    return [(x / scale).through(lambda scaled: np.clip(np.rint(scaled), *limits))]


_SEMANTICS: dict[type, _Step] = {
    ops.RMSNorm: _rmsnorm,
    ops.LayerNorm: _layernorm,
    ops.FusedAdd: _fused_add,
    ops.Quant: _quant,
    ops.QuantStatic: _quant_static,
}
