"""Represents a register's contents as bits, with a mask of those that depend on something never written."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

Value = tuple[Array, Array | None]
"""Unsigned (or boolean) bits and a mask of the undefined ones, which is None when all are defined.

Both broadcast to (waves, lanes), so what is uniform is computed once. Neither is ever changed in place.
"""

UNSIGNED: dict[int, np.dtype[Any]] = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}


def uniform(number: int, bits: int = 32) -> Array:
    return np.array([[number % (1 << bits)]], UNSIGNED[bits])


ZERO: Value = (uniform(0), None)
UNWRITTEN: Value = (uniform(0xBAADF00D), uniform(-1))


def raw(array: Array) -> Array:
    """Reinterprets `array` as unsigned integers."""
    return array if array.dtype.kind in "ub" else array.view(UNSIGNED[8 * array.itemsize])


def moved(value: Value, move: Callable[[Array], Array]) -> Value:
    """Applies a function that only moves, copies or clears bits to a value and its undefined mask."""
    bits, undefined = value
    return move(bits), None if undefined is None else move(undefined)


def combined(first: Value, second: Value, move: Callable[[Array, Array], Array]) -> Value:
    """Applies a function that takes each bit from one of two values to them and their undefined masks."""
    bits = move(first[0], second[0])
    if first[1] is None and second[1] is None:
        return bits, None
    return bits, if_any(move(undefined_bits(first), undefined_bits(second)))


def selected(lanes: Array, chosen: Value, other: Value) -> Value:
    return combined(chosen, other, lambda a, b: np.where(lanes, a, b))


def undefined_bits(value: Value) -> Array:
    return np.zeros((1, 1), value[0].dtype) if value[1] is None else value[1]


def if_any(undefined: Array) -> Array | None:
    return undefined if np.count_nonzero(undefined) else None


def nonzero(value: Value) -> Value:
    """Returns whether `value` has a bit set. One defined bit that is set settles it."""
    bits, undefined = value
    if undefined is None:
        return bits != 0, None
    return bits != 0, if_any((undefined != 0) & (bits & ~undefined == 0))


def mask_to_lanes(mask: Array) -> Array:
    """Unpacks one word for each wave into one boolean for each lane."""
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), axis=1, bitorder="little").view(np.bool_)


def lanes_to_mask(lanes: Array) -> Array:
    packed = np.ascontiguousarray(np.packbits(lanes, axis=1, bitorder="little"))
    return packed.view(UNSIGNED[lanes.shape[1]])
