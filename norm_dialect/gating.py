"""Builds a gated activation: SwiGLU, GeGLU and their clamped forms. All of it computes in f32."""

import math
from functools import partial
from typing import NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import RowBuilder
from norm_mlir.dialect.types import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class Gating(NamedTuple):
    """The options of `norm_mlir.torch.gated_activation`, under the same names."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    round_activation: bool = False


def build_gating(rows: RowBuilder, gating: Gating, x: ir.Value, gate: ir.Value | None) -> ir.Value:
    """Returns `activation(gate) * up`. x is up, or with no `gate` it holds both in alternate columns."""
    with_number, up = partial(_with_number, rows), x
    element = Tensor.of(x if gate is None else gate).element
    if gate is None:
        gate, up = (rows.apply(ops.Slice, x, element=element, start=start, step=2) for start in (0, 1))
    gate, up = rows.converted(gate), rows.converted(up)
    if gating.limit is not None:
        gate = with_number("arith.minimumf", gate, gating.limit)
        up = with_number("arith.maximumf", with_number("arith.minimumf", up, gating.limit), -gating.limit)
    if gating.up_offset:
        up = with_number("arith.addf", up, gating.up_offset)
    gate = build_activation(rows, gating.activation, gate, gating.alpha)
    if gating.round_activation:
        gate = rows.converted(rows.converted(gate, element))
    return rows.apply("arith.mulf", gate, up)


def build_activation(rows: RowBuilder, name: str, x: ir.Value, alpha: float = 1.0) -> ir.Value:
    """Returns one of `ACTIVATIONS`, or "relu", of the f32 rows `x`."""
    with_number = partial(_with_number, rows)
    if name == "relu":
        return with_number("arith.maximumf", x, 0)
    if name == "gelu":
        step = rows.apply("math.erf", with_number("arith.mulf", x, math.sqrt(0.5)))
    elif name == "gelu_tanh":
        square = with_number("arith.mulf", rows.apply("arith.mulf", x, x), 0.044715)
        cubic = rows.apply("math.fma", square, x, x)
        step = rows.apply("math.tanh", with_number("arith.mulf", cubic, math.sqrt(2 / math.pi)))
    else:
        exponential = rows.apply("math.exp", with_number("arith.mulf", x, -alpha))
        return rows.apply("arith.divf", x, with_number("arith.addf", exponential, 1))
    half = with_number("arith.mulf", x, 0.5)
    return rows.apply("arith.mulf", half, with_number("arith.addf", step, 1))


def _with_number(rows: RowBuilder, name: str, value: ir.Value, number: float) -> ir.Value:
    return rows.apply(name, value, rows.apply("arith.constant", value=number))
