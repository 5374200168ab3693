"""AITER's Triton ropes that also fill a KV cache. Here the store is a second launch."""

from typing import Any

import torch
from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._caches import as_scale, store_tokens, with_scales
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in

_LANES = 16
"""How many tokens of a shuffled MLA page lie between two runs of one token."""


@drop_in
def fused_qk_rope_reshape_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Any,
    v_scale: Any,
    is_neox: bool,
    flash_layout: bool,
    apply_scale: bool = True,
    offs: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    output_zeros: bool = True,
    zeros_out: Tensor | None = None,
    upcast_operand: bool = False,
) -> tuple[Tensor, ...]:
    """Returns q and k turned, both caches, and unless `output_zeros` is off, zeros of q's shape."""
    layouts = ("BNHD", None) if flash_layout else ("BHDND", "BHNDN" if value_cache.ndim == 5 else "BHDN")
    cache = with_scales(
        norm.KVCache(key_cache, value_cache, *layouts), *_scales(apply_scale, k_scale, v_scale)
    )
    table, positions = _angles(cos, sin, pos if offs is None else pos + offs, q)
    turned = norm.qk_rope(q, k, table, positions, interleaved=not is_neox, out=(q_out, k_out))
    store_tokens(turned[1], v, cache, slot_mapping)
    zeros = [zeros_out.zero_()] if zeros_out is not None else [q.new_zeros(q.shape)] if output_zeros else []
    return *turned, key_cache, value_cache, *zeros


@drop_in
def fused_qk_rope_cat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Any,
    is_neox: bool,
    num_decode_toks_for_zeros: int = 0,
    apply_scale: bool = True,
    q_out: Tensor | None = None,
    decode_q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    q_out_dtype: torch.dtype | None = None,
    shuffled_kv_cache: bool = False,
    upcast_operand: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the joined queries, the first tokens' turned `q_pe`, the turned `k_pe`, and zeros."""
    latent, decoded = q_nope.shape[-1], num_decode_toks_for_zeros
    cache = _latent_cache(kv_cache, latent, shuffled_kv_cache)
    cache = with_scales(cache, *_scales(apply_scale, k_scale, k_scale))
    table, positions = _angles(cos, sin, pos[: len(k_pe)], q_pe)
    if len(q_pe) == len(k_pe):
        q_pe, k_pe = norm.qk_rope(q_pe, k_pe, table, positions, interleaved=not is_neox, out=(None, k_pe_out))
    else:  # The tokens of prefills follow, which have keys and no queries.
        q_pe = norm.rope(q_pe, table, positions[: len(q_pe)], interleaved=not is_neox)
        k_pe = norm.rope(k_pe, table, positions, interleaved=not is_neox, out=k_pe_out)
    store_tokens(k_nope, k_pe, cache, slot_mapping)
    if q_out is None:
        q_out = q_nope.new_empty((*q_nope.shape[:-1], latent + q_pe.shape[-1]), dtype=q_out_dtype)
    for part, out in ((q_nope, q_out[..., :latent]), (q_pe, q_out[..., latent:])):
        if out.element_size() == 1:
            norm.quantize(part, out.dtype, scale=as_scale(1.0, part), out=out)
        else:
            out.copy_(part)
    decode_q_pe = q_pe[:decoded] if decode_q_pe_out is None else decode_q_pe_out.copy_(q_pe[:decoded])
    return q_out, decode_q_pe, k_pe, q_nope.new_zeros((decoded, *q_nope.shape[1:]))


def _scales(are_applied: bool, k_scale: Any, v_scale: Any) -> tuple[Any, Any]:
    return (k_scale, v_scale) if are_applied else (1.0, 1.0)


def _angles(cos: Tensor, sin: Tensor, positions: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one table of cosines and sines, and each token's row in it."""
    half = q.shape[-1] // 2
    if cos.shape != sin.shape or cos.shape[-1] != half or cos.numel() != len(cos) * half:
        found = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise NormError(
            f"cos and sin must have {half} columns, one for each pair, but have the shapes {found}"
        )
    cos, sin, positions = cos.view(-1, half), sin.view(-1, half), positions.flatten()
    is_one_table = (
        not torch.compiler.is_compiling()
        and cos.untyped_storage() is sin.untyped_storage()
        and cos.stride() == sin.stride() == (2 * half, 1)
        and sin.storage_offset() == cos.storage_offset() + half
    )
    if is_one_table:  # As in vLLM, which splits its own.
        return cos.as_strided((len(cos), 2 * half), cos.stride()), positions
    return torch.cat([cos[positions], sin[positions]], 1), torch.arange(len(positions), device=q.device)


def _latent_cache(cache: Tensor, latent: int, is_shuffled: bool) -> norm.KVCache:
    """Splits MLA's cache in two. A shuffled page holds all its latents first, and then the rope columns."""
    if not is_shuffled:
        return norm.KVCache(cache[..., :latent], cache[..., latent:], "NHD")
    if cache.ndim != 4 or cache.shape[2] % _LANES:
        raise NormError(
            f"a shuffled kv_cache needs pages of {_LANES} n tokens, but has shape {tuple(cache.shape)}"
        )
    pages, heads, tokens, _ = cache.shape
    flat, shape = (
        cache.view(pages, heads, -1),
        (pages, heads, tokens // _LANES, -1, _LANES, 16 // cache.element_size()),
    )
    return norm.KVCache(
        flat[..., : tokens * latent].view(shape), flat[..., tokens * latent :].view(shape), "BHNDND"
    )


__getattr__ = lacking(__name__)
