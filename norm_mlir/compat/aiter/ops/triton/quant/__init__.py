"""Mirrors the norms of `aiter.ops.triton.quant`."""

from norm_mlir.compat.aiter.ops.triton.quant.fused_fp8_quant import (
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
)
from norm_mlir.compat.aiter.ops.triton.quant.fused_mxfp4_quant import fused_rms_mxfp4_quant
from norm_mlir.compat.aiter.ops.triton.quant.fused_mxfp8_quant import fused_rms_mxfp8_quant

__all__ = [
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_mxfp4_quant",
    "fused_rms_mxfp8_quant",
]
