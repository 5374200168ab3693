"""AITER's norms of queries and keys, alone or with rope and the store into a KV cache."""

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._arguments import heads_of, refuse
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in
from norm_mlir.compat.aiter._heads import cache_of, table_of, turn_and_store


@drop_in
def fused_qk_norm_rope_cache_pts_quant_shuffle(
    qkv: Tensor,
    qw: Tensor,
    kw: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    num_tokens: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_size: int,
    is_neox_style: bool,
    eps: float,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    per_tensor_k_scale: Tensor,
    per_tensor_v_scale: Tensor,
    k_out: Tensor | None,
    v_out: Tensor | None,
    return_kv: bool,
    use_shuffle_layout: bool,
    block_size: int,
    x: int,
    rotary_dim: int = 0,
    v_norm: bool = False,
    q_out_fp8: Tensor | None = None,
    per_tensor_q_scale: Tensor | None = None,
    k_out_unquantized: Tensor | None = None,
) -> None:
    """The last four arguments are those of a later AITER, which vLLM 0.36 passes. They must not be set."""
    refuse(v_norm=v_norm, q_out_fp8=q_out_fp8, k_out_unquantized=k_out_unquantized)
    heads = heads_of("qkv", qkv, num_tokens, (num_heads_q, num_heads_k, num_heads_v), head_size)
    turn_and_store(
        heads,
        cache_of(k_cache, v_cache, heads[1], use_shuffle_layout, block_size, x),
        (per_tensor_k_scale, per_tensor_v_scale),
        slot_mapping,
        (q_out, k_out, v_out) if return_kv else (q_out, None, None),
        table=table_of(cos_sin, rotary_dim or head_size),
        positions=positions,
        q_weight=qw,
        k_weight=kw,
        eps=eps,
        interleaved=not is_neox_style,
    )


@drop_in
def _fused_qk_rmsnorm(
    q_out: Tensor | None,
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k_out: Tensor | None,
    k: Tensor,
    k_weight: Tensor,
    k_eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns both norms, from one launch if their epsilons are equal. vLLM calls it by this name."""
    if q_eps != k_eps:
        return norm.rms_norm(q, q_weight, q_eps, out=q_out), norm.rms_norm(k, k_weight, k_eps, out=k_out)
    first, second = norm.qk_norm(q, k, q_weight, k_weight, q_eps, out=(q_out, k_out))
    return first, second


__getattr__ = lacking(__name__)
