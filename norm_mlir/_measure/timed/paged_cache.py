"""Runs the variant that stores keys and values into a paged cache, by our kernel or in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from norm_mlir._measure.timed.operands import Stored, Tensors
from norm_mlir._measure.timed.timing import Call
from norm_mlir._measure.variants import Variant
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.torch._api.heads import KVCache, qk_rope

_PAGE = 16


def with_cache(function: Callable[..., torch.Tensor], operands: Tensors) -> Call:
    """Binds a function that also takes both caches and the slots. The tokens fill pages in random order."""
    k = operands[-1]  # The values have the shape of the keys.
    pages = torch.randperm(ceil_div(len(k), _PAGE), device=k.device)
    slots = (pages[:, None] * _PAGE + torch.arange(_PAGE, device=k.device)).flatten()[: len(k)].clone()
    caches = [k.new_zeros((len(pages), _PAGE, *k.shape[1:])) for _ in range(2)]
    stored = [Stored(cache, slots) for cache in caches]
    return lambda: (function(*operands, *caches, slots), *stored)


def ours(variant: Variant, *tensors: torch.Tensor) -> Any:
    q, q_weight, table, positions, k, k_weight, v, keys, values, slots = tensors
    weights: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": variant.eps}
    cache = KVCache(keys, values)
    return qk_rope(q, k, table, positions[:, 0, 0], **weights, v=v, cache=cache, slots=slots)


def in_pytorch(turn: Callable[..., Tensors], *tensors: torch.Tensor) -> torch.Tensor:
    """Computes the variant with `turn`, which normalises and turns one tensor's heads."""
    q, q_weight, table, positions, k, k_weight, v, keys, values, slots = tensors
    for cache, rows in ((keys, turn(k, k_weight, table, positions)[0]), (values, v)):
        cache[slots // _PAGE, slots % _PAGE] = rows
    return turn(q, q_weight, table, positions)[0]
