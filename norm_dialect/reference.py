"""What each op computes, in NumPy: float64, rounded at the same points as a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from norm_mlir.dialect import elementwise, ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.estimate import Array, Estimate
from norm_mlir.dialect.rewriting import body_of, name_of, walk
from norm_mlir.dialect.types import FLOATS, Element, Shape, Tensor, shape_of

_Step = Callable[..., list[Estimate]]


class Reference:
    """A function of norm ops as a NumPy function. It holds no IR, so any thread may call it."""

    def __init__(self, function: ir.OpView) -> None:
        self._evaluate = _function(function, ())
        self.tables = [i for i, argument in enumerate(body_of(function).arguments) if _is_table(argument)]
        """The arguments whose rows are picked by position, and so do not follow the batch."""
        self.sums_rows = _sums_rows(function)
        """Whether a result may depend on the whole batch."""
        self.results = [Tensor.of(value) for value in list(body_of(function).operations)[-1].operands]

    def __call__(self, arguments: Sequence[Array]) -> list[Estimate]:
        """Each result in its type's shape, whatever its layout or packing in memory."""
        with np.errstate(all="ignore"):
            return self._evaluate(*map(Estimate.exact, arguments))


def _is_table(value: ir.Value) -> bool:
    for use in value.uses:
        if name_of(user := use.owner) == "func.call":
            callee = ir.SymbolTable(user.parent.parent)[user.callee.value]
            if _is_table(body_of(callee).arguments[use.operand_number]):
                return True
        elif isinstance(user, ops.Rope) and use.operand_number == 1:
            return True
    return False


def _sums_rows(function: ir.OpView) -> bool:
    callees = {call.callee.value for call in walk(function, "func.call")}
    return any(isinstance(op, ops.Backward) and op.sums for op in walk(function)) or any(
        _sums_rows(ir.SymbolTable(function.parent)[name]) for name in callees
    )


def reference(function: ir.OpView) -> Reference:
    return Reference(function)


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
    if elementwise.is_elementwise(op) or elementwise.is_constant(op):
        return elementwise.reference_step(op)
    if type(op) not in _SEMANTICS:
        raise IRError.at(op, f"'{name_of(op)}' has no reference; give the IR from before --norm-decompose")
    options = {name: op.option(name) for name in op.known if name in op.attributes}
    if isinstance(op, ops.Broadcast):
        options["shape"] = shape_of(op.result.type)
    if isinstance(op, ops.Quantization):
        options.pop("qmax", None)
        options.update(limits=op.limits, codes=Tensor.of(op.results[0]).element)
    if isinstance(op, ops.Quant):
        options.update(
            group_size=op.group, scale_rule=options.get("scale_rule", "round_up" if op.is_mx else None)
        )
    elements = [Tensor.of(result).element for result in op.results]
    semantics = _SEMANTICS[type(op)]

    def step(*operands: Estimate) -> list[Estimate]:
        results = zip(semantics(*operands, **options), elements)
        return [result.rounded(element) if element in FLOATS else result for result, element in results]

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


def _rmsnorm_backward(
    dy: Estimate,
    x: Estimate,
    rstd: Estimate,
    weight: Estimate | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_weight: Any = None,
    centred: bool = False,
) -> list[Estimate]:
    normalized = x * rstd
    g = dy if weight is None else dy * weight.add_once(Estimate.exact(weight_offset))
    dx = ((g - g.mean() if centred else g) - normalized * (g * normalized).mean()) * rstd
    if weight is None:
        return [dx]
    if round_before_weight is not None:
        normalized = normalized.rounded(round_before_weight)
    return [dx, *(terms.sum_to(weight.value.shape) for terms in (dy * normalized, dy))]


def _layernorm_backward(
    dy: Estimate, x: Estimate, mean: Estimate, *others: Estimate, **options: Any
) -> list[Estimate]:
    return _rmsnorm_backward(dy, x - mean, *others, **options, centred=True)


def _fused_add(x: Estimate, residual: Estimate) -> list[Estimate]:
    return [x.add_once(residual)]


