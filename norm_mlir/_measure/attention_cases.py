"""The attention cases of norm-bench and norm-tune."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from norm_mlir._measure.attention_inputs import argument_roles, attention_shapes
from norm_mlir.dialect.attention_sizes import most_keys, sequences
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import build_attention
from norm_mlir.dialect.context import session
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.dialect.types import I32, Element, Tensor, format_shape

PAGE = 16
_HEADS, _KV_HEADS = 32, 8
_DECODE = [(batch, 1, keys, 128) for batch, keys in product((1, 8, 64), (2048, 8192, 32768))]
_CHUNKS = [
    (batch, queries, 8192, size)
    for size in (96, 128, 160)
    for batch, queries in ((1, 16), (4, 16), (1, 64), (1, 256), (4, 256))
]
_PREFILL = (1, 4096, 4096, 128)
_ON_CPU = [(1, 1, 2048, 64), (1, 1, 2048, 128), (8, 1, 2048, 128)]
"""In each of these, a shape is the batch, the queries, the keys and the head size."""


@dataclass(frozen=True)
class AttentionCase:
    suite: str
    name: str
    text: str
    """The IR of one function, whose symbol is `name`."""
    roles: tuple[str, ...]
    """The role of each argument."""
    types: Mapping[str, Tensor]
    shapes: Mapping[str, tuple[int, ...]]
    reference: Reference

    @staticmethod
    def of(suite: str, function: ir.OpView, sizes: Mapping[str, int]) -> "AttentionCase":
        """`function` is one attention, and `sizes` names those of its dynamic axes."""
        roles = argument_roles(function)
        types = {role: Tensor.of(function.arguments[position]) for role, position in roles.items()}
        in_order = tuple(
            {position: role for role, position in roles.items()}[i] for i in range(len(function.arguments))
        )
        text, shapes = function.get_asm(use_local_scope=True), attention_shapes(types, sizes)
        return AttentionCase(suite, symbol_of(function), text, in_order, types, shapes, Reference(function))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes["q"]

    @property
    def element(self) -> Element:
        return self.types["q"].element

    @property
    def size(self) -> str:
        return format_shape((*self.shape[:2], most_keys(self.shapes), self.shape[3]))

    @property
    def title(self) -> str:
        return f"{self.name} {self.size}"

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each key and value read once, and q read and the result written."""
        tokens = (sequences(self.shapes) or 0) * (most_keys(self.shapes) or 0)
        cached = min(tokens, math.prod(self.shapes["k"][:2])) * math.prod(self.shapes["k"][2:])
        return 2 * (cached * self.types["k"].element.size + math.prod(self.shape) * self.element.size)


def attention_case(shape: tuple[int, int, int, int], element: Element) -> AttentionCase:
    """One query is a paged decode step, as many as the keys a causal prefill, and any others a chunk."""
    _, queries, keys, size = shape
    name = "decode" if queries == 1 else "prefill" if queries == keys else "chunk"
    cache = Tensor(
        (None, PAGE if queries == 1 else None, _HEADS if queries == keys else _KV_HEADS, size), element
    )
    types = {"q": Tensor((None, 1 if queries == 1 else None, _HEADS, size), element), "k": cache, "v": cache}
    if queries == 1:
        types |= {"pages": Tensor((None, None), I32), "lengths": Tensor((None,), I32)}
    with session():
        function = build_attention(_module := ir.Module.create(), name, types, causal=queries == keys or None)
        return AttentionCase.of("attention", function, dict(zip(("batch", "queries", "keys"), shape)))


def attention_suite(element: Element, is_gpu: bool) -> Iterator[AttentionCase]:
    return (
        attention_case(shape, element) for shape in ([*_DECODE, *_CHUNKS, _PREFILL] if is_gpu else _ON_CPU)
    )
