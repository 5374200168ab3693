"""Mirrors `vllm._custom_ops`, and adds the ops that vLLM has only under `torch.ops._C`."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.vllm._caches import (
    concat_and_cache_mla,
    concat_and_cache_mla_rope_fused,
    fused_qknorm_rope_cache,
    reshape_and_cache,
    reshape_and_cache_flash,
    rotary_embedding,
)
from norm_mlir.compat.vllm._gating import (
    gelu_and_mul,
    gelu_tanh_and_mul,
    mul_and_silu,
    silu_and_mul,
    silu_and_mul_per_block_quant,
    silu_and_mul_quant,
    silu_and_mul_with_clamp,
    swigluoai_and_mul,
)
from norm_mlir.compat.vllm._norms import (
    fused_add_rms_norm,
    fused_add_rms_norm_static_fp8_quant,
    fused_qk_norm_rope,
    rms_norm,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    rms_norm_static_fp8_quant,
)
from norm_mlir.compat.vllm._quantizers import scaled_fp8_quant, scaled_int8_quant

__all__ = [
    "concat_and_cache_mla",
    "concat_and_cache_mla_rope_fused",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "fused_qknorm_rope_cache",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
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
