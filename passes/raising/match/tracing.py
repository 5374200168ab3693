"""Graph queries that the matchers share: tracing through casts and views, and checks of users."""

from collections.abc import Callable, Collection, Iterable, Mapping

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, producer
from norm_mlir.dialect.types import Element, Shape, Tensor
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, RESHAPES, STORABLE, Kind, Node, holds
from norm_mlir.passes.raising.sites import Operand, Result

Unseen = Mapping[ir.Value, Collection[ir.Value]]
"""Maps a function's argument to the values of that function from which omitted ops compute it."""


class Miss(Exception):
    """Raised with the reason why code that nearly matches a norm or a quantiser cannot be raised."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def label(op: ir.OpView) -> str:
    """Returns an op's name for a message. For a wrapper such as `torch.operator`, it is the wrapped name."""
    is_named = name_of(op) in ("torch.operator", "func.return") and "name" in op.attributes
    return str(op.attributes["name"].value) if is_named else name_of(op)


def ancestors(node: Node, through: Callable[[Node], bool], limit: int = REACH) -> list[Node]:
    """Returns `node` and its inputs, nearest first, going on through each node that `through` accepts."""
    found = [node]
    for each in found:
        if len(found) < limit and through(each):
            found += [operand for operand in dict.fromkeys(each.operands) if operand not in found]
    return found


def conversions(node: Node, kinds: Collection[Kind] = RESHAPES) -> list[Node]:
    """Returns the chain from `node` back through float casts, which may round, and nodes of `kinds`."""
    path = [node]
    while len(path) < REACH and (
        node.kind in kinds or (node.kind is Kind.CAST and node.is_float and node.operands[0].is_float)
    ):
        path.append(node := node.operands[0])
    return path


def copies(node: Node, kinds: Collection[Kind] = RESHAPES) -> list[Node]:
    """Returns the start of `conversions` that changes no element, such as bf16 to f32 and back again."""
    path = conversions(node, kinds)
    exact = [
        end
        for end, source in enumerate(path)
        if all(holds(each.element, source.element) for each in path[:end])
    ]
    return path[: exact[-1] + 1]


def origin(node: Node) -> Node:
    """Returns the earliest node of which `node` is an exact copy, with the same element order."""
    return copies(node)[-1]


def unviewed(node: Node) -> Node:
    """Returns the earliest node of which `node` is an exact copy, with its dynamic sizes in place."""
    return copies(node, [Kind.VIEW])[-1]


def constant_of(node: Node) -> float | None:
    """Returns the value of a constant, also of a small whole number that has passed through casts."""
    for _ in range(REACH):
        if node.kind not in (Kind.CAST, Kind.BROADCAST, *RESHAPES) or node.element == "i1":
            break
        if (source := node.operands[0]).number is not None and source.number not in range(128):
            return None
        if node.element.startswith(("f8", "f4")):
            return None
        node = source
    return node.number


def as_operand(node: Node, shape: Shape, elements: Mapping[str, Element] = STORABLE) -> Operand | None:
    """Returns the narrowest copy of `node` as an operand of `shape`, preferring one that has that shape."""
    candidates = [
        copy
        for copy in reversed(copies(node, [Kind.VIEW]))
        if copy.value is not None and copy.element in elements and shapes.regroups(copy.shape, shape)
    ]
    best = min(candidates, key=lambda copy: (elements[copy.element].size, copy.shape != shape), default=None)
    return None if best is None else Operand(best.value, Tensor(shape, elements[best.element]))


def depends_on(operands: Iterable[Operand], makers: Iterable[Node], unseen: Unseen | None = None) -> bool:
    """Returns whether an operand may depend on one of `makers`, so that one kernel cannot do both."""
    ordered = in_order(makers)
    first, made = ordered[0].op, {node.op for node in ordered}
    pending = [operand.source for operand in operands if isinstance(operand.source, ir.Value)]
    seen: set[ir.Value] = set()
    while pending and len(seen) < REACH * REACH:
        seen.add(value := pending.pop())
        if (op := producer(value)) is None:
            pending += [source for source in (unseen or {}).get(value, ()) if source not in seen]
        elif op in made:
            return True
        elif op.operation.block == first.operation.block and first.is_before_in_block(op):
            pending += [operand for operand in op.operands if operand not in seen]
    return bool(pending)


def is_used(node: Node, site: Collection[Node]) -> bool:
    """Returns whether anything outside `site` reads `node` or a copy of it."""
    pending = [node]
    while pending:
        copy = pending.pop()
        outside = [user for user in copy.users if user not in site]
        if copy.readers or any(user.kind not in (Kind.CAST, *RESHAPES) for user in outside):
            return True
        pending += outside
    return False


def require_private(nodes: Iterable[Node], site: Collection[Node]) -> None:
    """Raises `Miss` if anything outside `site` uses one of `nodes`."""
    for node in in_order(nodes):
        if others := [*node.readers, *(user.op for user in node.users if user not in site)]:
            raise Miss(node, f"an intermediate value has another user, {label(others[0])}")


def require_unrounded(nodes: Iterable[Node], what: str, remedy: str = "") -> None:
    for node in in_order(nodes):
        if node.rounds:
            raise Miss(node, f"it rounds {what} to {node.element}{remedy}")


def require_f32(nodes: Iterable[Node], what: str) -> None:
    """Raises `Miss` if one of `nodes` computes in f64, whose range and precision a kernel lacks."""
    for node in in_order(nodes):
        if node.element == "f64":
            raise Miss(node, f"it computes {what} in f64, and norm ops compute in f32")


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.position)


def covered_ops(nodes: Collection[Node], operands: Collection[Operand]) -> tuple[ir.OpView, ...]:
    """Returns the ops of `nodes`, and of the casts on the way to them from `operands`."""
    sources = [operand.source for operand in operands if isinstance(operand.source, ir.Value)]
    sources += [
        value for each in operands if isinstance(each.source, Result) for value in each.source.replaces
    ]
    covered = set(nodes)
    for path in (copies(operand) for node in nodes for operand in node.operands if operand not in nodes):
        reached = [end for end, copy in enumerate(path) if copy.value is not None and copy.value in sources]
        covered.update(path[: reached[0]] if reached else ())
    return tuple({id(node.op): node.op for node in in_order(covered)}.values())
