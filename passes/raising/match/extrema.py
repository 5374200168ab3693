"""Recognises the largest magnitude of a row or group, also where it is made from a maximum and a minimum."""

from collections.abc import Callable
from typing import NamedTuple

from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, Kind, Node
from norm_mlir.passes.raising.match.tracing import copies, unviewed


class Extremum(NamedTuple):
    """The largest magnitude among the elements of one sign, or among all if `side` is 0, or minus that."""

    side: int
    is_negated: bool
    reductions: tuple[Node, ...]
    nodes: tuple[Node, ...]


class _Folded(NamedTuple):
    """A maximum or a minimum after negations, `abs` and clamps at 0, which its values at 1 and -1 define."""

    reduction: Node
    outwards: float
    """The value for a maximum of 1, or a minimum of -1."""
    inwards: float
    """The value for a maximum of -1, or a minimum of 1."""
    nodes: tuple[Node, ...]


def source_of(reduction: Node) -> Node:
    """Returns the tensor whose maximum, minimum or largest magnitude `reduction` takes."""
    return path[-1].operands[0] if (path := _magnitudes(reduction)) else reduction.operands[0]


def match(node: Node) -> Extremum | None:
    if path := _magnitudes(node):
        return Extremum(0, False, (node,), tuple(path))
    if node.kind is Kind.MAX and len({shapes.trimmed(each.shape) for each in (node, *node.operands)}) == 1:
        first, second = map(_folded, node.operands)
        # Where one end has the other end's sign, the other end is the larger in magnitude.
        is_pair = first and second and first.reduction.kind is not second.reduction.kind
        if is_pair and first and second and first.outwards == second.outwards == 1:
            return Extremum(0, False, (first.reduction, second.reduction), first.nodes + second.nodes)
    if (one := _folded(node)) and one.outwards and not one.inwards:
        side = 1 if one.reduction.kind is Kind.AMAX else -1
        return Extremum(side, one.outwards < 0, (one.reduction,), one.nodes)
    return None


def _magnitudes(reduction: Node) -> list[Node]:
    """Returns the nodes from a maximum back to the `abs` that it reduces, or none."""
    if reduction.kind is not Kind.AMAX or unviewed(reduction.operands[0]).kind is not Kind.ABS:
        return []
    return copies(reduction.operands[0], [Kind.VIEW])


def _folded(node: Node) -> _Folded | None:
    nodes: list[Node] = []
    steps: list[Node] = []
    while len(nodes) < REACH and node.is_float:
        nodes.append(node)
        if node.kind in (Kind.AMAX, Kind.AMIN):
            # Every step is exact, unless a type on the way is narrower than that of the elements.
            kept = {"f32", node.element, unviewed(node.operands[0]).element}
            if _magnitudes(node) or not all(each.element in kept for each in nodes):
                return None
            end = 1.0 if node.kind is Kind.AMAX else -1.0
            return _Folded(node, _evaluate(steps, end), _evaluate(steps, -end), tuple(nodes))
        if node.kind in (Kind.CAST, Kind.VIEW, Kind.ABS):
            operand = node.operands[0]
        elif (found := node.kind in _STEPS and node.with_constant()) and found[1] == _STEPS[node.kind][0]:
            operand = found[0]
        else:
            break
        if node.kind is not Kind.VIEW and shapes.trimmed(node.shape) != shapes.trimmed(operand.shape):
            break
        steps.append(node)
        node = operand
    return None


_STEPS: dict[Kind, tuple[float, Callable[[float], float]]] = {
    Kind.MAX: (0, lambda number: max(number, 0)),
    Kind.MIN: (0, lambda number: min(number, 0)),
    Kind.MUL: (-1, lambda number: -number),
}
"""The constant that each binary step must have, and what the step then computes."""


def _evaluate(steps: list[Node], number: float) -> float:
    for step in reversed(steps):
        if step.kind in _STEPS:
            number = _STEPS[step.kind][1](number)
        elif step.kind is Kind.ABS:
            number = abs(number)
    return number
