"""Expands exp, log, tanh, erf and the remainder into arithmetic, so that no device library is needed.

`elementwise.ERROR_BOUNDS` states their errors.
"""

import math
from collections.abc import Callable, Sequence

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import name_of, pattern
from norm_mlir.dialect.values import Value, constant, f32, fma, index, integer, loop, select
from norm_mlir.lowering.expand.packing import ROUNDER

_LN2_HIGH = 0.693145751953125
"""The first 16 bits of ln 2, so that its product with an exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG_ERFC = (-0.00059229333, -1.1260688, -0.6398398, -0.10163688, 0.02113699, -0.002773435, 0.0001687687)
"""A least-squares fit of log(erfc(x)) from 1 to 4, weighted by erfc."""


@pattern("math.exp", "math.exp2", "math.log", "math.log2", "math.tanh", "math.erf", "arith.remf")
def lower_elementary(op: ir.OpView) -> Value:
    functions: dict[str, Callable[..., Value]]
    functions = {
        "exp": _exp,
        "exp2": _exp2,
        "log": _log,
        "log2": _log2,
        "tanh": _tanh,
        "erf": _erf,
        "remf": _remainder,
    }
    return functions[name_of(op).partition(".")[2]](*map(Value, op.operands))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _at_most(x: Value, limit: float) -> Value:
    return select(x > limit, limit, x)  # A comparison keeps a NaN.


def _reduced_expm1(x: Value) -> tuple[Value, Value]:
    """Returns the whole number n and the small e for which exp(x) = 2^n * (1 + e)."""
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    e = _expm1_near_zero(r)
    return _low_bits(shifted), e


def _expm1_near_zero(r: Value) -> Value:
    taylor = _polynomial(r, [1 / math.factorial(power) for power in range(2, 8)])
    return fma(r * r, taylor, r)


def _low_bits(shifted: Value) -> Value:
    """Returns the whole number that was added to `ROUNDER`, as an integer."""
    return shifted.bitcast(integer(32)) - constant(ROUNDER, f32()).bitcast(integer(32))


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).bitcast(f32())


def _exp(x: Value) -> Value:
    n, e = _reduced_expm1(_at_most(select(x < -104.0, -104.0, x), 89.0))
    return _times_power_of_two(e + 1.0, n)


def _exp2(x: Value) -> Value:
    """Computes 2^x, exactly if x is a whole number."""
    bounded = _at_most(select(x < -151.0, -151.0, x), 129.0)
    shifted = bounded + ROUNDER
    e = _expm1_near_zero((bounded - (shifted - ROUNDER)) * math.log(2))
    return _times_power_of_two(e + 1.0, _low_bits(shifted))


def _times_power_of_two(x: Value, n: Value) -> Value:
    half = Value(arith.shrsi(n.ir, constant(1, n.type).ir))  # Two factors reach subnormals and infinity.
    return x * _power_of_two(half) * _power_of_two(n - half)


def _log(x: Value) -> Value:
    return _logarithm(x, lambda exponent, rest: fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, rest)))


def _log2(x: Value) -> Value:
    """Computes the binary logarithm, exactly if x is a power of two."""
    return _logarithm(x, lambda exponent, rest: fma(rest, 1 / math.log(2), exponent))


def _logarithm(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Splits x into 2^exponent * m with m near 1. `combine` takes that exponent and ln(m)."""
    tiny = x < 2.0**-126
    # Shifted so that the exponent field steps at the square root of 2, and the mantissa lies around 1.
    root_half = 0x3F3504F3
    bits = select(tiny, x * 2.0**24, x).bitcast(integer(32)) + (0x3F800000 - root_half)
    exponent = ((bits >> 23) - select(tiny, constant(151, bits.type), 127)).apply(arith.sitofp, f32())
    f = ((bits & 0x7FFFFF) + root_half).bitcast(f32()) - 1.0
    s = f / (f + 2.0)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f, which leaves the largest term exact.
    tail = s * s * _polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    finite = combine(exponent, fma(s, tail - f, f))
    not_positive = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select(x > 0.0, select(x < math.inf, finite, x), not_positive)


def _tanh(x: Value) -> Value:
    n, e = _reduced_expm1(_at_most(abs(x), 10.0) * 2.0)
    power = _power_of_two(n)
    expm1 = fma(power, e, power - 1.0)
    return _with_sign(expm1 / (expm1 + 2.0), x)


def _erf(x: Value) -> Value:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(11)]
    near = fma(x, _polynomial(x * x, [series[0] - 1, *series[1:]]), x)
    n, e = _reduced_expm1(_polynomial(_at_most(abs(x), 4.0), _LOG_ERFC))
    return select(abs(x) < 1.0, near, _with_sign(1.0 - (e + 1.0) * _power_of_two(n), x))


def _remainder(x: Value, y: Value) -> Value:
    """Computes an exact `fmod` by long division of the mantissas, 8 bits at a time."""

    def parts(value: Value) -> tuple[Value, Value]:
        bits = abs(value).bitcast(integer(32))
        exponent = (bits >> 23).maximum(1)
        return exponent, bits - ((exponent - 1) << 23)

    (high, dividend), (low, divisor) = parts(x), parts(y)
    divisor = divisor.maximum(1)

    def step(_: Value, state: list[Value]) -> list[Value]:
        rest, gap = state
        return [(rest << gap.minimum(8)) % divisor, gap - gap.minimum(8)]

    rest, _ = loop(index(0), index(256), 8, [dividend % divisor, high.maximum(low) - low], step)
    magnitude = rest.apply(arith.sitofp, f32()) * 2.0**-23 * (low << 23).bitcast(f32())
    defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return select(defined, select(abs(x) < abs(y), x, _with_sign(magnitude, x)), math.nan)


def _with_sign(magnitude: Value, like: Value) -> Value:
    return (magnitude.bitcast(integer(32)) | (like.bitcast(integer(32)) & -(1 << 31))).bitcast(f32())