def _quant(
    x: Estimate, smooth: Estimate | None = None, *, group_size: int | None, **options: Any
) -> list[Estimate]:
    encoding = {name: options.pop(name) for name in ("limits", "codes", "rounding") if name in options}
    v = x if smooth is None else x * smooth
    *leading, length = v.value.shape
    size = group_size or length
    groups = v.rearranged(lambda values: values.reshape(*leading, length // size, size))
    scale, divisor = _scale(groups.amax(), encoding["limits"][1], **options)
    (q,) = _quant_static(groups, divisor, **encoding)
    return [
        q.rearranged(lambda q: q.reshape(*leading, length)),
        scale.rearranged(lambda scale: scale[..., 0]),
    ]


def _scale(
    amax: Estimate,
    qmax: float,
    *,
    scale_rule: str | None,
    amax_min: float = 0.0,
    amax_max: float = np.inf,
    scale_min: float = 0.0,
    zero_scale: float = 1.0,
) -> tuple[Estimate, Estimate]:
    """The scale to store, and the one to divide by. They differ where amax is zero, or MX meets infinity."""
    amax = amax.through(lambda amax: np.clip(amax, amax_min, amax_max))
    if scale_rule is not None:
        scale, zero_scale = amax.through(functools.partial(_mx_scale, qmax=qmax, rule=scale_rule)), 2.0**-127
    else:
        scale = (amax / Estimate.exact(float(qmax))).through(lambda scale: np.maximum(scale, scale_min))
    zero, largest = (
        (amax.value < ops.SMALLEST_AMAX) & (not scale_min),
        np.inf if scale_rule is None else 2.0**127,
    )
    stored = scale.through(lambda scale: np.where(zero, zero_scale, np.minimum(scale, largest)))
    return stored, scale.through(lambda scale: np.where(zero, 1.0, scale))


def _mx_scale(amax: Array, qmax: float, rule: str) -> Array:
    """The power of two that lines amax's exponent up with qmax's, or the next one where the rule says."""
    (fraction, exponent), (top_fraction, top_exponent) = np.frexp(amax), np.frexp(qmax)
    higher = {"round_up": fraction > top_fraction, "even": fraction >= 1.75 / 2, "floor": False}[rule]
    scale = np.ldexp(1.0, exponent - top_exponent + higher)
    return np.where(np.isfinite(amax), scale, amax)


def _quant_static(
    x: Estimate,
    scale: Estimate,
    *,
    limits: tuple[float, float],
    codes: Element,
    rounding: str = "nearest_even",
) -> list[Estimate]:
    def encode(scaled: Array) -> Array:
        clamped = np.clip(scaled, *limits)
        if codes.minifloat:
            return np.where(np.isnan(scaled), np.nan, clamped.astype(codes.dtype).astype(np.float64))
        # The factor keeps float64's own noise from cutting a whole number, such as amax / scale, to one less.
        whole: Array = np.rint(clamped) if rounding == "nearest_even" else np.trunc(clamped * (1 + 2.0**-50))
        return whole

    return [(x / scale).through(encode)]


def _rotate(x: Estimate, *, style: str = "half") -> list[Estimate]:
    partner, sign = _pairs(x.value.shape[-1], style)
    return [x.rearranged(lambda x: x[..., partner]).through(lambda x: x * sign)]


def _rope(x: Estimate, table: Estimate, positions: Estimate, *, style: str = "half") -> list[Estimate]:
    length, (count, rotary) = x.value.shape[-1], table.value.shape
    rows = np.clip(positions.value[..., 0], 0, count - 1)
    angle = np.tile(np.arange(rotary // 2), 2) if style == "half" else np.arange(rotary) // 2
    cos = table.rearranged(lambda table: table[rows][..., angle])
    sin = table.rearranged(lambda table: table[rows][..., angle + rotary // 2])
    head, column = x.rearranged(lambda x: x[..., :rotary]), np.arange(length)
    turned = (head * cos + _rotate(head, style=style)[0] * sin).rearranged(lambda y: y[..., column % rotary])
    return [Estimate.of(lambda turned, x: np.choose(column < rotary, [x, turned]), [turned, x])]


def _pairs(length: int, style: str) -> tuple[Array, Array]:
    """Each column's partner, and the sign that the partner takes in a quarter turn."""
    column = np.arange(length)
    partner = (column + length // 2) % length if style == "half" else column ^ 1
    return partner, np.where(partner > column, -1.0, 1.0)


def _broadcast(x: Estimate, *, shape: Shape, group_size: int = 1) -> list[Estimate]:
    """A dynamic size is left for NumPy to broadcast when the value is used."""

    def repeat(values: Array) -> Array:
        values = np.repeat(values, group_size, -1) if group_size > 1 else values
        return np.broadcast_to(
            values, np.broadcast_shapes(values.shape, (*(1,) * (len(shape) - 1), shape[-1] or 1))
        )

    return [x.rearranged(repeat) if shape else x]


_SEMANTICS: dict[type, _Step] = {
    ops.RMSNorm: _rmsnorm,
    ops.LayerNorm: _layernorm,
    ops.RMSNormBackward: _rmsnorm_backward,
    ops.LayerNormBackward: _layernorm_backward,
    ops.FusedAdd: _fused_add,
    ops.Quant: _quant,
    ops.QuantStatic: _quant_static,
    ops.Rope: _rope,
    ops.Rotate: _rotate,
    ops.Broadcast: _broadcast,
}
