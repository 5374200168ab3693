"""AITER's older path for `attention.unified_attention`, which engines still import."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.attention.unified_attention import unified_attention

__all__ = ["unified_attention"]


__getattr__ = lacking(__name__)
