"""Builds a gated activation: SwiGLU, GeGLU and their clamped forms. All of it computes in f32."""

import math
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


def build_gating(rows: RowBuilder, gating: Gating, x: ir.Value, gate: ir.Value | None) -> ir.Value:
    """Returns `activation(gate) * up`. x is up, or with no `gate` it holds both in alternate columns."""

    def with_number(name: str, value: ir.Value, number: float) -> ir.Value:
        return rows.apply(name, value, rows.apply("arith.constant", value=number))

    up = x
    if gate is None:
        element = Tensor.of(x).element
        gate, up = (rows.apply(ops.Slice, x, element=element, start=start, step=2) for start in (0, 1))
    gate, up = rows.converted(gate), rows.converted(up)
    if gating.limit is not None:
        gate = with_number("arith.minimumf", gate, gating.limit)
        up = with_number("arith.maximumf", with_number("arith.minimumf", up, gating.limit), -gating.limit)
    if gating.up_offset:
        up = with_number("arith.addf", up, gating.up_offset)
    if gating.activation == "gelu":
        step = rows.apply("math.erf", with_number("arith.mulf", gate, math.sqrt(0.5)))
    elif gating.activation == "gelu_tanh":
        square = with_number("arith.mulf", rows.apply("arith.mulf", gate, gate), 0.044715)
        cubic = rows.apply("math.fma", square, gate, gate)
        step = rows.apply("math.tanh", with_number("arith.mulf", cubic, math.sqrt(2 / math.pi)))
    else:
        exponential = rows.apply("math.exp", with_number("arith.mulf", gate, -gating.alpha))
        activated = rows.apply("arith.divf", gate, with_number("arith.addf", exponential, 1))
        return rows.apply("arith.mulf", activated, up)
    half = with_number("arith.mulf", gate, 0.5)
    return rows.apply("arith.mulf", rows.apply("arith.mulf", half, with_number("arith.addf", step, 1)), up)
