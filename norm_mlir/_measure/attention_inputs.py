"""Makes random inputs that fit together for attention and its modifiers."""

import math
from collections.abc import Mapping

import numpy as np

from norm_mlir.dialect.attention_sizes import most_keys
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.ops import Attention
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.rewriting import walk
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import I1, Element, Tensor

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


def attention_input(
    role: str, element: Element, shapes: Mapping[str, tuple[int, ...]], generator: np.random.Generator
) -> Array:
    """Returns one operand's values. The sequences are equally long, and each has its own pages, shuffled."""
    shape = shapes[role]
    if role == "lengths":
        return np.full(shape, most_keys(shapes))
    if role == "pages":
        return generator.permuted(np.arange(math.prod(shape)).reshape(shape) % max(shapes["k"][0], 1), axis=1)
    if role.endswith("starts"):
        return np.linspace(0, shapes[role[0]][1], shape[0])
    normal = np.asarray(generator.standard_normal(shape, np.float32))
    return normal > -1 if element is I1 else np.exp(normal / 4) if "scale" in role else normal


def attention_inputs(types: Mapping[str, Tensor], wanted: Mapping[str, int], seed: int) -> dict[str, Array]:
    generator, shapes = np.random.default_rng(seed), attention_shapes(types, wanted)
    elements = {role: types[role].element for role in shapes}
    return {
        r: np.asarray(attention_input(r, e, shapes, generator)).astype(e.dtype) for r, e in elements.items()
    }


def argument_roles(function: ir.OpView) -> dict[str, int]:
    """Returns the position of each argument that the function's attention reads, by role."""
    arguments = list(function.arguments)
    found = (each for op in walk(function, Attention.OPERATION_NAME) for each in op.tensors.items())
    return {role: arguments.index(value) for role, value in found if value in arguments}
