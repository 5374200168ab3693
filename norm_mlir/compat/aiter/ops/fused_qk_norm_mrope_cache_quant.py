"""AITER's QK-norm, rope and cache store for tokens that have three positions, as in Qwen3-VL."""

import torch
from torch import Tensor

from norm_mlir import NormError
from norm_mlir.compat._arguments import heads_of
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in
from norm_mlir.compat.aiter._heads import cache_of, table_of, turn_and_store
from norm_mlir.torch._execution.call import constant


@drop_in
def fused_qk_norm_mrope_3d_cache_pts_quant_shuffle(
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
    mrope_section_: list[int],
    is_interleaved: bool,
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
    gemma_norm: bool = False,
) -> None:
    """PyTorch first gathers each token's angles, since each section of them follows its own position."""
    heads = heads_of("qkv", qkv, num_tokens, (num_heads_q, num_heads_k, num_heads_v), head_size)
    table = table_of(cos_sin, rotary_dim or head_size)
    if len(mrope_section_) != 3 or 2 * sum(mrope_section_) != table.shape[1]:
        raise NormError(f"mrope_section_ must split {table.shape[1] // 2} in three, but is {mrope_section_}")
    if positions.numel() != 3 * num_tokens:
        raise NormError(f"positions must have shape (3, {num_tokens}), but has {tuple(positions.shape)}")
    sections = constant(qkv, _sections, is_interleaved, *mrope_section_)
    turn_and_store(
        heads,
        cache_of(k_cache, v_cache, heads[1], use_shuffle_layout, block_size, x),
        (per_tensor_k_scale, per_tensor_v_scale),
        slot_mapping,
        (q_out, k_out, v_out) if return_kv else (q_out, None, None),
        table=table.gather(0, positions.reshape(3, num_tokens).T[:, sections]),
        positions=torch.arange(num_tokens, device=qkv.device),
        q_weight=qw,
        k_weight=kw,
        eps=eps,
        weight_offset=float(gemma_norm),
        interleaved=not is_neox_style,
    )


def _sections(device: torch.device, is_interleaved: bool, *sizes: int) -> Tensor:
    """Returns which of the three positions each column of the table follows."""
    if is_interleaved:
        owners = [i % 3 if i < 3 * sizes[i % 3] else 0 for i in range(sum(sizes))]
    else:
        owners = [section for section, size in enumerate(sizes) for _ in range(size)]
    return torch.tensor(2 * owners, device=device)


__getattr__ = lacking(__name__)
