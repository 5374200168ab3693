"""FlashInfer's norm functions: in `.norm` and, as in FlashInfer, at the top level too."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.flashinfer.norm import (
    add_rmsnorm_fp4quant,
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    fused_rmsnorm_silu,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    layernorm_quant,
    rmsnorm,
    rmsnorm_fp4quant,
    rmsnorm_quant,
)

__all__ = [
    "add_rmsnorm_fp4quant",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_rmsnorm_silu",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_quant",
]


__getattr__ = lacking(__name__)
