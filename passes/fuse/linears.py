"""Decides what may share a kernel with `norm.linear`, and what it costs to recompute a row program there."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.elementwise import is_constant, is_elementwise
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import Element, Tensor, is_supported, shape_of
from norm_mlir.dialect.values import repeated_number
from norm_mlir.passes.linear_program import MAX_TOGETHER

MAX_WEIGHTS = 8
"""The most weights in one kernel."""

_REDUCING = (ops.RMSNorm, ops.LayerNorm, ops.L2Norm, ops.Quant, ops.Amax)
_TILE_ROWS = _TILE_COLUMNS = 16
_UNKNOWN_ROWS = 4
"""What a dynamic batch counts as: the geometric middle of the 1 to 16 rows that the kernels are made for."""
_LAUNCH_BYTES = 24 << 20
"""The reads of a prologue that take as long as a launch. On an H200, 24 MiB broke even."""
_ROWS_IN_A_ROUND = 4
"""A workgroup reduces this many rows at a time. With two rounds, a quarter of those bytes broke even."""


def products(cluster: Sequence[ir.OpView]) -> list[ir.OpView]:
    return [op for op in cluster if isinstance(op, ops.Linear)]


def fits_after(op: ir.OpView) -> bool:
    """Returns whether an op can be computed on a few columns of a row, and so follow a product."""
    is_known = is_elementwise(op) or isinstance(op, ops.FusedAdd | ops.QuantStatic | ops.Broadcast | ops.Rows)
    return is_known and _is_simple(op)


def fits_before(op: ir.OpView) -> bool:
    return fits_after(op) or (isinstance(op, _REDUCING) and _is_simple(op))


def _is_simple(op: ir.OpView) -> bool:
    """Returns whether an op has no groups, layouts, packed codes or scalar arguments."""

    def is_plain(value: ir.Value) -> bool:
        if not is_supported(value.type):
            return (source := producer(value)) is not None and is_constant(source)
        return not Tensor.of(value).layout and Tensor.of(value).element.per_byte == 1

    has_groups = "group_size" in op.attributes or getattr(op, "group", None)
    return not has_groups and all(map(is_plain, (*op.operands, *op.results)))


def sharing(linear: ir.OpView) -> tuple[ir.Value, Element]:
    """Returns what products must agree in to be one launch."""
    return linear.operands[0], Tensor.of(linear.operands[1]).element


def can_extend(first: Sequence[ir.OpView], second: Sequence[ir.OpView]) -> bool:
    """Returns whether two clusters, of which one or both hold a product, can be one epilogue."""
    together = [*first, *second]
    linears = products(together)
    made = {value for op in together for value in op.results}
    return (
        len(linears) <= MAX_TOGETHER
        and len({(*sharing(op), shape_of(op.result.type)) for op in linears}) == 1
        and all(op in linears or fits_after(op) for op in together)
        and made.isdisjoint(value for op in linears for value in list(op.operands)[:2])
    )


class Cost(NamedTuple):
    """What it costs to compute a row program in each workgroup of the products that read its result."""

    rows: int
    workgroups: int
    extra: int
    """The bytes that they read from the cache on top of what the products alone read."""
    allowed: int
    """The bytes that cost as much as a launch of its own."""

    @property
    def pays(self) -> bool:
        return self.extra <= self.allowed

    def __str__(self) -> str:
        verdict = "recomputed in each workgroup" if self.pays else "launched before the product"
        rows = f"{self.rows} row{'s' * (self.rows != 1)}"
        return (
            f"{verdict}: for {rows}, {self.workgroups} workgroups read {self.extra / (1 << 20):.1f} MiB more "
            f"from the cache, and a launch is worth {self.allowed / (1 << 20):.1f} MiB"
        )


def cost_of(prologue: Collection[ir.OpView], linears: Sequence[ir.OpView], together: int) -> Cost | None:
    """Returns None if a weight's sizes are dynamic. Each workgroup takes `together` of the `linears`."""
    x, weights = Tensor.of(linears[0].operands[0]), [Tensor.of(op.operands[1]) for op in linears]
    if any(None in weight.shape for weight in weights):
        return None
    *leading, length = (size or 1 for size in x.shape)
    rows = math.prod(leading) * (_UNKNOWN_ROWS if None in x.shape else 1)
    workgroups = sum(ceil_div(weight.shape[0] or 0, _TILE_COLUMNS) for weight in weights) // together
    read = {value for op in prologue for value in op.operands} - {
        value for op in prologue for value in op.results
    }
    read = {value for value in read if repeated_number(value) is None}  # A constant is not in memory.
    gains = {value for op in prologue if isinstance(op, ops.Normalization) for value in list(op.operands)[1:]}
    passes = 1 + sum(isinstance(op, _REDUCING) + isinstance(op, ops.LayerNorm) for op in prologue)
    column = sum(
        Tensor.of(value).element.size * (passes if shape == x.shape and value not in gains else 1)
        for value in read
        if (shape := shape_of(value.type))[-1:] == x.shape[-1:]
    )
    extra = workgroups * rows * length * max(column - x.element.size, 0)
    rounds = ceil_div(min(rows, _TILE_ROWS), _ROWS_IN_A_ROUND)
    return Cost(rows, workgroups, extra, _LAUNCH_BYTES // rounds**2)
