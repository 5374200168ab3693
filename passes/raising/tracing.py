"""Follows a value back through the nodes that change only its type or its shape."""

from collections.abc import Collection, Iterable

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.dialect.types import Shape, Tensor
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, RESHAPES, STORABLE, Kind, Node, holds
from norm_mlir.passes.raising.sites import Operand


class Miss(Exception):
    """Why something that is nearly a site is none."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def conversions(node: Node, kinds: Collection[Kind] = RESHAPES) -> list[Node]:
    """`node` and what it is made from by float casts, which may round, and by nodes of these kinds."""
    path = [node]
    while len(path) < REACH and (
        node.kind in kinds or (node.kind is Kind.CAST and node.is_float and node.operands[0].is_float)
    ):
        path.append(node := node.operands[0])
    return path


def copies(node: Node, kinds: Collection[Kind] = RESHAPES) -> list[Node]:
    """The part of `conversions` that changes no element, such as bf16 to f32, and even back again."""
    path = conversions(node, kinds)
    exact = [
        end
        for end, source in enumerate(path)
        if all(holds(each.element, source.element) for each in path[:end])
    ]
    return path[: exact[-1] + 1]


def origin(node: Node) -> Node:
    """Two nodes with one origin hold the same numbers in the same order."""
    return copies(node)[-1]


def as_operand(node: Node, shape: Shape) -> Operand | None:
    """The value to read for `node` in `shape`: the narrowest copy, and one of that shape if possible."""
    candidates = [
        copy
        for copy in reversed(copies(node, [Kind.VIEW]))
        if copy.value is not None and copy.element in STORABLE and shapes.regroups(copy.shape, shape)
    ]
    best = min(candidates, key=lambda copy: (STORABLE[copy.element].size, copy.shape != shape), default=None)
    return None if best is None else Operand(best.value, Tensor(shape, STORABLE[best.element]))


def require_private(nodes: Iterable[Node], site: Collection[Node]) -> None:
    """Raises `Miss` if anything outside `site` uses one of `nodes`."""
    for node in in_order(nodes):
        if others := [*node.readers, *(user.op for user in node.users if user not in site)]:
            raise Miss(node, f"an intermediate value has another user, {name_of(others[0])}")


def require_unrounded(nodes: Iterable[Node], what: str, remedy: str = "") -> None:
    for node in in_order(nodes):
        if node.rounds:
            raise Miss(node, f"it rounds {what} to {node.element}{remedy}")


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.position)


def ops_of(nodes: Iterable[Node]) -> tuple[ir.OpView, ...]:
    return tuple({id(node.op): node.op for node in in_order(nodes)}.values())
