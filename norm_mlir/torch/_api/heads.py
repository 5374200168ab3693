"""The public functions that take a layer's queries, keys and values in one launch, and the KV cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import STORED
from norm_mlir.torch._api.checks import F32_MAX, FLOAT_DTYPES, check_choice, check_number, check_tensor
from norm_mlir.torch._api.rope import rope_inputs, rope_style
from norm_mlir.torch._execution.arrays import DTYPES
from norm_mlir.torch._execution.call import Request, call
from norm_mlir.torch._execution.description import Input, describe_layer, joined

_CODES = tuple(DTYPES[element] for element in STORED if element.size == 1)
_ROLES = ("x", "weight", "table", "positions", "scale", "cache", "slots")
"""The tensors of one part, which is the queries, the keys or the values."""


class KVCache(NamedTuple):
    """A layer's cache of keys and values, with any strides.

    A layout names a tensor's axes: B for the page, N for the place in it, H for the head and D for the
    column. A letter that stands twice is split over two axes, the outer one first. A cache of 8-bit codes
    needs a scale, which is one f32 that divides each element.
    """

    keys: torch.Tensor
    values: torch.Tensor
    layout: str = "BNHD"
    value_layout: str | None = None
    """The layout of `values`, if it is not that of `keys`."""
    key_scale: torch.Tensor | None = None
    value_scale: torch.Tensor | None = None


class _Options(NamedTuple):
    names: str
    """A letter for each part."""
    eps: float | None = None
    weight_offset: float = 0.0
    round_before_weight: torch.dtype | None = None
    round_before_rope: torch.dtype | None = None
    interleaved: bool = False


def qk_norm(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    *,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    out: Sequence[torch.Tensor | None] | None = None,
) -> Any:
    """Applies RMSNorm to two tensors in one launch. Their shapes, the row lengths too, may differ."""
    check_tensor("q", q, q)
    check_tensor("q_weight", q_weight, q)
    check_tensor("k_weight", k_weight, q)
    options = _Options("qk", eps, weight_offset, round_before_weight)
    return _run(options, [{"x": q, "weight": q_weight}, {"x": k, "weight": k_weight}], out)


def qk_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    table: torch.Tensor,
    positions: torch.Tensor,
    *,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    round_before_rope: torch.dtype | None = None,
    interleaved: bool = False,
    v: torch.Tensor | None = None,
    cache: KVCache | None = None,
    slots: torch.Tensor | None = None,
    out: Any = None,
) -> Any:
    """Applies rotary embedding to queries and keys in one launch, each after an RMSNorm if it has a weight.

    It returns both. Given `v`, `cache` and `slots`, it returns only the queries, and the same launch stores
    the keys and values as `store_kv` does. See `qk_norm_rope` for the other arguments.
    """
    check_tensor("q", q, q)
    check_tensor("table", table, q)
    check_tensor("positions", positions, q)
    angles = {"table": table, "positions": positions[..., None, None]}
    parts = [{"x": q, "weight": q_weight, **angles}, {"x": k, "weight": k_weight, **angles}]
    settings = eps, weight_offset, round_before_weight, round_before_rope, interleaved
    if v is None and cache is None and slots is None:
        return _run(_Options("qk", *settings), parts, out)
    keys, values = _stores(k, v, cache, slots)
    outs = (out, keys["cache"], values["cache"])
    return _run(_Options("qkv", *settings), [parts[0], {**parts[1], **keys}, values], outs)[0]


def store_kv(k: torch.Tensor, v: torch.Tensor, cache: KVCache, slots: torch.Tensor) -> None:
    """Writes each token's keys and values into the cache in one launch.

    Args:
        k, v: `(tokens, heads, head size)`, or `(tokens, size)` for a layout with no H.
        slots: `(tokens,)`, int32 or int64: `page * page size + place`. A token whose slot is negative, or
            past the cache's end, is skipped.
    """
    keys, values = _stores(k, v, cache, slots)
    _run(_Options("kv"), [keys, values], (keys["cache"], values["cache"]))


def _stores(k: Any, v: Any, cache: Any, slots: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(cache, KVCache):
        raise NormError(f"cache must be a KVCache, but is {type(cache).__name__}")
    check_tensor("k", k, k)
    for name, tensor in (
        ("v", v),
        ("slots", slots),
        ("cache.keys", cache.keys),
        ("cache.values", cache.values),
    ):
        check_tensor(name, tensor, k)

    def part(name: str, x: torch.Tensor, stored: torch.Tensor, layout: str, scale: Any) -> dict[str, Any]:
        view = _by_slot(name, stored, layout, x)
        return {"x": x, "scale": scale, "cache": view, "slots": slots[(..., *[None] * (x.ndim - 1))]}

    return (
        part("keys", k, cache.keys, cache.layout, cache.key_scale),
        part("values", v, cache.values, cache.value_layout or cache.layout, cache.value_scale),
    )


def _by_slot(name: str, cache: torch.Tensor, layout: str, x: torch.Tensor) -> torch.Tensor:
    """Returns the view of a cache that `norm.store` takes: the slots, then the head, then a row's runs."""
    if not isinstance(layout, str) or len(layout) != cache.ndim or any(each not in "BNHD" for each in layout):
        wanted = f"one of B, N, H and D for each of its {cache.ndim} axes"
        raise NormError(f"the layout of cache.{name} must have {wanted}, but is {layout!r}")
    splits = layout.count("D")
    if "N" not in layout or not (splits == 1 or (splits == 2 and layout[-1] == "D")):
        raise NormError(f"a layout needs an N, and one D or a second as its last letter, but is {layout!r}")
    if layout.count("H") != x.ndim - 2:
        axes = "tokens, heads and columns" if "H" in layout else "tokens and columns"
        raise NormError(
            f"for the layout {layout}, {name[0]} must have {axes}, but has shape {tuple(x.shape)}"
        )
    view = cache.permute([axis for letter in "BNHD" for axis in range(cache.ndim) if layout[axis] == letter])
    columns = view.shape[-1] * (view.shape[-2] if splits == 2 else 1)
    if columns != x.shape[-1] or view.shape[-splits - x.ndim + 2 : -splits] != x.shape[1:-1]:
        found = f"shape {tuple(cache.shape)} in the layout {layout}"
        raise NormError(f"cache.{name} has {found}, which does not hold {name} of shape {tuple(x.shape[1:])}")
    if splits == 2:
        return view.squeeze(-2) if view.shape[-2] == 1 else view
    return view if layout[-1] == "D" else view[..., None]


