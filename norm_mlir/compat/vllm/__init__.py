"""vLLM's ops. Those of `vllm._custom_ops` and `torch.ops._C` are here too, by their bare names."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.vllm import ir
from norm_mlir.compat.vllm._custom_ops import (
    concat_and_cache_mla,
    concat_and_cache_mla_rope_fused,
    fused_add_rms_norm,
    fused_add_rms_norm_static_fp8_quant,
    fused_qk_norm_rope,
    fused_qknorm_rope_cache,
    gelu_and_mul,
    gelu_tanh_and_mul,
    mul_and_silu,
    reshape_and_cache,
    reshape_and_cache_flash,
    rms_norm,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    rms_norm_static_fp8_quant,
    rotary_embedding,
    scaled_fp8_quant,
    scaled_int8_quant,
    silu_and_mul,
    silu_and_mul_per_block_quant,
    silu_and_mul_quant,
    silu_and_mul_with_clamp,
    swigluoai_and_mul,
)

__all__ = [
    "concat_and_cache_mla",
    "concat_and_cache_mla_rope_fused",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "fused_qknorm_rope_cache",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "ir",
    "mul_and_silu",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
    "silu_and_mul_with_clamp",
    "swigluoai_and_mul",
]


__getattr__ = lacking(__name__)
