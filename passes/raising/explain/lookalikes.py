"""Explains why code that only loosely resembles a norm or a quantiser was not raised.

These tests are loose, as they only decide whether to say something. Each reason states what was seen.
"""

from collections.abc import Container

from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import RESHAPES, STORABLE, Kind, Node
from norm_mlir.passes.raising.match.facts import is_square
from norm_mlir.passes.raising.match.normalization import squared_rows
from norm_mlir.passes.raising.match.quantization import FORMATS
from norm_mlir.passes.raising.match.statistics import Statistic, Statistics
from norm_mlir.passes.raising.match.tracing import Miss, ancestors, conversions, in_order, label, origin

_MOVES = (*RESHAPES, Kind.CAST, Kind.BROADCAST)
_ENCODES = (*_MOVES, Kind.MAX, Kind.MIN, Kind.ROUND)


def statistic_of(factor: Node, values: Node) -> list[Node]:
    """Returns the nodes that compute `factor` from reductions, going back only through smaller tensors."""
    full = shapes.trimmed(values.shape)

    def is_step(node: Node) -> bool:
        return not node.axes and (node.kind in _MOVES or shapes.trimmed(node.shape) != full)

    return in_order(ancestors(factor, is_step))


def explain_norm(node: Node, statistics: Statistics, explained: Container[Node]) -> None:
    """Raises `Miss` if `node` divides a tensor by its own magnitude, unless that is already `explained`."""
    if node.kind not in (Kind.MUL, Kind.DIV) or node in statistics:
        return
    for factor in node.operands[node.kind is Kind.DIV :]:
        values = node.other(factor)
        steps = statistic_of(factor, values)
        sums = [step for step in steps if step.kind in (Kind.SUM, Kind.MEAN) and step in statistics]
        reduction = next((each for each in sums if _measures(each, values)), None)
        if reduction is None or reduction in explained:
            continue
        statistic = statistics.get(factor)
        if statistic and (statistic.power < 0) == (node.kind is Kind.DIV):
            continue
        if not statistic and node.kind is Kind.MUL and not any(map(_inverts, steps)):
            continue
        statistics[reduction].require_rows()
        statistics[reduction].require_static_axes()
        if not statistic:
            raise _unknown_step(steps, reduction, statistics, "its statistic")
        if not squared_rows(statistic, statistics):
            raise Miss(reduction, "its statistic is neither the mean square of a tensor nor its variance")
        raise Miss(
            node,
            "the rows that it scales and those that give its statistic are two tensors; "
            "if they are equal, compute them once",
        )


def _measures(reduction: Node, values: Node) -> bool:
    """Returns whether `reduction` sums squares or magnitudes of a tensor that `values` also derive from."""
    terms = ancestors(reduction.operands[0], lambda node: not node.axes, limit=12)
    if not any(node.kind in (Kind.ABS, Kind.POW, Kind.MUL) and _is_even(node) for node in terms[:6]):
        return False
    sources = ancestors(values, lambda node: not node.axes, limit=12)
    size = shapes.count(reduction.operands[0].shape)
    return any(node in sources and node.number is None and shapes.count(node.shape) == size for node in terms)


def _is_even(node: Node) -> bool:
    if node.kind is Kind.MUL and not is_square(node):  # Both factors may be written out in full.
        first, second = map(origin, node.operands)
        return first.kind is second.kind is Kind.SUB and first.operands[0] is second.operands[0]
    return node.kind is not Kind.POW or (node.operands[1].number or 1) % 2 == 0


def _inverts(node: Node) -> bool:
    if node.kind is Kind.POW:
        return (node.operands[1].number or 0) < 0
    return node.kind is Kind.DIV and node.operands[1].number is None


def _unknown_step(steps: list[Node], reduction: Node, statistics: Statistics, what: str) -> Miss:
    """Returns a `Miss` that names the first step after `reduction` that no `Statistic` can express."""
    follows = {reduction}
    for step in steps:
        if not follows.isdisjoint(step.operands):
            follows.add(step)
            if step not in statistics:
                return Miss(step, f"{what} passes through {label(step.op)} in a way that no norm op does")
    return Miss(reduction, f"{what} has a constant factor beyond 2^100")


