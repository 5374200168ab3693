"""Computes softmax weights, and quotients such as SiLU and the sigmoid, on a GPU's fast units."""

import math
from collections.abc import Callable

import numpy as np

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import pattern, producer
from norm_mlir.dialect.values import Value, elementwise, fma, number_of
from norm_mlir.lowering.expand.gpu_math import intrinsic

APPROXIMATE = "norm.approximate"
"""On `math.exp2`: an error of two ulps does no harm, nor does flushing a subnormal result to zero."""

_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_SCALE = 0.25
"""Scales the denominator, whose reciprocal the fast unit would flush to zero from 2^126 on."""


@pattern("math.exp2")
def lower_approximate(op: ir.OpView, exp2: str) -> Value | None:
    if APPROXIMATE not in op.attributes:
        return None
    return elementwise(lambda value: intrinsic(exp2, [value]), Value(op.operands[0]))


@pattern("arith.divf")
def lower_logistic(op: ir.OpView, exp2: str, reciprocal: str) -> Value | None:
    """Rewrites `a / (exp(x) + 1)` in ten instructions, where the general expansions take over thirty.

    `exp2` and `reciprocal` name the chip's intrinsics. That they flush subnormals changes nothing beside a 1.
    """
    if (exponent := _exponent(op)) is None:
        return None

    def unit(name: str) -> Callable[[Value], Value]:
        return lambda value: intrinsic(name, [value])

    x = Value(exponent)
    power = x * (1 / math.log(2))
    # exp(x) is 2^power * (1 + rest). The rest is NaN if the power is infinite, and then any factor serves.
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    factor = fma(rest, _SCALE, _SCALE).maxnum(_SCALE / 2)
    denominator = fma(elementwise(unit(exp2), power), factor, _SCALE)
    return Value(op.lhs) * (elementwise(unit(reciprocal), denominator) * _SCALE)


def _exponent(quotient: ir.OpView) -> ir.Value | None:
    """Returns x if the divisor is `exp(x) + 1`."""
    total = producer(quotient.rhs, "arith.addf")
    if total is None or (exponential := producer(total.lhs, "math.exp")) is None:
        return None
    one = total.rhs
    while (spread := producer(one, "vector.broadcast")) is not None:
        one = spread.operands[0]
    return exponential.operands[0] if number_of(one) == 1 else None
