"""Affine maps from one column to another, as `norm.gather` takes them."""

import operator
from typing import Any, NamedTuple

import numpy as np

from norm_mlir.dialect.bindings import ir


def apply(columns: ir.AffineMap, column: Any) -> Any:
    """Evaluates the map on anything with integer operators: a NumPy array, or a `Value`."""
    return column * 0 + _evaluate(columns.results[0], column)  # The map may be a constant.


def _evaluate(expression: ir.AffineExpr, column: Any) -> Any:
    expression = expression.maybe_downcast()
    if isinstance(expression, ir.AffineConstantExpr):
        return expression.value
    if isinstance(expression, ir.AffineDimExpr):
        return column
    operators = {
        ir.AffineAddExpr: operator.add,
        ir.AffineMulExpr: operator.mul,
        ir.AffineModExpr: operator.mod,
        ir.AffineFloorDivExpr: operator.floordiv,
    }
    combine = operators[type(expression)]
    left, right = _evaluate(expression.lhs, column), _evaluate(expression.rhs, column)
    divides = combine in (operator.mod, operator.floordiv)
    if divides and isinstance(left, np.ndarray) and (left.min() < 0 or right < 1):
        raise ValueError("kernels divide unsigned numbers")
    return combine(left, right)


def stays_within(columns: ir.AffineMap, length: int, source_length: int) -> bool:
    """Returns whether kernels can evaluate the map, and it maps `length` columns into `source_length`."""
    try:
        read = apply(columns, np.arange(length))
    except (KeyError, ValueError):
        return False
    return bool(read.min() >= 0 and read.max() < source_length)


PAIRINGS = ("half", "interleaved", "deinterleaved")
"""The styles of a rotation. The last reads interleaved pairs, and writes them as halves."""


def pairs(style: str, width: int) -> tuple[Any, Any, Any]:
    """Returns, for each of `width` turned columns, its source, its partner's, and whether it is first."""
    column, half = np.arange(width), width // 2
    if style == "half":
        return column, (column + half) % width, column < half
    own = column if style == "interleaved" else column % half * 2 + column // half
    return own, own ^ 1, own % 2 == 0


def fit(read: Any) -> ir.AffineMap | None:
    """Returns a map that gives the columns `read`, if they step evenly within and between pairs or halves."""
    column, base, step = ir.AffineDimExpr.get(0), int(read[0]), int(read[1] - read[0])
    candidates = [column * step + base]
    for period in {2, len(read) // 2} - {len(read)}:
        outer = ir.AffineExpr.get_floor_div(column, period) * int(read[period] - base)
        candidates.append(column % period * step + outer + base)
    maps = (ir.AffineMap.get(1, 0, [each]) for each in candidates)
    return next((each for each in maps if (apply(each, np.arange(len(read))) == read).all()), None)


class Window(NamedTuple):
    """One load and one shuffle, which get a vector the columns that it reads."""

    shuffle: list[int]
    """Positions in the load. If they reach past one vector, the load is two whole vectors."""
    multiple: int
    """A number that divides every load's first column."""


def window(read: Any, width: int, source_length: int) -> Window | None:
    """Returns the window that serves every vector of `width` columns, where `read` is each column's source.

    For every other column it is a whole aligned pair of vectors, so the even and the odd ones share a load.
    """
    if len(read) % width:
        return None
    vectors = np.reshape(read, (-1, width))
    starts = vectors.min(axis=1, keepdims=True)
    if (size := int((vectors - starts).max()) + 1) > width:
        size = 2 * width
        starts -= starts % size
        if width.bit_count() > 1 or starts.max() + size > source_length:
            return None
    shuffles = vectors - starts
    if shuffles.max() >= size or (shuffles != shuffles[0]).any():
        return None
    return Window(shuffles[0].tolist(), int(np.gcd.reduce(starts.ravel(), initial=width)))
