"""Recognises the ways in which an ATen graph multiplies rows by a weight."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.torch._compile.editing import is_same_size, value_of
from norm_mlir.torch._compile.shadow import READ_NO_ELEMENTS
from norm_mlir.torch._compile.views import (
    CASTS,
    Left,
    are_same_sizes,
    argument,
    first,
    keeps_order,
    op_name,
    permutation,
    same_order,
    sizes_of,
)
from norm_mlir.torch._execution.arrays import ELEMENT_OF

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PROMOTING = ("mul", "add", "sub", "div")
ADD, MULTIPLY = "arith.addf", "arith.mulf"


@dataclass
class Product:
    """A product that is summed in f32, then has `terms` applied, and is rounded once."""

    node: fx.Node
    x: fx.Node
    weight: fx.Node
    is_transposed: bool
    """Whether `weight` is K x N, and not N x K."""
    terms: list[tuple[str, fx.Node]] = field(default_factory=list)
    """Each is an op, and a tensor that broadcasts to the result."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the result. Sums of integers are left in f32, which all their readers convert them to."""
        found: torch.dtype = value_of(self.node).dtype
        return torch.float32 if found is torch.int32 else found


def find_product(node: fx.Node) -> Product | None:
    """Returns the product that ends in `node`. Raises `Left` for one that no kernel computes."""
    name, arguments = op_name(node), list[Any](node.args)
    if name == "linear":
        found = Product(node, arguments[0], arguments[1], False, _term(ADD, argument(node, "bias")))
    elif name in ("mm", "_int_mm") or (name == "matmul" and value_of(arguments[1]).ndim == 2):
        found = Product(node, arguments[0], arguments[1], True)
    elif name == "bmm" and (weight := _repeated(arguments[1])):
        found = Product(node, arguments[0], weight, True)
    elif name == "addmm":
        if (argument(node, "alpha"), argument(node, "beta")) != (1, 1):
            raise Left("its alpha or beta is not 1")
        found = Product(node, arguments[1], arguments[2], True, _term(ADD, arguments[0]))
    elif name == "_weight_int8pack_mm":
        found = Product(node, arguments[0], arguments[1], False, _term(MULTIPLY, arguments[2]))
    elif name in ("_scaled_mm", "_scaled_mm_v2"):
        found = Product(node, arguments[0], arguments[1], True, _scales(node))
    else:
        return None
    _read_factors(found)
    if value_of(node).dtype is torch.int32 and not all(map(_converts, readers(node))):
        raise Left("its sums are read as integers, and a kernel sums in f32")
    if found.dtype not in _FLOATS or any(value_of(term).dtype not in _FLOATS for _, term in found.terms):
        raise Left(
            f"its result is in {found.dtype}, or a scale or a bias is in no type of float that we take"
        )
    return found


def _term(op: str, operand: fx.Node | None) -> list[tuple[str, fx.Node]]:
    return [] if operand is None else [(op, operand)]


def _repeated(batch: fx.Node) -> fx.Node | None:
    """Returns the matrix that a batch repeats, as `matmul` makes it for rows that it cannot fold."""
    *_, source = same_order(batch)
    if op_name(source) == "expand" and are_same_sizes(sizes_of(source)[-2:], sizes_of(first(source))):
        source = first(source)
    return source if are_same_sizes(sizes_of(source), sizes_of(batch)[1:]) else None


def _scales(node: fx.Node) -> list[tuple[str, fx.Node]]:
    (rows, columns), terms = sizes_of(node), []
    for name, shape in (("scale_a", (rows, 1)), ("scale_b", (1, columns))):
        scale, *others = found if isinstance(found := argument(node, name), list) else [found]
        fits = is_same_size(value_of(scale).numel(), 1) or are_same_sizes(sizes_of(scale), shape)
        if others or not fits or value_of(scale).dtype is not torch.float32:
            raise Left("its scales are for blocks, and kernels take one for each row and each column")
        terms.append((MULTIPLY, scale))
    if argument(node, "scale_result") is not None or argument(node, "contraction_dim"):
        raise Left("it has a scale_result or a contraction_dim")
    return terms + _term(ADD, argument(node, "bias"))


def _read_factors(product: Product) -> None:
    """Looks through the transposes and the exact casts that lead to each factor."""
    weight = product.weight
    if value_of(weight).ndim != 2:
        raise Left("its weight is not a matrix")
    while _widens(weight) or permutation(weight) or _is_same(weight):
        product.is_transposed ^= permutation(weight) == [1, 0]
        weight = first(weight)
    product.weight = weight
    while _widens(product.x):
        product.x = first(product.x)
    x, matrix = (value_of(each).dtype for each in (product.x, weight))
    elements = [ELEMENT_OF.get(dtype) for dtype in (x, matrix)]
    if not all(each in ops.FACTORS for each in elements) or set(ops.HALVES) <= set(elements):
        raise Left(f"it multiplies {x} by {matrix}, and kernels take one 16-bit type, int8 and fp8")
    along = int(not product.is_transposed)
    if not any(is_same_size(each, 1) for each in (value_of(weight).stride(along), sizes_of(weight)[along])):
        raise Left("its weight does not lie in memory as N x K, and kernels never copy one")


def _is_same(node: fx.Node) -> bool:
    is_alias = op_name(node) not in ("clone", "contiguous", *CASTS) and keeps_order(node)
    return is_alias and are_same_sizes(sizes_of(node), sizes_of(first(node)))


def _widens(node: fx.Node) -> bool:
    """Returns whether `node` is a cast from a type of factor to one that holds each of its values."""
    if op_name(node) not in CASTS:
        return False
    new, old = value_of(node), value_of(first(node))
    holds = new.dtype is torch.float32 or (new.dtype in _FLOATS and old.element_size() == 1)
    return bool(holds and new.device == old.device and ELEMENT_OF.get(old.dtype) in ops.FACTORS)


def readers(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yields each op that reads the elements of `node`, with the view of `node` that it takes."""
    for user in list(node.users):
        if keeps_order(user) and first(user) is node:
            yield from readers(user)
        elif user.target not in READ_NO_ELEMENTS:
            yield user, node


def _converts(read: tuple[fx.Node, fx.Node]) -> bool:
    user, _ = read
    return op_name(user) in (*CASTS, *_PROMOTING) and value_of(user).dtype in _FLOATS
