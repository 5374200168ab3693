"""AITER's Triton rmsnorm that returns new tensors. It normalises the sum before rounding it."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in


@drop_in
def fused_rmsnorm_add(x: Tensor, weight: Tensor, epsilon: float, res1: Tensor | None = None) -> Any:
    """Returns y, or with `res1` y and the sum."""
    return norm.rms_norm(x, weight, epsilon, residual=res1, round_sum=False)


__getattr__ = lacking(__name__)
