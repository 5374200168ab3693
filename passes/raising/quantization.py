"""Matches int8 and fp8 quantisation: by the largest magnitude of each row or group, or by a given scale."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from norm_mlir.dialect.ops import SMALLEST_AMAX
from norm_mlir.dialect.types import CODES, F32, I8, Element, Shape, Tensor
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.columns import columns
from norm_mlir.passes.raising.graph import REACH, Kind, Node, rounded
from norm_mlir.passes.raising.sites import Operand
from norm_mlir.passes.raising.statistics import Statistic, Statistics, is_close
from norm_mlir.passes.raising.tracing import (
    Miss,
    as_operand,
    conversions,
    copies,
    is_used,
    origin,
    require_private,
    require_unrounded,
)

_FORMATS = {element.name: element for element in CODES if element.per_byte == 1}
"""PyTorch has no cast to a packed format."""
_GROUPS = (2, 4, 8, 16, 32, 64, 128, 256)
"""The sizes that every target can schedule, whatever the row length."""


@dataclass(frozen=True)
class Quantization:
    source: Node
    """What is quantised: a norm's result, or any other tensor."""
    rows: Shape
    codes: Node
    format: Element
    operands: tuple[Operand, ...]
    """Those after x: a smoothing scale, or the given scale."""
    attributes: Mapping[str, float]
    nodes: tuple[Node, ...]
    scales: tuple[Node, ...] | None = None
    """The nodes that hold the scales, or None if the scale is given."""
    groups: int = 1
    """In each row."""


@dataclass
class _Rounding:
    """What lies between the scaled values and the codes."""

    scaled: Node
    nodes: list[Node] = field(default_factory=list)
    least: float = -math.inf
    greatest: float = math.inf
    is_nearest: bool = False


def match_quantization(
    codes: Node, statistics: Statistics, norms: Mapping[Node, Shape]
) -> Quantization | None:
    """The quantisation that ends in `codes`. `norms` gives the rows of each norm's result."""
    if codes.kind is not Kind.CAST or codes.element not in _FORMATS or codes.value is None:
        return None
    rounding = _rounding(codes)
    if (scaled := rounding.scaled).kind not in (Kind.MUL, Kind.DIV):
        return None
    for factor in scaled.operands[scaled.kind is Kind.DIV :]:
        values, amax = scaled.other(factor), statistics.get(factor)
        amax = amax if amax and amax.reduction.kind is Kind.AMAX else None
        if values.shape != scaled.shape:
            continue
        source, smooth, nodes = _smoothed(values, norms, bool(amax)) or (values, (), [])
        rows = norms.get(source) or _rows_without_norm(values, amax, factor)
        if not rows or not shapes.regroups(codes.shape, rows):
            continue
        nodes = [*nodes, *rounding.nodes, codes]
        start = Quantization(source, rows, codes, _FORMATS[codes.element], smooth, {}, tuple(nodes))
        try:
            _check_rounding(start, rounding)
            if amax:
                return _dynamic(start, values, amax, rounding, statistics)
            return _static(start, factor, rounding)
        except Miss:
            if amax or source in norms:  # Any other product that is cast is no near miss.
                raise
    return None


def _rows_without_norm(values: Node, amax: Statistic | None, factor: Node) -> Shape | None:
    """The shape in which the model made `values`, before it viewed them as groups, if that will do."""
    if amax is None:
        sizes: Shape | None = () if shapes.count(factor.shape) == 1 else None
    else:
        sizes = values.shape[-1:] if amax.reduction.axes == (len(values.shape) - 1,) else None
    if sizes is None or values.number is not None or 0 in values.shape[-1:]:
        return None
    for shape in (copy.shape for copy in reversed(copies(values, [Kind.VIEW]))):
        if shape and all(_count_groups(shape[-1], size) for size in sizes) and as_operand(values, shape):
            return shape
    return None


def _count_groups(length: int | None, size: int | None) -> int | None:
    if length == size:
        return 1
    return length // size if length and size and size in _GROUPS and length % size == 0 else None