def explain_quantization(codes: Node, statistics: Statistics, norms: Container[Node]) -> None:
    """Raises `Miss` if `codes` are scaled values that have been rounded to 8 bits.

    `norms` holds the norms' nodes, or at least their reductions. A bare cast of a norm is no quantiser.
    """
    if codes.kind is not Kind.CAST or codes.element not in (*FORMATS, "ui8"):
        return
    if codes.operands[0].element == codes.element:
        return
    between = (*_ENCODES, Kind.ADD, Kind.SUB, Kind.SELECT, Kind.FLOOR, Kind.CEIL, Kind.OTHER)
    path = ancestors(codes, lambda node: node.kind in between and not node.axes)
    products = [node for node in path if node.kind in (Kind.MUL, Kind.DIV) and node.is_float]
    scaled = max(
        products, key=lambda node: shapes.count(node.shape) == shapes.count(codes.shape), default=None
    )
    if scaled is None or scaled in norms:
        return
    values, factor = scaled.operands
    if scaled.kind is Kind.MUL and values.shape != scaled.shape:
        values, factor = factor, values
    steps, after = statistic_of(factor, values), [node for node in path if node.position > scaled.position]
    reductions = [step for step in steps if step.axes]
    if any(reduction in norms for reduction in reductions):
        return
    is_encoded = any(node.kind in (Kind.ROUND, Kind.MAX) for node in after)
    is_divided = scaled.kind is Kind.DIV and codes.element != "i8"
    if not reductions and (codes.element == "ui8" or not (is_encoded or is_divided)):  # As for an image.
        return
    if codes.element == "ui8":
        raise Miss(codes, "its codes are uint8, and norm.quant gives int8 or fp8")
    if any(reduction.kind is Kind.AMIN for reduction in reductions):
        raise Miss(
            scaled, "it takes its scale from a minimum, and norm.quant takes it from abs().amax() alone"
        )
    _explain_encoding(after)
    if not reductions:
        if shapes.count(factor.shape) != 1:
            raise Miss(scaled, "it has many scales, and they are not abs().amax() over a constant")
        raise Miss(scaled, _unreadable(values))
    _explain_scale(scaled, values, statistics.get(factor), steps, statistics)


def _explain_encoding(steps: list[Node]) -> None:
    for node in in_order(steps):
        if node.kind in (Kind.ADD, Kind.SUB):
            raise Miss(node, "it adds a zero point or another offset to the scaled values")
        if node.kind in (Kind.MAX, Kind.MIN):
            if not (bound := node.with_constant()) or not bound[1].is_integer():
                raise Miss(node, "it clamps the scaled values to a bound that is no constant whole number")
        elif node.kind is Kind.RESHAPE:
            raise Miss(node, "it reshapes the scaled values in a way that may move a dynamic size")
        elif node.operands and node.kind not in (Kind.CAST, Kind.VIEW, Kind.ROUND):
            raise Miss(node, f"the scaled values pass through {label(node.op)} on their way to the codes")
        elif node.kind is Kind.CAST and not node.is_float and node is not steps[0]:
            raise Miss(node, f"it casts the scaled values to {node.element} on their way to the codes")


def _explain_scale(
    scaled: Node, values: Node, scale: Statistic | None, steps: list[Node], statistics: Statistics
) -> None:
    reduction = scale.reduction if scale else next(step for step in steps if step.axes)
    magnitudes = conversions(reduction.operands[0])[-1]
    if reduction.kind is not Kind.AMAX or magnitudes.kind is not Kind.ABS or reduction not in statistics:
        raise Miss(reduction, "its scale does not come from abs().amax() of floats")
    statistics[reduction].require_rows()
    if scale is None:
        raise _unknown_step(steps, reduction, statistics, "its scale")
    if origin(magnitudes.operands[0]) is not origin(values):
        raise Miss(scaled, "the values that it scales and those that give its scale are two tensors")
    if len(reduction.axes) > 1:
        raise Miss(reduction, "one scale serves several axes, and norm.quant has one for each row or group")
    scale.rows_of(values)
    raise Miss(scaled, _unreadable(values))


def _unreadable(values: Node) -> str:
    if origin(values).element not in STORABLE or values.element not in STORABLE:
        return "it scales values that are not f32, f16 or bf16"
    return "its input or its codes cannot be viewed as rows of one shape"
