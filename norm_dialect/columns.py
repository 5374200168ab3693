"""Affine maps from one column to another, as `norm.gather` takes them."""

import operator
from typing import Any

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


def window(read: Any, width: int) -> tuple[list[int], int] | None:
    """Checks whether each vector of `width` columns can get the columns `read` by a load and a shuffle.

    Returns that shuffle, which all vectors share, and a number that divides every load's first column.
    """
    if len(read) % width:
        return None
    vectors = np.reshape(read, (-1, width))
    starts = vectors.min(axis=1, keepdims=True)
    shuffles = vectors - starts
    if shuffles.max() >= width or (shuffles != shuffles[0]).any():
        return None
    return shuffles[0].tolist(), int(np.gcd.reduce(starts.ravel(), initial=width))
