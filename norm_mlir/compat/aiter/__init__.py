"""AITER's norm functions, under its own signatures: `from norm_mlir.compat import aiter`."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter import dtypes
from norm_mlir.compat.aiter._enums import QuantType
from norm_mlir.compat.aiter._layernorm import (
    layer_norm,
    layernorm2d_fwd,
    layernorm2d_fwd_with_add,
    layernorm2d_fwd_with_add_smoothquant,
    layernorm2d_fwd_with_smoothquant,
)
from norm_mlir.compat.aiter._rmsnorm import (
    add_rmsnorm,
    fused_add_rms_norm_cu,
    rms_norm,
    rms_norm_cu,
    rmsnorm,
    rmsnorm2d_fwd,
    rmsnorm2d_fwd_with_add,
)
from norm_mlir.compat.aiter._rmsnorm_quant import (
    add_rmsnorm_quant,
    rmsnorm2d_fwd_with_add_dynamicquant,
    rmsnorm2d_fwd_with_add_smoothquant,
    rmsnorm2d_fwd_with_dynamicquant,
    rmsnorm2d_fwd_with_smoothquant,
    rmsnorm_quant,
)
from norm_mlir.compat.aiter.ops.fused_qk_norm_mrope_cache_quant import (
    fused_qk_norm_mrope_3d_cache_pts_quant_shuffle,
)
from norm_mlir.compat.aiter.ops.fused_qk_norm_rope_cache_quant import (
    fused_qk_norm_rope_cache_pts_quant_shuffle,
)
from norm_mlir.compat.aiter.ops.fused_qk_rmsnorm_group_quant import (
    fused_qk_rmsnorm,
    fused_qk_rmsnorm_group_quant,
    fused_qk_rmsnorm_per_token_quant,
)

__all__ = [
    "QuantType",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "dtypes",
    "fused_add_rms_norm_cu",
    "fused_qk_norm_mrope_3d_cache_pts_quant_shuffle",
    "fused_qk_norm_rope_cache_pts_quant_shuffle",
    "fused_qk_rmsnorm",
    "fused_qk_rmsnorm_group_quant",
    "fused_qk_rmsnorm_per_token_quant",
    "layer_norm",
    "layernorm2d_fwd",
    "layernorm2d_fwd_with_add",
    "layernorm2d_fwd_with_add_smoothquant",
    "layernorm2d_fwd_with_smoothquant",
    "rms_norm",
    "rms_norm_cu",
    "rmsnorm",
    "rmsnorm2d_fwd",
    "rmsnorm2d_fwd_with_add",
    "rmsnorm2d_fwd_with_add_dynamicquant",
    "rmsnorm2d_fwd_with_add_smoothquant",
    "rmsnorm2d_fwd_with_dynamicquant",
    "rmsnorm2d_fwd_with_smoothquant",
    "rmsnorm_quant",
]


__getattr__ = lacking(__name__)