def _check_rounding(start: Quantization, rounding: _Rounding) -> None:
    if start.format is I8 and not rounding.is_nearest:
        raise Miss(start.codes, "it truncates towards zero instead of rounding to the nearest integer")
    if start.format is not I8 and (rounding.is_nearest or not all(n.is_float for n in rounding.nodes)):
        raise Miss(start.codes, f"it rounds to an integer before it rounds to {start.format}")
    if not rounding.scaled.is_float:
        raise Miss(rounding.scaled, f"it scales in {rounding.scaled.element}")


def _rounding(codes: Node) -> _Rounding:
    found = _Rounding(codes.operands[0])
    while len(found.nodes) < REACH:
        found.nodes.append(node := found.scaled)
        is_harmless = node.element in ("i32", "i64") and not found.is_nearest  # It comes after the rounding.
        if node.kind in (Kind.MAX, Kind.MIN) and (bound := node.with_constant()) and bound[1].is_integer():
            limit = min(max(rounded(bound[1], node.element), found.least), found.greatest)
            setattr(found, "least" if node.kind is Kind.MAX else "greatest", limit)
            found.scaled = bound[0]
        elif node.kind in (Kind.ROUND, Kind.CAST, Kind.VIEW) and (node.is_float or is_harmless):
            found.is_nearest |= node.kind is Kind.ROUND
            found.scaled = node.operands[0]
        else:
            break
    return found


def _smoothed(
    values: Node, norms: Mapping[Node, Shape], may_smooth: bool
) -> tuple[Node, tuple[Operand, ...], list[Node]] | None:
    """The norm result that `values` is, or is a smoothed form of; the smoothing; and the nodes that do it."""
    if source := _norm_result(values, norms):
        return source, (), []
    path = conversions(values)
    if (product := path[-1]).kind is Kind.MUL and may_smooth and not any(node.rounds for node in path):
        for operand in product.operands:
            source = _norm_result(operand, norms)
            if source and operand.shape == product.shape:
                smooth = columns(product.other(operand), product.shape, norms[source])
                is_private = not any(
                    is_used(node, [u for u in node.users if u.kind is not Kind.CAST]) for node in path
                )
                return (source, (smooth.operand,), path) if smooth and is_private else None
    return None


def _norm_result(node: Node, norms: Collection[Node]) -> Node | None:
    return next((copy for copy in copies(node, [Kind.VIEW]) if copy in norms), None)


def _dynamic(
    start: Quantization, values: Node, factor: Statistic, rounding: _Rounding, statistics: Statistics
) -> Quantization | None:
    path = conversions(factor.reduction.operands[0])
    if path[-1].kind is not Kind.ABS or origin(path[-1].operands[0]) is not origin(values):
        return None
    size, length = factor.rows_of(values)[-1], start.rows[-1]
    if (groups := _count_groups(length, size)) is None:
        raise Miss(
            factor.reduction,
            f"it has a scale for every {size} elements: neither a row of {length or 'dynamic length'} "
            f"nor a power of two up to {_GROUPS[-1]} that divides it",
        )
    scale = factor if rounding.scaled.kind is Kind.DIV else factor.raised_to(-1)
    if scale is None or scale.flaw or scale.offset or scale.less or scale.power != 1 or scale.scale <= 0:
        raise Miss(rounding.scaled, "its scale is not the row's largest magnitude over a constant")
    qmax = round(1 / scale.scale)
    if not is_close(qmax * scale.scale, 1) or qmax > _limits(start)[1]:
        raise Miss(rounding.scaled, f"it scales to {1 / scale.scale:g}, which is no code of {start.format}")
    if rounding.least > -qmax or rounding.greatest < qmax:
        raise Miss(start.codes, f"it clamps to less than the {-qmax} to {qmax} that it scales to")
    attributes: dict[str, float] = {} if qmax == _limits(start)[1] else {"qmax": qmax}
    if scale.floor:
        floor = scale.floor / qmax if scale.floor_is_scaled else scale.floor
        if floor < SMALLEST_AMAX:
            raise Miss(rounding.scaled, f"its floor, {floor:g}, is below the least that norm.quant takes")
        attributes["scale_min" if scale.floor_is_scaled else "amax_min"] = floor
    if scale.ceiling < math.inf:
        if scale.ceiling < max(scale.floor, SMALLEST_AMAX):
            raise Miss(rounding.scaled, f"its bound on amax, {scale.ceiling:g}, is below its floor")
        # Elements above the bound saturate, so the clamp now matters.
        attributes |= {"amax_max": scale.ceiling, **_saturation(start, rounding)}
        if rounding.greatest != qmax:
            raise Miss(start.codes, f"it bounds amax, but does not saturate at the {qmax} that it scales to")
    nodes = {*start.nodes, *path, *factor.nodes}
    scales = _scales(scale, (*start.rows[:-1], groups), nodes, statistics)
    require_unrounded(nodes, "its scale or the scaled values")
    require_private(nodes - {start.codes, *scales}, nodes)
    return replace(start, attributes=attributes, nodes=tuple(nodes), scales=tuple(scales), groups=groups)


