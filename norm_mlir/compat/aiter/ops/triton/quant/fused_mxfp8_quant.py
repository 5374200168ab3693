"""AITER's Triton rmsnorm to MXFP8."""

import torch
from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._arguments import require_whole_groups
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._scales import row_major


@drop_in
def fused_rms_mxfp8_quant(
    x: Tensor, weight: Tensor, eps: float, y: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes, by default OCP e4m3 on every chip, and their scales as bytes."""
    require_whole_groups(x, 32)
    groups = matrix_shape(x)[1] // 32
    quant = norm.Quant(torch.float8_e4m3fn if y is None else y.dtype, mx=True, scale_rule="even")
    outs = (y, None if scale is None else row_major(scale, x, groups, mx=True))
    q, scales = norm.rms_norm(x, weight, eps, quant=quant, out=outs)
    return q, scales.view(torch.uint8) if scale is None else scale


__getattr__ = lacking(__name__)
