"""The forward functions of flash-attn 2, under its signatures.

There is no dropout, ALiBi or left padding, and a head size must be a multiple of 16.
"""

import operator
from typing import Any

import torch

from norm_mlir.compat._arguments import require
from norm_mlir.compat._lacking import lacking
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import KVCache, attention, qk_rope, rope, store_kv

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, the probabilities are an empty tensor, as they are in flash-attn."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    found = attention(q, k, v, **options, return_lse=bool(return_attn_probs))
    return (*_heads_first(*found), q.new_empty(0)) if return_attn_probs else found


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    require(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is None:
        options["key_starts"] = cu_seqlens_k
    else:
        options |= {"pages": block_table, "lengths": cu_seqlens_k.diff()}
    found = attention(q, k, v, query_starts=cu_seqlens_q, **options, return_lse=bool(return_attn_probs))
    return (*_heads_first(*found), q.new_empty(0)) if return_attn_probs else found


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`num_splits` is a hint that is not followed. A tuning file's `split_keys` fixes the splits."""
    require(q=q, k_cache=k_cache, v_cache=v_cache)
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if cache_leftpad is not None:
        raise NormError("cache_leftpad is not supported, so it must be None")
    if q.ndim != 4 or k_cache.ndim != 4:
        raise NormError(f"q and k_cache must have 4 axes, but have {q.ndim} and {k_cache.ndim}")
    lengths, pages = cache_seqlens, block_table
    if isinstance(lengths, int):
        lengths = torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)
    if cache_batch_idx is not None:
        require(cache_batch_idx=cache_batch_idx)
        if block_table is not None:
            raise NormError("cache_batch_idx cannot be combined with block_table")
        pages = cache_batch_idx[:, None]
    angles = None if rotary_cos is None and rotary_sin is None else (rotary_cos, rotary_sin)
    if k is not None or v is not None or angles:
        moves = bool(causal) or tuple(window_size) != (-1, -1)
        q, lengths = _append(
            q, k, v, KVCache(k_cache, v_cache), lengths, pages, angles, rotary_interleaved, moves
        )
    if pages is None:  # A cache may have room for more sequences than there are.
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    found = attention(
        q, k_cache, v_cache, lengths=lengths, pages=pages, **options, return_lse=bool(return_softmax_lse)
    )
    return _heads_first(*found) if return_softmax_lse else found


def _options(
    dropout: float, scale: Any, causal: bool, window: Any, softcap: float, slopes: Any
) -> dict[str, Any]:
    if dropout != 0:
        raise NormError(f"dropout is not supported, so dropout_p must be 0, but is {dropout!r}")
    if slopes is not None:
        raise NormError("ALiBi is not supported, so alibi_slopes must be None")
    try:
        left, right = map(operator.index, window)
    except (TypeError, ValueError):
        raise NormError(f"window_size must be two whole numbers, but is {window!r}") from None
    band = {"window": left + 1 if left >= 0 else None, "ahead": right if right >= 0 else None}
    return {"scale": scale, "causal": bool(causal), "softcap": softcap or None, **band}


def _heads_first(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return out, lse.transpose(-1, -2).contiguous()


def _append(
    q: torch.Tensor,
    k: Any,
    v: Any,
    cache: KVCache,
    lengths: Any,
    pages: torch.Tensor | None,
    angles: tuple[Any, Any] | None,
    interleaved: bool,
    moves: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stores k and v behind each sequence's keys. Returns q, turned if there are angles, and the new lengths.

    Unless the queries' position `moves`, they all stand at the first new key.
    """
    require(k=k, v=v, cache_seqlens=lengths)
    (batch, queries), size = q.shape[:2], cache.keys.shape[1]
    if k.ndim != 4 or k.shape != v.shape or k.shape[0] != batch or lengths.shape != (batch,):
        found = f"{tuple(k.shape)}, {tuple(v.shape)} and {tuple(lengths.shape)}"
        raise NormError(f"k, v and cache_seqlens must have q's batch of {batch}, but have the shapes {found}")
    pages = torch.arange(batch, device=q.device)[:, None] if pages is None else pages
    require(block_table=pages)
    if pages.ndim != 2 or len(pages) != batch or not pages.shape[1]:
        raise NormError(
            f"block_table must have a row of pages for each of {batch}, but is {tuple(pages.shape)}"
        )
    count = max(queries, k.shape[1])
    places = lengths[:, None] + torch.arange(count, device=q.device)
    numbers = places[:, : k.shape[1]] // size
    page = pages.gather(1, own := numbers.clamp(0, pages.shape[1] - 1))
    slots = torch.where(own == numbers, page.long() * size + places[:, : k.shape[1]] % size, -1).flatten()
    keys, values, grown = k.flatten(0, 1), v.flatten(0, 1), lengths + k.shape[1]
    if angles is None:
        store_kv(keys, values, cache, slots)
        return q, grown
    require(rotary_cos=angles[0], rotary_sin=angles[1])
    if angles[0].ndim != 2 or angles[0].shape != angles[1].shape or not len(angles[0]):
        found = " and ".join(str(tuple(each.shape)) for each in angles)
        raise NormError(f"rotary_cos and rotary_sin must be two matrices of one shape, but are {found}")
    # Only the rows in use are joined into a table, whose row i * count + j is for token j of sequence i.
    table = torch.cat([each[places.flatten().clamp(0, len(each) - 1)] for each in angles], 1)
    rows, style = torch.arange(batch * count, device=q.device).view(batch, count), bool(interleaved)
    if queries == k.shape[1] and (moves or queries == 1):
        stores: dict[str, Any] = {"v": values, "cache": cache, "slots": slots}
        turned = qk_rope(q.flatten(0, 1), keys, table, rows.flatten(), interleaved=style, **stores)
        return turned.view(q.shape), grown
    store_kv(rope(k, table, rows[:, : k.shape[1]], interleaved=style).flatten(0, 1), values, cache, slots)
    positions = rows[:, :queries] if moves else rows[:, :1].expand(batch, queries)
    return rope(q, table, positions, interleaved=style), grown


__getattr__ = lacking(__name__)
