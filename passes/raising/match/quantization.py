"""Matches int8 and fp8 quantisation: by the largest magnitude of each row or group, or by a given scale."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from norm_mlir.dialect.building import Composite
from norm_mlir.dialect.ops import SMALLEST_AMAX
from norm_mlir.dialect.types import CODES, F32, I8, Element, Shape, Tensor
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, Kind, Node, rounded
from norm_mlir.passes.raising.match import facts
from norm_mlir.passes.raising.match.columns import columns
from norm_mlir.passes.raising.match.statistics import Statistic, Statistics, is_close
from norm_mlir.passes.raising.match.tracing import (
    Miss,
    as_operand,
    conversions,
    copies,
    in_order,
    is_used,
    origin,
    require_f32,
    require_private,
    require_unrounded,
)
from norm_mlir.passes.raising.sites import Operand

FORMATS = {element.name: element for element in CODES if element.per_byte == 1}
"""The code types that can be matched. PyTorch has no cast to a packed format."""
_GROUPS = (2, 4, 8, 16, 32, 64, 128, 256)
"""The group sizes that every target can schedule, whatever the row length."""


@dataclass(frozen=True)
class QuantMatch:
    source: Node
    """The tensor that is quantised, which is often a norm's result."""
    rows: Shape
    codes: Node
    format: Element
    operands: tuple[Operand, ...]
    """The operands after x: a smoothing scale, or the given scale."""
    attributes: Mapping[str, float | str]
    nodes: tuple[Node, ...]
    scales: tuple[tuple[Node, ...], ...] | None = None
    """For each result after the codes, the nodes that hold it. None if the scale is given."""
    groups: int = 1
    """The number of scales in each row."""
    composite: Composite | None = None
    """The ops to build, if no one op computes it."""


@dataclass
class _Rounding:
    """The clamps, roundings and casts between the scaled values and the codes."""

    scaled: Node
    nodes: list[Node] = field(default_factory=list)
    least: float = -math.inf
    greatest: float = math.inf
    is_nearest: bool = False


def match_quantization(codes: Node, statistics: Statistics, norms: Mapping[Node, Shape]) -> QuantMatch | None:
    """Matches a quantisation that ends in `codes`. `norms` maps each norm's result to its shape."""
    if codes.kind is not Kind.CAST or codes.element not in FORMATS or codes.value is None:
        return None
    rounding = _rounding(codes)
    if (scaled := rounding.scaled).kind not in (Kind.MUL, Kind.DIV):
        return None
    for factor in scaled.operands[scaled.kind is Kind.DIV :]:
        values, amax = scaled.other(factor), statistics.get(factor)
        amax = amax if amax and amax.reduction.kind is Kind.AMAX else None
        if values.shape != scaled.shape or (not amax and shapes.count(factor.shape) != 1):
            continue
        source, smooth, nodes = _smoothed(values, norms, bool(amax)) or (values, (), [])
        rows = norms.get(source) or _rows_without_norm(values, amax)
        if not rows or not shapes.regroups(codes.shape, rows):
            continue
        nodes = [*nodes, *rounding.nodes, codes]
        start = QuantMatch(source, rows, codes, FORMATS[codes.element], smooth, {}, tuple(nodes))
        try:
            _check_rounding(start, rounding)
            if amax:
                return _dynamic(start, values, amax, rounding, statistics)
            return _static(start, factor, rounding)
        except Miss:
            # A bare cast of a product to an integer is no quantiser.
            is_bare = start.format is I8 and not rounding.is_nearest and rounding.greatest == math.inf
            if amax or source in norms or not is_bare:
                raise
    return None


def _rows_without_norm(values: Node, amax: Statistic | None) -> Shape | None:
    """Returns the shape that `values` had before it was viewed as groups, if a kernel can quantise that."""
    if amax is None:
        sizes: Shape | None = ()
    else:
        sizes = values.shape[-1:] if amax.reduction.axes == (len(values.shape) - 1,) else None
    return None if sizes is None else rows_with_groups(values, sizes)


def rows_with_groups(values: Node, sizes: Shape) -> Shape | None:
    """Returns the earliest shape of `values` whose rows hold whole groups of each of `sizes`."""
    if values.number is not None or 0 in values.shape[-1:]:
        return None
    for shape in (copy.shape for copy in reversed(copies(values, [Kind.VIEW]))):
        if shape and all(count_groups(shape[-1], size) for size in sizes) and as_operand(values, shape):
            return shape
    return None


def count_groups(length: int | None, size: int | None) -> int | None:
    if length == size:
        return 1
    return length // size if length and size and size in _GROUPS and length % size == 0 else None


