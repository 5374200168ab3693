"""Matches GroupNorm as PyTorch decomposes it for the CPU: `x * scale + shift`, with both for each channel.

There `scale = rstd * weight` and `shift = -mean * scale + bias`.
"""

from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import Kind, Node
from norm_mlir.passes.raising.match.groups import GroupMatch, extended, images_of
from norm_mlir.passes.raising.match.normalization import Core, check_core, squared_rows
from norm_mlir.passes.raising.match.statistics import Statistics
from norm_mlir.passes.raising.match.tracing import conversions, origin, require_f32


def match_folded_groups(total: Node, statistics: Statistics) -> GroupMatch | None:
    """Matches a GroupNorm whose last addition is `total`."""
    if total.kind is not Kind.ADD or (product := total.operands[0]).kind is not Kind.MUL:
        return None
    x, scales, shifts = product.operands[0], conversions(product.operands[1]), conversions(total.operands[1])
    scale, shift, bias = scales[-1], shifts[-1], None
    if shift.kind is Kind.ADD:
        shift, bias = shift.operands
    if not (scale.kind is shift.kind is Kind.MUL and shift.operands[1] is scale):
        return None
    rstd, negated = statistics.get(scale.operands[0]), statistics.get(shift.operands[0])
    if not rstd or not negated or not negated.is_proportional or (negated.scale, rstd.scale) != (-1, 1):
        return None
    for squares in squared_rows(rstd, statistics):
        grouped, mean = squares.rows.x, squares.rows.mean
        if not mean or mean.reduction is not negated.reduction or origin(grouped) is not origin(x):
            continue
        # Each of these has a value for each channel of each sample, in the order of x's own.
        by_channel, by_group = ((*grouped.shape[:kept], *[1] * (4 - kept)) for kept in (3, 2))
        beside_x = (*x.shape[:2], *[1] * len(x.shape[2:]))
        found = [each.shape for each in (scale, shifts[-1], *scale.operands[:1], *shift.operands[:1])]
        if found != [by_channel, by_channel, by_group, by_group] or len(grouped.shape) != 4:
            continue
        if (
            not scales[0].shape == shifts[0].shape == beside_x
            or shapes.count(x.shape[2:]) != grouped.shape[3]
        ):
            continue
        inner = (*squares.nodes, *squares.statistic.nodes, *negated.nodes, *scales, *shifts, shift, product)
        core = Core(grouped, total, rstd.rows_of(grouped), squares.statistic, mean, None, inner)
        check_core(core)
        require_f32(inner, "its statistics")
        for image in (each for each in images_of(core) if each.node.shape == x.shape):
            weight = image.parameter(scale.operands[1], grouped.shape)
            added = image.parameter(bias, grouped.shape) if bias else None
            if weight and (not bias or (added and added.type.shape == weight.type.shape)):
                return extended(GroupMatch(core, image, (total,), weight, added))
    return None
