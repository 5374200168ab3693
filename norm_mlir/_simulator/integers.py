"""Integer functions that the scalar and vector tables share."""

from collections.abc import Callable

import numpy as np

from norm_mlir._simulator.values import Array, raw


def _count(x: Array, count: Array) -> Array:
    return (count & 8 * x.itemsize - 1).astype(x.dtype)


def shift_left(x: Array, count: Array) -> Array:
    return np.asarray(x << _count(x, count))


def shift_right(x: Array, count: Array) -> Array:
    return np.asarray(x >> _count(x, count))


def wide(x: Array) -> Array:
    return x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)


def multiply_high(a: Array, b: Array) -> Array:
    return np.asarray(wide(a) * wide(b) >> 32)


def add_with_carry(*terms: Array) -> tuple[Array, Array]:
    total = np.asarray(sum(term.astype(np.int64) for term in terms))
    return total, total >> 32 != 0


def subtract_with_borrow(first: Array, *terms: Array) -> tuple[Array, Array]:
    return add_with_carry(first, *(-term.astype(np.int64) for term in terms))


def with_overflow(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], tuple[Array, Array]]:
    def compute(a: Array, b: Array) -> tuple[Array, Array]:
        exact = function(wide(a), wide(b))
        return exact, exact != exact.astype(np.int32)

    return compute


def extract(x: Array, offset: Array, width: Array) -> Array:
    """Extracts a bit field, and extends its sign if `x` is signed."""
    unused = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return np.where(width == 0, 0, shift_right(x, offset) << unused >> unused)


def field_mask(width: Array, offset: Array) -> Array:
    return shift_left(shift_left(np.ones_like(width), width) - 1, offset)


def pack(low: Array, high: Array, *, width: int = 16) -> Array:
    return np.asarray(raw(high).astype(np.uint32) << width | raw(low))


def reverse_bits(x: Array) -> Array:
    bits = np.unpackbits(x.copy()[..., None].view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(bits[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def leading_zeros(x: Array) -> Array:
    return trailing_zeros(reverse_bits(x))


def trailing_zeros(x: Array) -> Array:
    """Counts the trailing zero bits of each element, giving -1 for zero."""
    return np.where(x == 0, -1, np.bitwise_count(~x & x - 1).astype(np.int32))


def leading_signs(x: Array) -> Array:
    return leading_zeros(raw(x ^ x >> 31))


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    def chosen(selector: int) -> Array:
        if selector < 8:
            return np.asarray((high if selector >= 4 else low) >> 8 * (selector % 4) & 0xFF)
        if selector < 12:
            return np.asarray((chosen(2 * (selector - 8) + 1) >> 7) * 0xFF)
        return np.full((1, 1), 0 if selector == 12 else 0xFF, np.uint32)

    result: Array = np.zeros((1, 1), np.uint32)
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 0xFF
        if selector.size == 1:
            byte = chosen(selector.item())
        else:
            byte = np.choose(np.minimum(selector, 13), [chosen(each) for each in range(14)])
        result = result | byte << shift
    return result


def truth_table(table: int) -> Callable[[Array, Array, Array], Array]:
    """Returns the bitwise function whose value for bits a, b, c is bit `4a + 2b + c` of `table`."""

    def compute(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros((1, 1), a.dtype)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return compute