def _scales(scale: Statistic, shape: Shape, nodes: set[Node], statistics: Statistics) -> list[Node]:
    """The nodes that equal norm.quant's scale. Adds to `nodes` those that lead to one, as from 127 / amax."""
    found, pending, seen = [], [scale.reduction], {scale.reduction}
    while pending and len(seen) < REACH:
        node = pending.pop()
        other = statistics[node]
        is_equal = (other.power, other.offset, other.flaw) == (1, 0, None) and all(
            map(
                is_close, (other.scale, other.floor, other.ceiling), (scale.scale, scale.floor, scale.ceiling)
            )
        )
        is_whole = shapes.regroups(node.shape, shape) and all(n.kind is not Kind.RESHAPE for n in other.nodes)
        has_value = node.value is not None and node.element == "f32"
        # Without a guard the model's scale for a row of zeros is 0, and its codes are undefined.
        if is_equal and is_whole and has_value and other.at_zero in (None, 1):
            found.append(node)
            nodes.update(other.nodes)
            if node not in scale.nodes:
                continue
        derived = [user for user in node.users if user in statistics and user not in seen]
        pending += [user for user in derived if statistics[user].reduction is scale.reduction]
        seen.update(derived)
    return found


def _static(start: Quantization, factor: Node, rounding: _Rounding) -> Quantization:
    nodes, scaled = set(start.nodes), rounding.scaled
    if shapes.count(factor.shape) != 1:
        raise Miss(scaled, "its scale is neither one value nor from each row's largest magnitude")
    scale: Operand | None = None
    if factor.number:
        scale = Operand(factor.number if scaled.kind is Kind.DIV else 1 / factor.number, Tensor((1,), F32))
    elif divisor := factor if scaled.kind is Kind.DIV else _reciprocal_of(factor):
        scale = as_operand(divisor, divisor.shape[:1])
    if scale is None:
        raise Miss(scaled, "it multiplies by an inverse scale, and norm.quant_static divides by a scale")
    attributes = _saturation(start, rounding)
    require_unrounded(nodes, "the scaled values")
    require_private(nodes - {start.codes}, nodes)
    return replace(
        start, operands=(Operand(scale.source, Tensor(scale.type.shape, F32)),), attributes=attributes
    )


def _saturation(start: Quantization, rounding: _Rounding) -> dict[str, float]:
    """The attributes that make the op saturate where the model clamps."""
    least, greatest = rounding.least, rounding.greatest
    if (least, greatest) == _limits(start):
        return {}
    if not 0 < greatest <= _limits(start)[1] or least != -greatest:
        raise Miss(
            start.codes, f"it saturates at {least:g} and {greatest:g}, not evenly within {start.format}"
        )
    return {"qmax": greatest}


def _reciprocal_of(node: Node) -> Node | None:
    node = origin(node)
    # PyTorch spells `1 / scale` as a reciprocal times 1.
    if node.kind is Kind.MUL and (scaled := node.with_constant()) and scaled[1] == 1:
        node = origin(scaled[0])
    if node.rounds:
        return None
    if node.kind is Kind.DIV and node.operands[0].number == 1:
        return node.operands[1]
    return node.operands[0] if node.kind is Kind.POW and node.operands[1].number == -1 else None


def _limits(quantization: Quantization) -> tuple[float, float]:
    assert quantization.format.limits is not None
    return quantization.format.limits
