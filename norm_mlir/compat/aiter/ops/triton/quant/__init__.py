"""Mirrors `aiter.ops.triton.quant`."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.quant.fused_fp8_quant import (
    fused_flatten_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_gated_fp8_group_quant,
    get_fp8_min_max_bounds,
)
from norm_mlir.compat.aiter.ops.triton.quant.fused_mxfp4_quant import (
    fused_flatten_mxfp4_quant,
    fused_rms_mxfp4_quant,
)
from norm_mlir.compat.aiter.ops.triton.quant.fused_mxfp8_quant import fused_rms_mxfp8_quant

__all__ = [
    "fused_flatten_fp8_group_quant",
    "fused_flatten_mxfp4_quant",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_gated_fp8_group_quant",
    "fused_rms_mxfp4_quant",
    "fused_rms_mxfp8_quant",
    "get_fp8_min_max_bounds",
]


__getattr__ = lacking(__name__)
