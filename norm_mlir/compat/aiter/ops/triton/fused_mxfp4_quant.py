"""AITER's older path for `quant.fused_mxfp4_quant`, which engines still import."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.quant.fused_mxfp4_quant import (
    fused_flatten_mxfp4_quant,
    fused_rms_mxfp4_quant,
)

__all__ = ["fused_flatten_mxfp4_quant", "fused_rms_mxfp4_quant"]


__getattr__ = lacking(__name__)