def _run(options: _Options, parts: Sequence[Mapping[str, Any]], out: Any) -> Any:
    return call(_request, tuple(options), tuple([part.get(role) for part in parts for role in _ROLES]), out)


def _request(values: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    options, texts, sources, first = _Options(*values), [], [], 0
    if options.names != "kv":
        check_number("eps", options.eps, 0)
    check_number("weight_offset", options.weight_offset, -F32_MAX)
    for name in ("round_before_weight", "round_before_rope"):
        check_choice(name, getattr(options, name), (None, *FLOAT_DTYPES))
    for number, name in enumerate(options.names):
        own = zip(_ROLES, tensors[number * len(_ROLES) :])
        given = {role: tensor for role, tensor in own if tensor is not None or role == "x"}
        for role, tensor in given.items():
            check_tensor(name if role == "x" else f"{name}'s {role}", tensor, tensors[0])
        texts.append(_describe(name, given, options))
        sources.append(first + (list(given).index("cache") if "cache" in given else 0))
        first += len(given)
    return Request(joined(tuple(texts)), sources=tuple(sources))


def _describe(name: str, given: Mapping[str, torch.Tensor], options: _Options) -> str:
    """Checks one part, and returns its kernel."""
    x, layer = given["x"], {}
    check_choice(f"{name}'s dtype", x.dtype, FLOAT_DTYPES)
    if x.ndim < 1 + ("table" in given) or not x.shape[-1]:
        raise NormError(f"{name} has too few axes, or rows of no elements: its shape is {tuple(x.shape)}")
    row = (int(guard_scalar(x.shape[-1])),)
    inputs: list[Input] = [("x", (*[None] * (x.ndim - 1), *row), x.dtype)]
    if (weight := given.get("weight")) is not None:
        check_choice(f"{name}_weight's dtype", weight.dtype, FLOAT_DTYPES)
        if weight.shape != row:
            raise NormError(f"{name}_weight must have shape {row}, but has {tuple(weight.shape)}")
        inputs.append(("weight", row, weight.dtype))
        layer = {
            "eps": guard_scalar(options.eps or 0.0),
            "weight_offset": guard_scalar(options.weight_offset),
            "round_before_weight": options.round_before_weight,
            "dtype": options.round_before_rope,
        }
    if "table" in given:
        inputs += rope_inputs(x, given["table"], given["positions"])[1:]
    rope = rope_style(options.interleaved) if "table" in given else None
    stored, quant = _cache_inputs(name, given) if "cache" in given else ([], ())
    norm = None if weight is None else "rmsnorm"
    text: str = describe_layer((*inputs, *stored), norm=norm, rope=rope, quant=quant, **layer)
    return text


def _cache_inputs(name: str, given: Mapping[str, torch.Tensor]) -> tuple[list[Input], tuple[Any, ...]]:
    """Checks a part's cache, slots and scale. Returns their types, and the quantiser that the cache needs."""
    x, cache, slots, scale = given["x"], given["cache"], given["slots"], given.get("scale")
    check_choice("slots' dtype", slots.dtype, (torch.int32, torch.int64))
    if slots.ndim != x.ndim or slots.shape[0] != x.shape[0]:
        shape = tuple(slots.shape[: slots.ndim + 1 - x.ndim])
        raise NormError(f"slots must have shape ({x.shape[0]},) to match {name}, but has {shape}")
    allowed = FLOAT_DTYPES if scale is None else _CODES
    check_choice(f"with {'no' if scale is None else 'a'} scale, {name}'s cache", cache.dtype, allowed)
    row = cache.shape[-1:] if cache.shape[-1] == x.shape[-1] else cache.shape[-2:]
    sizes = (*[None] * (cache.ndim - len(row)), *[int(guard_scalar(size)) for size in row])
    inputs: list[Input] = [("cache", sizes, cache.dtype), ("slots", (None, *[1] * (x.ndim - 1)), slots.dtype)]
    if scale is None:
        return inputs, ()
    if scale.dtype != torch.float32 or scale.numel() != 1 or scale.ndim > 1:
        found = f"{scale.dtype} of shape {tuple(scale.shape)}"
        raise NormError(f"{name}'s scale must be one torch.float32, but is {found}")
    return [("scale", (1,) * scale.ndim, scale.dtype), *inputs], (("dtype", cache.dtype),)