def _check_rounding(start: QuantMatch, rounding: _Rounding) -> None:
    if start.format is I8 and not rounding.is_nearest:
        raise Miss(start.codes, "it truncates towards zero instead of rounding to the nearest integer")
    if start.format is not I8 and (rounding.is_nearest or not all(n.is_float for n in rounding.nodes)):
        raise Miss(start.codes, f"it rounds to an integer before it rounds to {start.format}")
    require_f32(rounding.nodes, "the scaled values")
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
    """Matches `values` as a norm's result, perhaps smoothed. Returns (result, smoothing scale, nodes)."""
    if source := norm_result(values, norms):
        return source, (), []
    path = conversions(values)
    if (product := path[-1]).kind is Kind.MUL and may_smooth and not any(node.rounds for node in path):
        for operand in product.operands:
            source = norm_result(operand, norms)
            if source and operand.shape == product.shape:
                smooth = columns(product.other(operand), product.shape, norms[source])
                is_private = not any(
                    is_used(node, [u for u in node.users if u.kind is not Kind.CAST]) for node in path
                )
                return (source, (smooth.operand,), path) if smooth and is_private else None
    return None


def norm_result(node: Node, norms: Collection[Node]) -> Node | None:
    return next((copy for copy in copies(node, [Kind.VIEW]) if copy in norms), None)


def _dynamic(
    start: QuantMatch, values: Node, factor: Statistic, rounding: _Rounding, statistics: Statistics
) -> QuantMatch | None:
    path = conversions(factor.reduction.operands[0])
    if path[-1].kind is not Kind.ABS or origin(path[-1].operands[0]) is not origin(values):
        return None
    size, length = factor.rows_of(values)[-1], start.rows[-1]
    if (groups := count_groups(length, size)) is None:
        raise Miss(
            factor.reduction,
            f"it has a scale for every {size} elements: neither a row of {length or 'dynamic length'} "
            f"nor a power of two up to {_GROUPS[-1]} that divides it",
        )
    scale = factor if rounding.scaled.kind is Kind.DIV else factor.raised_to(-1)
    if scale is None or scale.flaw or scale.offset or scale.less or scale.power != 1 or scale.scale <= 0:
        raise Miss(rounding.scaled, "its scale is not the row's largest magnitude over a constant")
    qmax = round(1 / scale.scale)
    if not is_close(qmax * scale.scale, 1) or qmax > (largest := _limits(start)[1]):
        whole = f"a whole number from 1 to {_limits(start)[1]:g}"
        raise Miss(rounding.scaled, f"it scales to {1 / scale.scale:.9g}, and not to {whole}")
    if rounding.least > -qmax or rounding.greatest < qmax:
        raise Miss(start.codes, f"it clamps to less than the {-qmax} to {qmax} that it scales to")
    attributes: dict[str, float | str] = {} if qmax == largest else {"qmax": qmax}
    attributes |= _bounds(scale, qmax, rounding.scaled)
    if scale.guards_nan and scale.at_zero != 1:
        raise Miss(rounding.scaled, f"it has the scale {scale.at_zero:g}, not 1, for a row with a NaN")
    if scale.ceiling < math.inf or scale.guards_nan:  # Elements may exceed amax, so the clamp matters.
        attributes |= _saturation(start, rounding)
        if rounding.greatest != qmax:
            raise Miss(
                start.codes, f"it may exceed the {qmax} that it scales to, but does not saturate there"
            )
    nodes = {*start.nodes, *path, *factor.nodes}
    scales = _scales(scale, (*start.rows[:-1], groups), nodes, statistics)
    attributes |= _guard(scale, statistics[scales[0]] if scales else None, start.format)
    require_f32(nodes, "its scale or the scaled values")
    require_unrounded(nodes, "its scale or the scaled values", "; convert the values to f32 first")
    require_private(nodes - {start.codes, *scales}, nodes)
    return replace(start, attributes=attributes, nodes=tuple(nodes), scales=(tuple(scales),), groups=groups)


def _bounds(scale: Statistic, qmax: int, scaled: Node) -> dict[str, float]:
    """Returns the attributes for the floor and the ceiling of amax."""
    bounds = {}
    if scale.floor > 0:
        name = "scale_min" if scale.floor_is_scaled else "amax_min"
        bounds[name] = scale.floor / qmax if scale.floor_is_scaled else scale.floor
    if scale.ceiling < math.inf:
        if scale.ceiling < scale.floor:
            raise Miss(scaled, f"its bound on amax, {scale.ceiling:g}, is below its floor")
        bounds["amax_max"] = scale.ceiling
    for bound in bounds.values():
        if bound < SMALLEST_AMAX or not facts.is_finite(bound):
            raise Miss(scaled, f"its bound, {bound:g}, is not an f32 of at least 2^-100")
    return bounds


def _guard(divisor: Statistic, stored: Statistic | None, format_: Element) -> dict[str, float | str]:
    """Returns the attributes for a row of zeros, given the scale that divides and the one that is stored."""
    attributes: dict[str, float | str] = {}
    if divisor.floor > 0:
        return attributes
    if stored and stored.at_zero != 1:
        attributes["zero_scale"] = stored.at_zero or 0.0
    if divisor.guards_nan:
        attributes["guard"] = "zero_or_nan"
    elif divisor.at_zero is None and format_ is not I8:  # An integer has no code for 0 / 0.
        attributes["guard"] = "none"
    return attributes


