"""What the drop-ins that store into KV caches share."""

from typing import Any

import torch
from torch import Tensor

from norm_mlir.compat._arguments import require
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import KVCache, store_kv
from norm_mlir.torch._execution.call import constant


def store_tokens(k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    """Stores the tokens that have a slot. Engines pad tokens or slots to a captured graph's size."""
    require(key=k, value=v, slot_mapping=slots)
    if (count := min(len(k), len(slots))) != len(k) or count != len(slots):
        k, v, slots = k[:count], v[:count], slots[:count]
    store_kv(k, v, cache, slots)


def as_scale(scale: Tensor | float, x: Tensor) -> Tensor:
    """Returns a scale as a tensor on x's device. One that the host holds is copied there only once."""
    if isinstance(scale, Tensor) and (scale.device == x.device or scale.numel() != 1):
        return scale
    number: Any = float(scale)
    return constant(x, _filled, number)


def _filled(device: torch.device, number: float) -> Tensor:
    return torch.full((), number, dtype=torch.float32, device=device)


def with_scales(cache: KVCache, k_scale: Tensor | float, v_scale: Tensor | float) -> KVCache:
    """Returns the cache with these scales, if it holds 8-bit codes."""
    if cache.keys.dtype == torch.uint8:
        raise NormError("a cache of bytes holds fp4 codes, which are not supported; view an fp8 one as fp8")
    if cache.keys.element_size() != 1:
        return cache
    return cache._replace(key_scale=as_scale(k_scale, cache.keys), value_scale=as_scale(v_scale, cache.keys))


def interleaved_values(values: Tensor, keys: Tensor) -> Tensor:
    """Views each page of `values` in the layout BHNDN that goes with `keys`, whose layout is BHDND."""
    if keys.ndim != 5 or keys.shape[3] % keys.shape[4] or values.numel() != keys.numel():
        found = f"{tuple(keys.shape)} and {tuple(values.shape)}"
        raise NormError(f"shuffled caches need 5 axes, pages of whole runs and one size, but are {found}")
    pages, heads, runs, tokens, run = keys.shape
    return values.view(pages, heads, tokens // run, runs * run, run)
