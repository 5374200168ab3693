"""The ops of arith and math that join a kernel, and what each computes.

A float op widens its operands to f32, computes in f32 and rounds to its result's type, as a norm op does.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.reference.interval import Array, Estimate
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.dialect.types import ELEMENTS, F32, FLOATS, INTEGERS, Element

_Function = Callable[..., Any]

ERROR_BOUNDS = {
    "math.exp": 2.0**-22,
    "math.exp2": 2.0**-22,
    "math.log": 2.0**-22,
    "math.log2": 2.0**-22,
    "math.tanh": 2.0**-21,
    "math.erf": 2.0**-22,
    "math.rsqrt": 2.0**-22,
}
"""The relative error of each op that is not correctly rounded in f32."""

_REORDERED = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
"""The ops that passes may reorder in f32, so that the reference allows each a rounding error."""

_FLOAT_OPS: dict[str, _Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.convertf"), np.positive),
    "math.absf": np.abs,
    "math.fma": lambda a, b, c: a * b + c,
    "math.roundeven": np.rint,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.tanh": np.tanh,
    "math.erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def _ceiling_quotient(a: Array, b: Array) -> Array:
    return a // b + (a % b != 0)  # type: ignore[no-any-return]


_SIGNED_OPS: dict[str, _Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _ceiling_quotient,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    **dict.fromkeys(("arith.extsi", "arith.trunci", "arith.sitofp"), np.positive),
}
_UNSIGNED_OPS: dict[str, _Function] = {
    "arith.shrui": np.right_shift,
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.ceildivui": _ceiling_quotient,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    **dict.fromkeys(("arith.extui", "arith.uitofp"), np.positive),
}
_OTHER_OPS = ("arith.cmpf", "arith.cmpi", "arith.select", "arith.bitcast", "arith.fptosi", "arith.fptoui")

NAMES = frozenset((*_FLOAT_OPS, *_SIGNED_OPS, *_UNSIGNED_OPS, *_OTHER_OPS))
DIVISIONS = frozenset(name for name in (*_SIGNED_OPS, *_UNSIGNED_OPS) if "div" in name or "rem" in name)


def _element(value: ir.Value) -> Element | None:
    type_ = value.type
    if isinstance(type_, ir.RankedTensorType):
        type_ = type_.element_type if type_.encoding is None else type_
    element = ELEMENTS.get(str(type_))
    return element if element in (*FLOATS, *INTEGERS) else None


def is_elementwise(op: ir.OpView) -> bool:
    """Returns whether `op` can join a kernel: one of `NAMES` on our tensor types, with default rounding."""
    return (
        name_of(op) in NAMES
        and "roundingmode" not in op.attributes
        and all(isinstance(v.type, ir.RankedTensorType) and _element(v) for v in (*op.operands, *op.results))
    )


def is_constant(op: ir.OpView) -> bool:
    """Returns whether `op` is a scalar constant of one of our types, or a tensor that repeats one."""
    if name_of(op) != "arith.constant" or _element(op.result) is None:
        return False
    return not isinstance(op.result.type, ir.ShapedType) or bool(getattr(op.value, "is_splat", False))


def scalar_of(constant: ir.OpView) -> ir.Attribute:
    value = constant.value
    return value.get_splat_value() if isinstance(constant.result.type, ir.ShapedType) else value


def reference_step(op: ir.OpView) -> Callable[..., list[Estimate]]:
    name, result = name_of(op), _element(op.result)
    assert result is not None
    if name == "arith.constant":
        value = Estimate.exact(np.asarray(scalar_of(op).value).astype(result.dtype))
        return lambda: [value]
    function = _function(op, result)
    noise = ERROR_BOUNDS.get(name, 2.0**-23 if name in _REORDERED and result is F32 else 0.0)

    def step(*operands: Estimate) -> list[Estimate]:
        if result in FLOATS:
            found = Estimate.of(lambda *values: np.asarray(function(*values), np.float64), operands, noise)
            return [found.rounded(F32).rounded(result)]
        return [Estimate.of(lambda *values: _wrap(function(*values), result), operands)]

    return step


def _function(op: ir.OpView, result: Element) -> _Function:
    name, source = name_of(op), _element(op.operands[0])
    assert source is not None
    if name in _FLOAT_OPS:
        return _FLOAT_OPS[name]
    if name in _SIGNED_OPS or name in _UNSIGNED_OPS:
        return _on_integers(_SIGNED_OPS.get(name) or _UNSIGNED_OPS[name], source, name in _SIGNED_OPS)
    if name == "arith.cmpi":
        predicate = arith.CmpIPredicate(op.predicate.value).name
        return _on_integers(getattr(operator, predicate[-2:]), source, signed=predicate[0] != "u")
    if name == "arith.cmpf":
        return functools.partial(_compare_floats, arith.CmpFPredicate(op.predicate.value).name.lower())
    if name == "arith.bitcast":
        return lambda x: x.astype(source.dtype).view(result.dtype)
    return np.where if name == "arith.select" else np.trunc


def _on_integers(function: _Function, element: Element, signed: bool) -> _Function:
    def read(values: Array) -> Array:
        values = values.astype(element.dtype)
        if values.dtype.kind == "b":
            return values.astype(np.int64) * (-1 if signed else 1)
        return values.astype(np.int64) if signed else values.view(f"u{element.size}").astype(np.uint64)

    return lambda *operands: function(*map(read, operands))


def _wrap(values: Array, element: Element) -> Array:
    whole = np.asarray(values).astype(np.int64)
    return (whole & 1 if element.dtype.kind == "b" else whole).astype(element.dtype)


def _compare_floats(predicate: str, a: Array, b: Array) -> Any:
    unordered = np.isnan(a) | np.isnan(b)
    whole = {
        "alwaysfalse": unordered & False,
        "alwaystrue": unordered | True,
        "ord": ~unordered,
        "uno": unordered,
    }
    if predicate in whole:
        return whole[predicate]
    return np.where(unordered, predicate[0] == "u", getattr(operator, predicate[1:])(a, b))
