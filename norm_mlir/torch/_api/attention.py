"""The public function `attention`."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import FP8, HALVES
from norm_mlir.torch._api.checks import (
    F32_MAX,
    FLOAT_DTYPES,
    check_choice,
    check_count,
    check_number,
    check_tensor,
)
from norm_mlir.torch._api.request import specialized
from norm_mlir.torch._execution.arrays import DTYPES
from norm_mlir.torch._execution.call import Out, Request, call
from norm_mlir.torch._execution.description import Input, describe_attention

_INTEGERS = (torch.int32, torch.int64)
_MODIFIERS = {
    "mask": (torch.bool, *FLOAT_DTYPES),
    **dict.fromkeys(("lengths", "pages", "query_starts", "key_starts"), _INTEGERS),
    "sinks": FLOAT_DTYPES,
    **dict.fromkeys(("key_scale", "value_scale"), (torch.float32,)),
}
"""The optional tensors in the order that the kernel takes them, and the types that each may have."""


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    ahead: int | None = None,
    softcap: float | None = None,
    mask: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    pages: torch.Tensor | None = None,
    query_starts: torch.Tensor | None = None,
    key_starts: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    return_lse: bool = False,
    out: Out = None,
) -> Any:
    """Computes `softmax(scale * q k^T) v` for each head, in f16 or bf16. It has no gradients.

    A sequence's last query stands at its last key. A query that sees no key gives zeros.

    Args:
        q: `(batch, queries, heads, head size)`, with any strides but for the last.
        k, v: `(batch, keys, KV heads, head size)`, in q's type or in fp8.
        window, ahead: A query sees the `window` keys that end at its own, and the `ahead` after it. `causal`
            is an `ahead` of 0.
        softcap: Replaces each score s by `softcap * tanh(s / softcap)`, before the mask.
        mask: Broadcasts to `(batch, heads, queries, keys)`. False hides a key, and a float is added.
        lengths: `(batch,)`: how many keys each sequence has.
        pages: `(batch, most pages)`: each sequence's pages. k and v then start with `(pages, page size)`.
        query_starts, key_starts: `(batch + 1,)`: where each sequence starts in a q, or a k and v, that has
            one axis of tokens in the place of its first two.
        sinks: `(heads,)`: a score that takes part in each softmax and has no value.
        key_scale, value_scale: f32 factors of k and v: one each, or one for each KV head.
        return_lse: Also returns the log-sum-exp of each query's scores, as one f32 for each head.
    """
    check_tensor("q", q, q)
    outs = None if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if outs and len(outs) > 1 and isinstance(outs[1], torch.Tensor):
        outs[1] = outs[1][..., None]
    if query_starts is not None:
        q, outs = q[None], outs and [_with_batch(each) for each in outs]
    if key_starts is not None:
        k, v = _with_batch(k), _with_batch(v)
    if isinstance(mask, torch.Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    tensors = (q, k, v, mask, lengths, pages, query_starts, key_starts, sinks, key_scale, value_scale)
    results = call(_request, (scale, causal, window, ahead, softcap, return_lse), tensors, outs)
    if not return_lse:
        return results if query_starts is None else results[0]
    return (
        (results[0], results[1][..., 0]) if query_starts is None else (results[0][0], results[1][0, ..., 0])
    )


def _with_batch(tensor: Any) -> Any:
    return tensor[None] if isinstance(tensor, torch.Tensor) else tensor


def _request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    scale, causal, window, ahead, softcap, return_lse = map(specialized, options)
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        check_choice(name, flag, (False, True))
    for name, count, least in (("window", window, 1), ("ahead", ahead, 0)):
        if count is not None:
            check_count(name, count, least)
    for name, number, lowest in (("scale", scale, -F32_MAX), ("softcap", softcap, 2.0**-100)):
        if number is not None:
            check_number(name, number, lowest)
    given = dict(zip(("q", "k", "v", *_MODIFIERS), tensors))
    if (given["key_scale"] is None) != (given["value_scale"] is None):
        raise NormError("key_scale and value_scale must be given together")
    inputs = attention_types(
        {role: each for role, each in given.items() if each is not None or role in "qkv"}
    )
    band = {"causal": causal or None, "window": window, "ahead": None if causal else ahead}
    return Request(describe_attention(inputs, return_lse, scale=scale, softcap=softcap, **band))


def attention_types(given: dict[str, Any]) -> tuple[Input, ...]:
    """Checks each tensor by itself, and returns its type, which leaves open every size that may vary."""
    q, inputs = given["q"], []
    for role, tensor in given.items():
        check_tensor(role, tensor, q)
        stored = (q.dtype, *[DTYPES[each] for each in FP8]) if role == "k" else (given["k"].dtype,)
        allowed = _MODIFIERS.get(role, tuple([DTYPES[each] for each in HALVES]) if role == "q" else stored)
        check_choice(f"{role}'s dtype", tensor.dtype, allowed)
        if role in "qkv" and tensor.ndim != 4:
            is_ragged = ("query_starts" if role == "q" else "key_starts") in given
            found = tuple(tensor.shape[is_ragged:])
            raise NormError(f"{role} must have {4 - is_ragged} axes, but has shape {found}")
        fixed = () if role not in "qkv" else (1, 2, 3) if role != "q" and "pages" in given else (2, 3)
        sizes = [
            int(guard_scalar(size)) if axis in fixed else 1 if role == "mask" and size == 1 else None
            for axis, size in enumerate(tensor.shape)
        ]
        inputs.append((role, tuple(sizes), tensor.dtype))
    return tuple(inputs)