def _scales(scale: Statistic, shape: Shape, nodes: set[Node], statistics: Statistics) -> list[Node]:
    """Returns the nodes in use outside that equal the scale of norm.quant, on zero and NaN rows too.

    Adds to `nodes` those that lead to one of them, as `amax / 127` does beside `127 / amax`.
    """
    equal, pending, seen = [], [scale.reduction], {scale.reduction}
    while pending and len(seen) < REACH:
        node = pending.pop()
        if _is_scale(statistics[node], scale) and node.value is not None and node.element == "f32":
            is_whole = all(each.kind is not Kind.RESHAPE for each in statistics[node].nodes)
            if is_whole and shapes.regroups(node.shape, shape):
                equal.append(node)
        # What follows a scale outside the quantiser can be computed from the kernel's scale, unless it is a
        # guard, which gives the scale that the model keeps.
        is_last = node in equal and node not in scale.nodes
        derived = [user for user in node.users if user in statistics and user not in seen]
        derived = [user for user in derived if not is_last or user.kind is Kind.SELECT]
        pending += [user for user in derived if statistics[user].reduction is scale.reduction]
        seen.update(derived)
    site = nodes.union(*(statistics[node].nodes for node in equal))
    kept = [node for node in in_order(equal) if is_used(node, site)]
    kept = [node for node in kept if statistics[node].at_zero == statistics[kept[0]].at_zero]
    nodes.update(*(statistics[node].nodes for node in kept))
    return kept


def _is_scale(other: Statistic, scale: Statistic) -> bool:
    """Returns whether `other` is `scale`, except perhaps for a row of zeros."""
    if (other.power, other.offset, other.flaw, other.less) != (1, 0, None, None):
        return False
    pairs = ((other.scale, scale.scale), (other.floor, scale.floor), (other.ceiling, scale.ceiling))
    is_guarded_alike = other.guards_nan == scale.guards_nan and (not scale.guards_nan or other.at_zero == 1)
    return is_guarded_alike and all(is_close(*pair) for pair in pairs)


def _static(start: QuantMatch, factor: Node, rounding: _Rounding) -> QuantMatch:
    nodes, scaled = set(start.nodes), rounding.scaled
    if factor.number is not None:
        if not SMALLEST_AMAX < abs(factor.number) < 1 / SMALLEST_AMAX:
            raise Miss(scaled, f"its scale, {factor.number:g}, is not between 2^-100 and 2^100")
        scale = Operand(factor.number if scaled.kind is Kind.DIV else 1 / factor.number, Tensor((1,), F32))
    elif (divisor := factor if scaled.kind is Kind.DIV else _reciprocal_of(factor)) is None:
        raise Miss(scaled, "it multiplies by an inverse scale, and norm.quant_static divides by a scale")
    elif (found := as_operand(divisor, divisor.shape[:1])) is None:
        require_unrounded(nodes, "the scaled values")
        raise Miss(scaled, "its scale is neither a constant nor a tensor of f32, f16 or bf16")
    else:
        scale = found
    attributes = _saturation(start, rounding)
    require_unrounded(nodes, "the scaled values", "; convert the values to f32 first")
    require_private(nodes - {start.codes}, nodes)
    return replace(
        start, operands=(Operand(scale.source, Tensor(scale.type.shape, F32)),), attributes=attributes
    )


def _saturation(start: QuantMatch, rounding: _Rounding) -> dict[str, float]:
    """Returns the attributes that make the op saturate where the model clamps."""
    least, greatest = rounding.least, rounding.greatest
    if (least, greatest) == _limits(start):
        return {}
    if not 0 < greatest <= _limits(start)[1] or least != -greatest:
        raise Miss(
            start.codes,
            f"it saturates at {least:g} and {greatest:g}, not evenly within {start.format}; "
            f"clamp to {_limits(start)[0]:g} and {_limits(start)[1]:g}",
        )
    return {"qmax": greatest}


def _reciprocal_of(node: Node) -> Node | None:
    node = origin(node)
    # PyTorch spells `1 / scale` as a reciprocal times 1.
    if node.kind is Kind.MUL and (scaled := node.with_constant()) and scaled[1] == 1:
        node = origin(scaled[0])
    if node.rounds or not node.is_float:
        return None
    if node.kind is Kind.DIV and node.operands[0].number == 1:
        return node.operands[1]
    return node.operands[0] if node.kind is Kind.POW and node.operands[1].number == -1 else None


def _limits(quantization: QuantMatch) -> tuple[float, float]:
    assert quantization.format.limits is not None
    return quantization.format.limits
