"""Floating-point arithmetic where NumPy's own differs from the chips'."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from norm_mlir._simulator.values import Array, raw

_SMALLEST_NORMAL = 2.0**-126


def fma(a: Array, b: Array, c: Array) -> Array:
    """Computes `a * b + c` in float64, rounded to odd, so that a later narrowing rounds only once."""
    product, addend = np.multiply(a, b, dtype=np.float64), c.astype(np.float64)
    total: Array = product + addend
    # Only a sum that could lie half-way between two float32 values can be rounded the wrong way later.
    suspect = total.view(np.uint64) & 0x0FFFFFFF == 0
    inexact = suspect & ((total - product != addend) | (total - addend != product))
    if not inexact.any():
        return total
    taken = total - product
    error = (product - (total - taken)) + (addend - taken)
    return np.where(inexact & np.isfinite(total), np.nextafter(total, np.copysign(np.inf, error)), total)


def flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)


def mad(a: Array, b: Array, c: Array) -> Array:
    """Computes the multiply-add that rounds twice and flushes denormals."""
    return flushed(flushed(flushed(a) * flushed(b)) + flushed(c))


def approximation(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Makes a transcendental instruction of `function`. In f32 it flushes denormals in any mode."""

    def compute(x: Array) -> Array:
        if x.dtype == np.float16:
            return function(x.astype(np.float64))
        return flushed(function(flushed(x).astype(np.float64)).astype(np.float32))

    return compute


def _quiet(x: Array) -> Array:
    return (raw(x) | 1 << np.finfo(x.dtype).nmant - 1).view(x.dtype)


def _signals(x: Array) -> Array:
    signalling: Array = np.isnan(x) & (raw(_quiet(x)) != raw(x))
    return signalling


def extremum(larger: bool, wins: str) -> Callable[[Array, Array], Array]:
    """Makes a max or min with -0 below +0. `wins` says which NaNs beat a number: nan, snan or none."""
    choose, break_tie = (np.maximum, np.bitwise_and) if larger else (np.minimum, np.bitwise_or)

    def compute(a: Array, b: Array) -> Array:
        result = np.where(a == b, break_tie(raw(a), raw(b)).view(a.dtype), choose(a, b))
        if not np.isnan(result).any():
            return result
        for nan, other in ((b, a), (a, b)):
            loses = {"nan": np.False_, "snan": ~_signals(nan), "none": np.True_}[wins] & ~np.isnan(other)
            result = np.where(np.isnan(nan), np.where(loses, other, _quiet(nan)), result)
        return result

    return compute


def median(low: Callable[..., Array], high: Callable[..., Array]) -> Callable[[Array, Array, Array], Array]:
    def compute(a: Array, b: Array, c: Array) -> Array:
        top = high(high(a, b), c)
        middle = high(np.where(top == a, b, a), np.where((top == a) | (top == b), c, b))
        nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
        return np.where(nan, low(low(a, b), c), middle) if nan.any() else middle

    return compute


def to_integer(dtype: str) -> Callable[[Array], Array]:
    """Truncates and saturates, and turns NaN into 0."""
    limits = np.iinfo(dtype)
    return lambda x: np.where(np.isnan(x), 0, x.astype(np.float64).clip(limits.min, limits.max)).astype(dtype)


def to_bf16(x: Array) -> Array:
    bits = raw(x)
    return np.where(np.isnan(x), raw(_quiet(x)), bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def to_f16_toward_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    bits: Array = raw(nearest) - (np.abs(nearest) > np.abs(x))
    return bits


def to_fp8(x: Array, dtype: Any) -> Array:
    """Converts to fp8. Anything above the largest code overflows, even if it would round to that code.

    That is how the MI300 manual reads, and is stricter than rounding first.
    """
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return np.where(np.abs(x) > largest, np.copysign(np.inf, x), x).astype(dtype)


def to_fp4(x: Array) -> Array:
    return x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


def exponent(x: Array) -> Array:
    """Returns the biased exponent of an f32."""
    return (raw(x) >> 23 & 0xFF).astype(np.int32)


def classify(x: Array, classes: Array) -> Array:
    """Tests the bit of x's class in `classes`: signalling NaN, quiet NaN, then -inf up to +inf."""
    size = (x != 0).astype(np.uint32) + (np.abs(x) >= np.finfo(x.dtype).smallest_normal) + np.isinf(x)
    bit = np.where(np.isnan(x), ~_signals(x), np.where(np.signbit(x), 5 - size, 6 + size))
    found: Array = classes >> bit & 1
    return found


# The manuals' pseudocode for the next three does not add up to a division: it scales by 2^64 and undoes that
# by 2^32, scales a huge denominator up, and looks for overflow in the denominator. These follow their prose,
# under which LLVM's sequence must give the IEEE quotient.


def div_scale(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    huge_quotient = exponent(numerator) - exponent(denominator) >= 96
    tiny_quotient = np.abs(numerator.astype(np.float64) / denominator) < _SMALLEST_NORMAL
    huge_denominator = np.abs(denominator) > 1 / _SMALLEST_NORMAL
    zero = (numerator == 0) | (denominator == 0)
    # The first case that holds gives the power of two, and whether the quotient has to be scaled back.
    cases = [
        (zero, 0, False),
        (huge_quotient, 64 * (x == denominator), True),
        (exponent(denominator) == 0, 64, False),
        (huge_denominator & tiny_quotient, -64 * (x == denominator), True),
        (huge_denominator, -64, False),
        (tiny_quotient, 64 * (x == numerator), True),
        (exponent(numerator) <= 23, 64, False),
    ]
    conditions, powers, rescales = zip(*cases)
    scaled = np.ldexp(x, np.select(conditions, powers).astype(np.int32))
    return np.where(zero, np.float32("nan"), scaled), np.select(conditions, rescales, False)


def div_fmas(a: Array, b: Array, estimate: Array, rescale: Array) -> Array:
    factor = np.where(rescale, np.where(np.abs(estimate) > 1, 2**64.0, 2**-64), 1)
    return np.asarray(fma(a, b, estimate) * factor)


def div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    zero = np.isinf(denominator) | (numerator == 0) | (exponent(numerator) - exponent(denominator) < -150)
    size = np.where(zero, 0, np.where(np.isfinite(quotient), np.abs(quotient), np.inf))
    size = np.where((denominator == 0) | np.isinf(numerator), np.inf, size)
    signed = np.where(np.signbit(denominator) ^ np.signbit(numerator), -size, size)
    invalid = (denominator == 0) & (numerator == 0) | np.isinf(denominator) & np.isinf(numerator)
    conditions = [np.isnan(numerator), np.isnan(denominator), invalid]
    return np.select(conditions, [_quiet(numerator), _quiet(denominator), -np.float32("nan")], signed)
