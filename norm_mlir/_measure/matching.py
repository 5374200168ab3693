"""Finds the variant that a model's kernel is equivalent to, so that the peers can run it too."""

from dataclasses import replace
from typing import NamedTuple

from norm_mlir._measure.variants import VARIANTS, Variant
from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import body_of
from norm_mlir.dialect.types import Tensor

_ROUNDING_ONLY = {"eps", "round_before_weight", "rounding", "group_size"}
"""The attributes that a peer may ignore and still give nearly our results."""


class VariantMatch(NamedTuple):
    variant: Variant
    order: tuple[int, ...]
    """For each of the kernel's results, its position among the variant's."""


def match_variant(kernel: ir.OpView) -> VariantMatch | None:
    """Returns a match if the kernel is a norm with at most an add before it and a quantiser after it."""
    *body, terminator = body_of(kernel).operations
    if not body or any(not isinstance(op, ops.NormOp) or set(op.attributes) - _ROUNDING_ONLY for op in body):
        return None
    add = body[0] if isinstance(body[0], ops.FusedAdd) else None
    quant = body[-1] if isinstance(body[-1], ops.Quantization) else None
    middle = [op for op in body if op is not add and op is not quant]
    if len(middle) != 1 or not isinstance(norm := middle[0], ops.RMSNorm | ops.LayerNorm):
        return None
    returned = list(terminator.operands)
    variant = Variant(
        "",
        centred=isinstance(norm, ops.LayerNorm),
        add=add is not None,
        post_norm=add is not None and add.results[0] not in returned,
        statistics=len(norm.results) > 1,
        codes=None if quant is None else Tensor.of(quant.results[0]).element,
        static=quant is not None and not isinstance(quant, ops.Quant),
    )
    if isinstance(quant, ops.Quant):
        variant = replace(variant, smooth=len(quant.operands) == 2, group=quant.group or 0, mx=quant.is_mx)
    arguments = [body[0].operands[0], *(operand for op in body for operand in list(op.operands)[1:])]
    totals = [add.results[0]] if add is not None and variant.stores_sum else []
    results = [*([norm.results[0]] if quant is None else quant.results), *totals, *list(norm.results)[1:]]
    fits = (
        arguments == list(kernel.arguments)
        and len(arguments) == len(variant.roles)
        and all(len(Tensor.of(shared).shape) <= 1 for shared in arguments[1 + variant.add :])
        and len(returned) == len(results)
        and set(returned) == set(results)
        and not any(Tensor.of(result).layout for result in results)
        and (variant.centred or not variant.statistics)
    )
    if not fits:
        return None
    listed = next((known for known in VARIANTS.values() if replace(known, name="") == variant), variant)
    return VariantMatch(listed, tuple(map(results.index, returned)))
