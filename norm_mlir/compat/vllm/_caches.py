"""vLLM's rotary embedding and its stores into KV caches."""

from typing import Any

import torch
from torch import Tensor

from norm_mlir.compat._arguments import heads_of, require
from norm_mlir.compat._caches import as_scale, interleaved_values, store_tokens
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, resolved
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import KVCache, qk_norm, qk_rope, quantize, rope
from norm_mlir.torch._api.checks import check_choice, check_count

_FORMATS = {"fp8": CHIPS_FP8, "fp8_e4m3": CHIPS_FP8, "fp8_e5m2": torch.float8_e5m2}


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Turns `query` and `key` in place, from the column `rope_dim_offset` of each head."""
    require(positions=positions, query=query, cos_sin_cache=cos_sin_cache)
    check_count("head_size", head_size, 1)
    check_count("rope_dim_offset", rope_dim_offset, 0)

    def heads(name: str, x: Tensor) -> Tensor:
        require(**{name: x})
        width = x.shape[positions.ndim :].numel()
        if x.shape[: positions.ndim] != positions.shape or width % head_size:
            wanted = f"heads of {head_size} for each of {tuple(positions.shape)} positions"
            raise NormError(f"{name} must have {wanted}, but has shape {tuple(x.shape)}")
        return x.view(*positions.shape, width // head_size, head_size)[..., rope_dim_offset:]

    if inverse:
        cos, sin = cos_sin_cache[positions.flatten()].chunk(2, -1)
        cos_sin_cache = torch.cat([cos, -sin], -1)
        positions = torch.arange(positions.numel(), device=positions.device).view(positions.shape)
    q = heads("query", query)
    if key is None:
        rope(q, cos_sin_cache, positions, interleaved=not is_neox, out=q)
    else:
        k = heads("key", key)
        qk_rope(q, k, cos_sin_cache, positions, interleaved=not is_neox, out=(q, k))


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    require(key_cache=key_cache, value_cache=value_cache)
    cache = typed(KVCache(key_cache, value_cache), kv_cache_dtype, k_scale, v_scale)
    store_tokens(key, value, cache, slot_mapping)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    require(key_cache=key_cache, value_cache=value_cache)
    values = interleaved_values(value_cache, key_cache) if interleaved_v else value_cache
    cache = KVCache(key_cache, values, "BHDND", "BHNDN" if interleaved_v else "BHDN")
    store_tokens(key, value, typed(cache, kv_cache_dtype, k_scale, v_scale), slot_mapping)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    require(kv_c=kv_c, kv_cache=kv_cache)
    cache = KVCache(kv_cache[..., : kv_c.shape[-1]], kv_cache[..., kv_c.shape[-1] :], "BND")
    factor = None if skip_scale else scale
    store_tokens(kv_c, k_pe, typed(cache, kv_cache_dtype, factor, factor), slot_mapping)


def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    """Turns `q_pe` and `k_pe` in place, and then stores the latent and `k_pe` in a second launch."""
    require(k_pe=k_pe)
    rotary_embedding(positions, q_pe, k_pe, k_pe.shape[-1], cos_sin_cache, is_neox)
    concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, kv_cache_scale)


def fused_qknorm_rope_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    eps: float,
    norm_weight_bias: float = 0.0,
    *,
    q_dtype: torch.dtype | None = None,
    kv_cache_dtype: str = "auto",
    q_scale: float = 1.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q and k, normalised and turned, and v. A second launch stores k and v."""
    require(qkv=qkv, cos_sin_cache=cos_sin_cache, key_cache=key_cache, value_cache=value_cache)
    q, k, v = heads_of("qkv", qkv, len(qkv), (num_q_heads, num_kv_heads, num_kv_heads), head_dim)
    if rotary_dim not in (0, cos_sin_cache.shape[-1]):
        raise NormError(
            f"rotary_dim must be 0 or cos_sin_cache's {cos_sin_cache.shape[-1]}, but is {rotary_dim}"
        )
    norms: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "weight_offset": norm_weight_bias}
    if rotary_dim:
        q, k = qk_rope(q, k, cos_sin_cache, positions, eps=eps, round_before_rope=qkv.dtype, **norms)
    else:
        q, k = qk_norm(q, k, eps=eps, **norms)
    store_tokens(k, v, typed(KVCache(key_cache, value_cache), kv_cache_dtype, k_scale, v_scale), slot_mapping)
    if q_dtype not in (None, qkv.dtype):
        q = quantize(q, q_dtype, scale=as_scale(q_scale, q))
    return q.flatten(1), k.flatten(1), v.flatten(1).contiguous()


def typed(cache: KVCache, kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None) -> KVCache:
    """Gives a cache of bytes the format that vLLM names, and the scales that it then needs."""
    check_choice("kv_cache_dtype", kv_cache_dtype, ("auto", "float16", "bfloat16", *_FORMATS))
    if kv_cache_dtype not in _FORMATS:
        return cache
    if cache.keys.element_size() != 1:
        raise NormError(f"kv_cache_dtype is '{kv_cache_dtype}', but the cache is {cache.keys.dtype}")
    dtype = resolved(_FORMATS[kv_cache_dtype])
    scales = (as_scale(1.0 if each is None else each, cache.keys) for each in (k_scale, v_scale))
    return KVCache(
        cache.keys.view(dtype), cache.values.view(dtype), cache.layout, cache.value_layout, *scales
    )
