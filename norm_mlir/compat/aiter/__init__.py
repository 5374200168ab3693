"""AITER's norm functions, under its own signatures: `from norm_mlir.compat import aiter`."""

from norm_mlir.compat.aiter import dtypes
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

__all__ = [
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "dtypes",
    "fused_add_rms_norm_cu",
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
