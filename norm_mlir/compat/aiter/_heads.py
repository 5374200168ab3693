"""What AITER's QK-norm, rope and cache store has in common with its twin for multimodal positions."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import heads_of
from norm_mlir.compat._caches import interleaved_values, store_tokens, with_scales


def table_of(cos_sin: Tensor, columns: int) -> Tensor:
    if columns < 1 or cos_sin.numel() % columns:
        raise NormError(f"cos_sin must have rows of {columns}, but has shape {tuple(cos_sin.shape)}")
    return cos_sin.view(-1, columns)


def cache_of(keys: Tensor, values: Tensor, k: Tensor, shuffled: bool, page: int, run: int) -> norm.KVCache:
    """Views AITER's caches for the keys `k`. Without pages they have one axis of slots."""
    _, heads, size = k.shape
    if not shuffled:
        return norm.KVCache(keys, values, "NHD" if keys.ndim == 3 else "BNHD")
    if min(page, run) < 1 or size % run or keys.numel() % (heads * size * page):
        wanted = f"pages of {page} tokens of {heads} heads of {size}, in runs of x = {run}"
        raise NormError(f"k_cache must have {wanted}, but has shape {tuple(keys.shape)}")
    keys = keys.view(-1, heads, size // run, page, run)
    return norm.KVCache(keys, interleaved_values(values, keys), "BHDND", "BHNDN")


def turn_and_store(
    qkv: list[Tensor],
    cache: norm.KVCache,
    scales: tuple[Tensor, Tensor],
    slots: Tensor,
    outs: tuple[Tensor, Tensor | None, Tensor | None],
    **options: Any,
) -> None:
    """Runs `qk_rope` with `options`, in one launch unless `outs` also asks for k or v as they are stored."""
    (q, k, v), cache = qkv, with_scales(cache, *scales)
    q_out, k_out, v_out = (
        None if out is None else heads_of(f"{name}_out", out, len(x), (x.shape[1],), x.shape[2])[0]
        for name, out, x in zip("qkv", outs, qkv)
    )
    options["round_before_rope"] = q.dtype
    if k_out is None and v_out is None and len(slots) >= len(k):
        norm.qk_rope(q, k, v=v, cache=cache, slots=slots[: len(k)], out=q_out, **options)
        return
    _, k = norm.qk_rope(q, k, out=(q_out, None), **options)
    store_tokens(k, v, cache, slots)
    for out, x, scale in ((k_out, k, cache.key_scale), (v_out, v, cache.value_scale)):
        if out is not None and out.element_size() == 1:
            norm.quantize(x, out.dtype, scale=scale, out=out)
        elif out is not None:
            out.copy_(x)
