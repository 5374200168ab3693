"""The kernel that gives a norm's gradients."""

import functools
from collections.abc import Sequence

import torch

from norm_mlir.dialect import ops
from norm_mlir.dialect.types import F32, Tensor
from norm_mlir.torch._api.builder import Builder, Input
from norm_mlir.torch._execution.arrays import ELEMENT_OF


@functools.lru_cache(maxsize=1024)
def backward_variant(
    inputs: tuple[Input, ...],
    weight_offset: float,
    round_before_weight: torch.dtype | None,
    dx_dtypes: Sequence[torch.dtype],
    sums: Sequence[str],
) -> str:
    """Returns dx in each of `dx_dtypes`, and then the gradient of each of `sums`, "weight" or "bias".

    A "residual" is added to x in f32 first, and "dtotal", the gradient of the stored sum, to dx last.
    """
    kernel = Builder(inputs)
    given, weight = kernel.given, kernel.given.get("weight")
    x = kernel.apply(ops.FusedAdd, 0, given["residual"]) if "residual" in given else 0
    elements = [ELEMENT_OF[dtype] for dtype in dx_dtypes]
    stored = elements[0] if len(elements) == 1 else F32
    is_added = bool(elements) and "dtotal" in given
    summed = [] if weight is None or not sums else [kernel.types[weight]] * (1 + ("bias" in sums))
    dx, *totals = kernel.append(
        ops.LayerNormBackward if "mean" in given else ops.RMSNormBackward,
        [given["dy"], x, given.get("mean"), given["rstd"], weight],
        [Tensor(kernel.rows, F32 if is_added else stored), *summed],
        weight_offset=weight_offset or None,
        round_before_weight=round_before_weight and ELEMENT_OF[round_before_weight],
    )
    if is_added:
        dx = kernel.apply(ops.FusedAdd, dx, given["dtotal"], element=stored)
    returned = [total for role, total in zip(("weight", "bias"), totals) if role in sums]
    return kernel.text([*(kernel.converted(dx, element) for element in elements), *returned])
