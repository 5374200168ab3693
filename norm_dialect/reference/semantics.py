"""What each op computes, in NumPy: float64, rounded at the same points as a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from norm_mlir.dialect import columns, ops
from norm_mlir.dialect.reference.attention import attention
from norm_mlir.dialect.reference.interval import Array, Estimate
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import E4M3, F32, Element, Shape


def _rmsnorm(x: Estimate, *affine: Estimate, eps: float, **options: Any) -> list[Estimate]:
    rstd = ((x * x).mean() + Estimate.exact(eps)).rsqrt()
    return [_weighted(x * rstd, *affine, **options), rstd]


def _l2norm(
    x: Estimate, *affine: Estimate, eps: float = 0.0, floor: float = 0.0, gain: float = 1.0, **options: Any
) -> list[Estimate]:
    squares = (x * x).mean() * Estimate.exact(float(x.value.shape[-1])) + Estimate.exact(eps)
    inverse = squares.through(lambda squares: np.maximum(squares, floor**2)).rsqrt()
    return [_weighted(x * (inverse * Estimate.exact(gain)), *affine, **options)]


def _weighted(
    y: Estimate,
    weight: Estimate | None = None,
    bias: Estimate | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_weight: Any = None,
) -> Estimate:
    if round_before_weight is not None:
        y = y.rounded(round_before_weight)
    if weight is not None:
        y = y * weight.add_once(Estimate.exact(weight_offset))
    return y if bias is None else y + bias


def _layernorm(x: Estimate, *affine: Estimate, **options: Any) -> list[Estimate]:
    mean = x.mean()
    y, rstd = _rmsnorm(x - mean, *affine, **options)
    return [y, mean, rstd]


def _groupnorm(x: Estimate, *affine: Estimate, eps: float) -> list[Estimate]:
    shape = x.value.shape
    groups = x.rearranged(lambda x: x.reshape(*shape[:-3], shape[-3] * shape[-2] * shape[-1]))
    y = _layernorm(groups, eps=eps)[0].rearranged(lambda y: y.reshape(shape))
    runs = (each.rearranged(lambda w: np.repeat(w, shape[-1] // w.shape[-1], -1)) for each in affine)
    return [_weighted(y, *runs)]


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


def _linear(x: Estimate, weight: Estimate, bias: Estimate | None = None) -> list[Estimate]:
    return [x.dots(weight) if bias is None else x.dots(weight) + bias]


def _fused_add(x: Estimate, residual: Estimate) -> list[Estimate]:
    return [x.add_once(residual)]


def _quant(
    x: Estimate,
    smooth: Estimate | None = None,
    *,
    group_size: int | None,
    has_fp8_scales: bool,
    **options: Any,
) -> list[Estimate]:
    encoding = {name: options.pop(name) for name in ("limits", "codes", "rounding") if name in options}
    v = x if smooth is None else x * smooth
    *leading, length = v.value.shape
    groups = _in_groups(v, group_size)
    scale, divisor = (_fp8_scale if has_fp8_scales else _scale)(
        groups.amax(), encoding["limits"][1], **options
    )
    (q,) = _quant_static(groups, divisor, **encoding)
    return [
        q.rearranged(lambda q: q.reshape(*leading, q.shape[-2] * q.shape[-1])[..., :length]),
        scale.rearranged(lambda scale: scale[..., 0]),
    ]


def _quant_bounded(x: Estimate, bound: Estimate, *smooth: Estimate, **options: Any) -> list[Estimate]:
    return _quant(x, *smooth, amax_max=np.maximum(bound.value.item(), ops.SMALLEST_AMAX), **options)


def _quant_global(x: Estimate, factor: Estimate, *smooth: Estimate, **options: Any) -> list[Estimate]:
    return _quant(x, *smooth, global_scale=factor.value.item(), **options)


def _fp8_scale(
    amax: Estimate,
    qmax: float,
    *,
    scale_rule: None,
    amax_min: float = 0.0,
    amax_max: float = np.inf,
    global_scale: float = 1.0,
) -> tuple[Estimate, Estimate]:
    """Returns the e4m3 scale to store, and the one to divide by, which is infinite where the first is 0."""
    assert E4M3.limits is not None
    limits, factor = E4M3.limits, Estimate.exact(global_scale)
    wanted = (
        amax.through(lambda amax: np.clip(amax, amax_min, amax_max)) * factor / Estimate.exact(float(qmax))
    )
    scale = wanted.through(lambda scale: np.clip(scale, *limits)).rounded(E4M3)
    return scale, scale.through(lambda scale: np.where(scale == 0, np.inf, scale / np.float64(global_scale)))


def _scale(
    amax: Estimate,
    qmax: float,
    *,
    scale_rule: str | None,
    amax_min: float = 0.0,
    amax_max: float = np.inf,
    scale_min: float = 0.0,
    zero_scale: float = 1.0,
    guard: str = "zero",
) -> tuple[Estimate, Estimate]:
    """Returns the scale to store and the one to divide by, which differ at zero and at an MX infinity."""
    amax = amax.through(lambda amax: np.clip(amax, amax_min, amax_max))
    if scale_rule is not None:
        scale, zero_scale = amax.through(functools.partial(_mx_scale, qmax=qmax, rule=scale_rule)), 2.0**-127
    else:
        scale = (amax / Estimate.exact(float(qmax))).through(lambda scale: np.maximum(scale, scale_min))
    zero = (amax.value < ops.SMALLEST_AMAX) & (not scale_min)
    zero |= np.isnan(amax.value) & (guard == "zero_or_nan")
    fallback = np.where((amax.value == 0) & (guard == "none"), np.nan, 1.0)
    largest = np.inf if scale_rule is None else 2.0**127
    stored = scale.through(lambda scale: np.where(zero, zero_scale, np.minimum(scale, largest)))
    return stored, scale.through(lambda scale: np.where(zero, fallback, scale))


def _mx_scale(amax: Array, qmax: float, rule: str) -> Array:
    """Returns the power of two that aligns amax's exponent with qmax's, or the next if `rule` says so."""
    (fraction, exponent), (top_fraction, top_exponent) = np.frexp(amax), np.frexp(qmax)
    higher = {"round_up": fraction > top_fraction, "even": fraction >= 1.75 / 2, "floor": False}[rule]
    scale = np.ldexp(1.0, exponent - top_exponent + higher)
    return np.where(np.isfinite(amax), scale, amax)


def _quant_static(
    x: Estimate,
    scale: Estimate | None = None,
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

    return [(x if scale is None else x / scale).through(encode)]


def _amax(x: Estimate, *, group_size: int | None) -> list[Estimate]:
    return [_in_groups(x, group_size).amax().rearranged(lambda amax: amax[..., 0])]


def _in_groups(x: Estimate, size: int | None) -> Estimate:
    """Splits the last axis into groups of `size`, or into one group if that is None."""
    *leading, length = x.value.shape
    size = size or length
    padding = [*[(0, 0)] * len(leading), (0, -length % size)]  # Zeros fill a partial group.
    return x.rearranged(
        lambda values: np.pad(values, padding).reshape(*leading, ceil_div(length, size), size)
    )


def _rotate(x: Estimate, *, style: str = "half") -> list[Estimate]:
    _, partner, is_first = columns.pairs(style, x.value.shape[-1])
    sign = np.where(is_first, -1.0, 1.0)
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


def _turn(
    x: Estimate,
    cos: Estimate,
    sin: Estimate,
    *,
    start: int,
    width: int,
    cos_columns: Array,
    sin_columns: Array,
    style: str = "half",
    negate: str = "first",
    round_products: Element = F32,
) -> list[Estimate]:
    def picked(rows: Estimate, places: Array) -> Estimate:
        return rows.rearranged(lambda values: values[..., places])

    own, partner, is_first = columns.pairs(style, width)
    sign = np.where({"first": is_first, "second": ~is_first, "neither": False}[negate], -1.0, 1.0)
    along = picked(x, start + own) * picked(cos, cos_columns)
    across = picked(x, start + partner).through(lambda x: x * sign) * picked(sin, sin_columns)
    column = np.arange(x.value.shape[-1]) - start
    turned = picked(along.rounded(round_products).add_once(across.rounded(round_products)), column % width)
    is_turned = (column >= 0) & (column < width)
    return [Estimate.of(lambda turned, x: np.choose(is_turned, [x, turned]), [turned, x])]


def _slice(x: Estimate, *, start: int, step: int, shape: Shape) -> list[Estimate]:
    return [x.rearranged(lambda x: x[..., start::step][..., : shape[-1]])]


def _store(x: Estimate, cache: Estimate, slots: Estimate, *, placement: ops.Placement) -> list[Estimate]:
    """Evaluates `norm.store`. Of two rows with one slot it keeps the last, where a kernel may mix them."""
    stored, axis, rank = cache.value.shape, placement.axis, placement.rank
    count = int(np.prod([stored[each] for each in placement.slot_axes]))
    after = stored[axis + placement.count :][: rank - 2 - axis]
    flat = (*stored[:axis], count, *after, x.value.shape[-1])
    rows = np.broadcast_shapes(x.value.shape[:-1], slots.value.shape[:-1], (*stored[:axis], 1, *after))
    slot = np.broadcast_to(slots.value[..., 0].astype(np.int64), rows)
    slot = np.where(slot < 0, slot + count, slot) if placement.wraps else slot
    read = np.nonzero((slot >= 0) & (slot < count))
    written = (*read[:axis], slot[read], *read[axis + 1 :])

    def place(new: Array, old: Array) -> Array:
        updated = np.array(np.broadcast_to(old, stored), np.result_type(new, old)).reshape(flat)
        updated[written] = np.broadcast_to(new, (*rows, flat[-1]))[read]
        return updated.reshape(stored)

    low, high = map(place, x.interval, cache.interval)
    return [Estimate(place(x.value, cache.value), place(x.error, cache.error), (low, high))]


def _broadcast(x: Estimate, *, shape: Shape, group_size: int = 1) -> list[Estimate]:
    """Evaluates `norm.broadcast`. Dynamic sizes stay 1, for NumPy to broadcast where they are used."""

    def repeat(values: Array) -> Array:
        values = np.repeat(values, group_size, -1)[..., : shape[-1]] if group_size > 1 else values
        return np.broadcast_to(
            values, np.broadcast_shapes(values.shape, (*(1,) * (len(shape) - 1), shape[-1] or 1))
        )

    return [x.rearranged(repeat) if shape else x]


SEMANTICS: dict[type, Callable[..., list[Estimate]]] = {
    ops.RMSNorm: _rmsnorm,
    ops.LayerNorm: _layernorm,
    ops.L2Norm: _l2norm,
    ops.GroupNorm: _groupnorm,
    ops.RMSNormBackward: _rmsnorm_backward,
    ops.LayerNormBackward: _layernorm_backward,
    ops.FusedAdd: _fused_add,
    ops.Quant: _quant,
    ops.QuantBounded: _quant_bounded,
    ops.QuantGlobal: _quant_global,
    ops.QuantStatic: _quant_static,
    ops.Amax: _amax,
    ops.Rope: _rope,
    ops.Rotate: _rotate,
    ops.Turn: _turn,
    ops.Rows: lambda x: [x],
    ops.Slice: _slice,
    ops.Store: _store,
    ops.Broadcast: _broadcast,
    ops.Attention: attention,
    ops.Linear: _linear,
}
