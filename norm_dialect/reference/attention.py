"""What `norm.attention` computes, in float64, with a bound on a kernel's error."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from norm_mlir.dialect.reference.interval import Array, Estimate
from norm_mlir.dialect.types import BF16, F16, Element

_PRODUCTS = 2.0**-19
"""The error of a sum of products on a matrix unit, which may truncate, relative to the terms' magnitudes."""
_EXPONENTIAL = 2.0**-21
"""The error of a weight's exponent, relative to the magnitudes of the score and of the largest one."""
_ROUNDING = {BF16: 2.0**-8, F16: 2.0**-11}
"""The relative error of rounding a weight for the second product."""
_SMALLEST_WEIGHT = 2.0**-28
"""A weight below this share of the largest may be lost."""


def attention(
    q: Estimate,
    k: Estimate,
    v: Estimate,
    *modifiers: Mapping[str, Estimate],
    lse_rank: int,
    empty: str = "zeros",
    **options: Any,
) -> list[Estimate]:
    given = {role: tensor.value for modifier in modifiers for role, tensor in modifier.items()}
    *leading, heads, size = q.value.shape
    kv_heads = k.value.shape[2]
    out = np.full((2, *leading, heads, size), np.nan if empty == "nan" else 0.0)
    lse = np.full((2, *leading, heads), -np.inf)
    sinks = np.broadcast_to(given.get("sinks", -np.inf), heads)
    out[:, :, :, sinks > -np.inf], lse[0], lse[1] = 0.0, sinks, _EXPONENTIAL * (1 + np.abs(sinks))
    scales = [np.broadcast_to(given.get(role, 1.0), kv_heads) for role in ("key_scale", "value_scale")]
    # Each array has its values at [0] and their errors at [1].
    queries, *cached = (np.stack(np.broadcast_arrays(each.value, each.error)) for each in (q, k, v))
    for sequence, (batch, rows), places in _sequences(q.value.shape, k.value.shape, given):
        for head in range(heads):
            own = head // (heads // kv_heads)
            keys, values = (each[:, *places, own] * scale[own] for each, scale in zip(cached, scales))
            mask = given.get("mask", np.ones((1, 1, 1, 1), bool))
            mask = mask[sequence % len(mask), head % mask.shape[1], :, : keys.shape[1]]
            found = _head(queries[:, batch, rows, head], keys, values, mask, sinks[head], **options)
            out[:, batch, rows, head], lse[:, batch, rows, head] = found
    if empty == "nan":
        out[0][lse[0] == -np.inf] = np.nan
    results = out, lse if lse_rank == 3 else lse[..., None]
    return [Estimate(value, np.nan_to_num(error, nan=0.0, posinf=0.0)) for value, error in results]


def _sequences(
    q: tuple[int, ...], k: tuple[int, ...], given: Mapping[str, Array]
) -> Iterator[tuple[int, tuple[int, slice], tuple[Array, Array]]]:
    """Yields each sequence's number, where its queries lie in q, and its keys' indices on k's first axes."""
    for sequence in range(len(given["query_starts"]) - 1 if "query_starts" in given else q[0]):
        rows = sequence, slice(None)
        if "query_starts" in given:
            rows = 0, slice(*given["query_starts"][sequence : sequence + 2].clip(0, q[1]))
        if "pages" in given:
            pages = given["pages"][sequence].clip(0, k[0] - 1)[: None if k[0] else 0]
            outer, inner = np.repeat(pages, k[1]), np.tile(np.arange(k[1]), len(pages))
        elif "key_starts" in given:
            inner = np.arange(*given["key_starts"][sequence : sequence + 2].clip(0, k[1]))
            outer = np.zeros_like(inner)
        else:
            outer, inner = np.full(k[1], sequence), np.arange(k[1])
        length = max(int(given["lengths"][sequence]), 0) if "lengths" in given else None
        yield sequence, rows, (outer[:length], inner[:length])


def _head(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    sink: float,
    *,
    element: Element,
    lowest: float,
    scale: float | None = None,
    softcap: float | None = None,
    **band: Any,
) -> tuple[Array, Array]:
    """Returns the result and the log-sum-exp for one head of one sequence, each with its error."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    (q_size, q_error), (k_size, k_error) = np.abs(q), np.abs(k)
    scores = q[0] @ k[0].T * scale
    error = ((_PRODUCTS * q_size + q_error) @ k_size.T + (q_size + q_error) @ k_error.T) * abs(scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    seen = _in_band(*scores.shape, **band) & (mask if mask.dtype == bool else mask != -np.inf)
    if mask.dtype != bool and not band.keys() - {"align"} and (mask > lowest / 2).all(0).any():
        seen &= ~(mask <= lowest)  # It has no weight beside the key that all see, and is not read.
    if mask.dtype != bool:  # A huge entry absorbs the score in f32, and so leaves it no error.
        absorbs = np.abs(mask) > 2.0**26 * (np.abs(scores) + error)
        scores, error = np.where(absorbs, mask, scores + mask), np.where(absorbs, 0, error)
        error = error + np.where(absorbs, 0, _EXPONENTIAL * np.abs(scores))
    scores = np.concatenate([np.where(seen, scores, -np.inf), np.full((len(scores), 1), sink)], 1)
    largest = np.maximum(scores.max(1, keepdims=True), np.finfo(np.float32).min)
    weights = np.exp(scores - largest)
    error = np.pad(error, ((0, 0), (0, 1))) + _EXPONENTIAL * (8 + largest - scores)
    slack = np.where(weights > 0, weights * np.expm1(np.minimum(error, 64)), 0)
    total = weights.sum(1, keepdims=True)
    divisor = np.where(total == 0, 1, total)
    weights, slack, drift = (
        weights[:, :-1] / divisor,
        slack[:, :-1] / divisor,
        slack.sum(1)[:, None] / divisor,
    )
    values, value_error = np.where(np.any(seen, 0)[:, None], v, 0)  # What no query sees is never read.
    rounding = _ROUNDING[element] + 8 * _PRODUCTS
    spread = weights * (rounding + drift) + slack + seen * _SMALLEST_WEIGHT / divisor
    bound = spread @ np.abs(values) + (weights + spread) @ np.abs(value_error)
    lse = largest[:, 0] + np.log(total[:, 0])
    return np.stack([weights @ values, bound]), np.stack([lse, drift[:, 0] + _PRODUCTS * (4 + np.abs(lse))])


def _in_band(
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    ahead: float = np.inf,
    window: float = np.inf,
    align: str = "last",
) -> Array:
    """Returns which keys each query sees by its position alone."""
    distance = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if align == "last" else 0)
    seen: Array = (distance <= (0 if causal else ahead)) & (distance > -window)
    return seen
