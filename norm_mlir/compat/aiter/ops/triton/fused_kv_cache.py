"""AITER's older path for `fusions.fused_kv_cache`, which engines still import."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter.ops.triton.fusions.fused_kv_cache import (
    fused_qk_rope_cat_and_cache_mla,
    fused_qk_rope_reshape_and_cache,
)

__all__ = ["fused_qk_rope_cat_and_cache_mla", "fused_qk_rope_reshape_and_cache"]


__getattr__ = lacking(__name__)
