"""AITER's Triton gated activation to fp8."""

from typing import Any, Literal

import torch
from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, floored, resolved


@drop_in
def act_mul_and_fp8_group_quant(
    x: Tensor,
    activation: Literal["silu", "gelu", "gelu_tanh"],
    group_size: int,
    dtype_quant: torch.dtype = CHIPS_FP8,
) -> Any:
    """Returns the codes and scales of the activation of x's first half, times its second half."""
    return norm.gated_activation(
        x, activation=activation, quant=floored(resolved(dtype_quant), group_size=group_size)
    )


__getattr__ = lacking(__name__)
