"""Float64 values that carry a bound on how far correct f32 arithmetic may land from them.

The reference computes with these, so one definition of each op gives both the expected result and the
tolerance: a rounding may fall to either neighbour when its operand is within f32 noise of the boundary,
and nothing else may differ.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from norm_mlir.dialect.types import F32, Element, with_rank

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_STEP = 2.0**-23
"""The relative error of one f32 operation."""
_QUOTIENT = 6 * _STEP
"""The relative error of a division, which may be a product with an approximate reciprocal."""
_RSQRT = 2.0**-22
_SUM = 3e-6
"""The error of an f32 sum in any sensible order, relative to the sum of its terms' magnitudes."""
_TERM = 2.0**-29
"""What each term of a dot product adds to that, since matrix units cut their running sums short."""
_SUBNORMAL = 2.0**-149


@dataclass(frozen=True)
class Estimate:
    value: Array
    error: Array
    bounds: tuple[Array, Array] | None = None
    """The exact ends of the interval, kept because after a rounding the error lies on one side only."""

    @property
    def interval(self) -> tuple[Array, Array]:
        if self.bounds is None and not self.error.any():
            return self.value, self.value
        return self.bounds or (self.value - self.error, self.value + self.error)

    @staticmethod
    def exact(value: Array | float) -> "Estimate":
        """Wraps a value that has no error. Integers stay integers, as float64 could not hold them all."""
        array = np.asarray(value)
        return Estimate(
            array if array.dtype.kind in "ib" else array.astype(np.float64), np.zeros((), np.int8)
        )

    def __add__(self, other: "Estimate") -> "Estimate":
        return _noisy(self.value + other.value, self.error + other.error)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return _noisy(self.value - other.value, self.error + other.error)

    def __mul__(self, other: "Estimate") -> "Estimate":
        error = (np.abs(self.value) + self.error) * other.error + np.abs(other.value) * self.error
        return _noisy(self.value * other.value, error)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        value = self.value / other.value
        least = np.fmin(*map(np.abs, other.interval))
        return _noisy(value, (self.error + np.abs(value) * other.error) / least, _QUOTIENT)

    def rsqrt(self) -> "Estimate":
        root = self.through(lambda value: np.maximum(value, 0) ** -0.5)
        return _noisy(root.value, root.error, _RSQRT)

    def mean(self) -> "Estimate":
        error = self.error + _SUM * np.abs(self.value)
        return _noisy(self.value.mean(-1, keepdims=True), error.mean(-1, keepdims=True))

    def sum_to(self, shape: tuple[int, ...]) -> "Estimate":
        """Adds up what an array of `shape` would be repeated over."""
        axes = tuple(axis for axis, size in enumerate(with_rank(shape, self.value.ndim)) if size == 1)
        error = self.error + _SUM * np.abs(self.value)
        return _noisy(self.value.sum(axes).reshape(shape), error.sum(axes).reshape(shape))

    def dots(self, other: "Estimate") -> "Estimate":
        """Returns the dot product of each row with each row of the matrix `other`."""
        left, right = (each.value.astype(np.float64) for each in (self, other))
        own, theirs = (_finite(np.abs(each)) for each in (left, right))
        error = (self.error + (_SUM + _TERM * left.shape[-1]) * own) @ theirs.T
        if other.error.any():
            error += (own + self.error) @ np.broadcast_to(other.error, right.shape).T
        return _noisy(left @ right.T, error)

    def amax(self) -> "Estimate":
        value = np.abs(self.value).max(-1, keepdims=True)
        highest = (np.abs(self.value) + self.error).max(-1, keepdims=True)
        lowest = (np.abs(self.value) - self.error).max(-1, keepdims=True)
        return Estimate(value, _finite(np.maximum(highest - value, value - lowest)))

    def rearranged(self, move: Callable[[Array], Array]) -> "Estimate":
        """Applies `move`, which picks, repeats or reshapes elements, to the value and its bounds."""
        value, error, low, high = (
            move(a) for a in np.broadcast_arrays(self.value, self.error, *self.interval)
        )
        return Estimate(value, error, (low, high))

    @staticmethod
    def of(function: Callable[..., Array], operands: Sequence["Estimate"], noise: float = 0.0) -> "Estimate":
        """Applies an elementwise function, and bounds it by its values at the ends of the intervals."""
        value = low = high = function(*(operand.value for operand in operands))
        if any(operand.error.any() for operand in operands):
            for corner in itertools.product(*(operand.interval for operand in operands)):
                found = function(*corner)
                low, high = np.fmin(low, found), np.fmax(high, found)
        if noise:
            margin = _finite(noise * np.abs(value) + _SUBNORMAL)
            low, high = low - margin, high + margin
        return _between(value, low, high)

    def add_once(self, other: "Estimate") -> "Estimate":
        """Adds as one f32 addition, which IEEE 754 fixes to the bit, so that it adds no error bound."""
        return Estimate(self.value + other.value, self.error + other.error).rounded(F32)

    def rounded(self, element: Element) -> "Estimate":
        return self.through(lambda value: value.astype(element.dtype).astype(np.float64))

    def through(self, monotonic: Callable[[Array], Array]) -> "Estimate":
        value = monotonic(self.value)
        ends = list(map(monotonic, self.interval))
        return _between(value, np.fmin(*ends), np.fmax(*ends))

    def admits(self, actual: Array, holds_nan: bool) -> Array:
        """Returns a mask of the elements of `actual` that are right. A NaN needs a NaN if `holds_nan`."""
        found, (low, high) = Estimate.exact(actual).value, self.interval
        close = (found == self.value) | ((low <= found) & (found <= high))
        return np.where(np.isnan(self.value), np.isnan(found) | (not holds_nan), close)


def _between(value: Array, low: Array, high: Array) -> Estimate:
    error = np.fmax(np.subtract(high, value, dtype=np.float64), np.subtract(value, low, dtype=np.float64))
    return Estimate(value, np.where(np.isnan(error), 0, error), (low, high))


def _noisy(value: Array, error: Array, noise: float = _STEP) -> Estimate:
    return Estimate(value, _finite(error + noise * np.abs(value) + _SUBNORMAL))


def _finite(error: Array) -> Array:
    """Zeroes the error bounds that are not finite, since an infinity or a NaN is exact."""
    return np.where(np.isfinite(error), error, 0)
