"""vLLM's norm ops. Those of `vllm._custom_ops` and `torch.ops._C` are here too, by their bare names."""

from norm_mlir.compat.vllm import ir
from norm_mlir.compat.vllm._custom_ops import (
    fused_add_rms_norm,
    fused_add_rms_norm_static_fp8_quant,
    fused_qk_norm_rope,
    rms_norm,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    rms_norm_static_fp8_quant,
)

__all__ = [
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "ir",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
]
