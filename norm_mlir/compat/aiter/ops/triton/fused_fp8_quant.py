"""AITER's older path for `quant.fused_fp8_quant`, which engines still import."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.quant.fused_fp8_quant import (
    fused_flatten_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_gated_fp8_group_quant,
    get_fp8_min_max_bounds,
)

__all__ = [
    "fused_flatten_fp8_group_quant",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_gated_fp8_group_quant",
    "get_fp8_min_max_bounds",
]


__getattr__ = lacking(__name__)
