"""Proves properties of a node that hold for every input. The matcher needs one to drop any op."""

import math
from collections.abc import Iterable

import numpy as np

from norm_mlir.passes.raising.graph import ARITHMETIC, RESHAPES, Kind, Node
from norm_mlir.passes.raising.match.tracing import ancestors, origin

_LARGEST_F32 = float(np.finfo(np.float32).max)
_KEEP_SIGN = (
    *RESHAPES,
    *(Kind.CAST, Kind.BROADCAST, Kind.TRANSPOSE, Kind.SLICE, Kind.ROUND),
    *(Kind.ADD, Kind.MUL, Kind.DIV, Kind.POW, Kind.MAX, Kind.MIN, Kind.SUM, Kind.MEAN, Kind.AMAX),
)
_KEEP_LAST_AXIS = (*ARITHMETIC, Kind.POW, Kind.CAST, Kind.VIEW, Kind.TRANSPOSE, Kind.SELECT)


def is_finite(number: float) -> bool:
    """Whether a constant is a finite f32, so that algebra on it is valid and an attribute can hold it."""
    return abs(number) <= _LARGEST_F32


def is_square(node: Node) -> bool:
    """Returns whether each element of `node` is the square of one number."""
    if node.kind is Kind.MUL:
        first, second = node.operands
        return first.shape == second.shape and origin(first) is origin(second)
    return node.kind is Kind.POW and node.operands[1].number == 2


def never_negative(nodes: Iterable[Node]) -> set[Node]:
    """Returns those of `nodes`, which are in order, whose every element is NaN or has a clear sign bit.

    Minus zero counts as negative, since its reciprocal is. Integers may wrap, so nothing is known of them.
    """
    found: set[Node] = set()
    for node in nodes:
        if node.number is not None:
            holds = math.copysign(1, node.number) > 0
        else:
            keeps_sign = node.kind in _KEEP_SIGN and found.issuperset(node.operands)
            holds = node.is_float and (keeps_sign or node.kind in (Kind.ABS, Kind.EXP) or is_square(node))
        if holds:
            found.add(node)
    return found


def is_row_length(size: Node, reduction: Node) -> bool:
    """Returns whether `size` is the dynamic number of elements that `reduction` takes for each result."""
    terms = reduction.operands[0]
    while size.kind is Kind.CAST and not size.rounds and size.is_float:
        size = size.operands[0]
    if size.measures is None or reduction.axes != (len(terms.shape) - 1,):
        return False
    alike = ancestors(terms, lambda node: node.kind in _KEEP_LAST_AXIS and node.shape[-1:] == (None,))
    return size.measures in alike and size.measures.shape[-1:] == (None,)
