"""Makes random inputs that fit together for attention and its modifiers."""

from collections.abc import Mapping

import numpy as np

from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import I1, Tensor

_AXES = {
    "q": ("batch", "queries", "heads", "size"),
    **dict.fromkeys("kv", ("batch", "keys", "kv_heads", "size")),
    "mask": ("batch", "heads", "queries", "keys"),
    "lengths": ("batch",),
    "pages": ("batch", "width"),
    **dict.fromkeys(("query_starts", "key_starts"), ("starts",)),
    "sinks": ("heads",),
    **dict.fromkeys(("key_scale", "value_scale"), ("kv_heads",)),
}
"""The name of each axis of each operand."""
_DEFAULTS = {"batch": 2, "queries": 1, "keys": 256, "size": 128}


def attention_shapes(types: Mapping[str, Tensor], wanted: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Returns each operand's shape. A dynamic size comes from another operand, or else from `wanted`."""
    axes, fixed = {role: _AXES[role] for role in types if role in _AXES}, dict[str, int]()
    if "query_starts" in types:
        axes["q"] = ("one", "all_queries", *axes["q"][2:])
    for role, outer in (("pages", ("pages", "page")), ("key_starts", ("one", "all_keys"))):
        axes |= dict.fromkeys("kv", (*outer, *axes["k"][2:])) if role in types else {}
    for role, names in axes.items():
        broadcasts = role == "mask" or role.endswith("scale")
        fixed |= {
            name: n
            for name, n in zip(names, types[role].shape)
            if n is not None and (n != 1 or not broadcasts)
        }
    if "starts" in fixed:
        fixed["batch"] = fixed["starts"] - 1
    sizes = {**_DEFAULTS, **wanted, **fixed}
    sizes.setdefault("heads", sizes.setdefault("kv_heads", 1) * 4)
    batch, page = sizes["batch"], sizes.get("page", 1)
    if "pages" in types:
        sizes["keys"] = sizes.setdefault("width", ceil_div(sizes["keys"], page)) * page
    totals = {"all_queries": batch * sizes["queries"], "all_keys": batch * sizes["keys"]}
    sizes = {"one": 1, "starts": batch + 1, "pages": batch * sizes["keys"] // page, **totals, **sizes}
    return {
        role: tuple(sizes[name] if n is None else n for name, n in zip(names, types[role].shape))
        for role, names in axes.items()
    }


def attention_inputs(types: Mapping[str, Tensor], wanted: Mapping[str, int], seed: int) -> dict[str, Array]:
    """Returns each operand. The sequences are equally long and have all their keys, in shuffled pages."""
    generator, shapes = np.random.default_rng(seed), attention_shapes(types, wanted)

    def values(role: str, shape: tuple[int, ...]) -> Array:
        if role == "lengths":
            return np.full(shape, shapes["k"][1] * shapes.get("pages", (1, 1))[1])
        if role == "pages":
            return np.resize(generator.permutation(max(shapes["k"][0], 1)), shape)
        if role.endswith("starts"):
            return np.linspace(0, shapes[role[0]][1], shape[0])
        normal = np.asarray(generator.standard_normal(shape, np.float32))
        return normal > -1 if types[role].element is I1 else np.exp(normal / 4) if "scale" in role else normal

    return {
        role: np.asarray(values(role, shape)).astype(types[role].element.dtype)
        for role, shape in shapes.items()
    }
