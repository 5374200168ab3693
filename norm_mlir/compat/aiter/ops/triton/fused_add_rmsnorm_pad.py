"""AITER's older path for `normalization.fused_add_rmsnorm_pad`, which engines still import."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.normalization.fused_add_rmsnorm_pad import fused_add_rmsnorm_pad

__all__ = ["fused_add_rmsnorm_pad"]


__getattr__ = lacking(__name__)
