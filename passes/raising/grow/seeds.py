"""Finds the row ops that start a kernel of their own when no norm is beside them."""

from collections.abc import Collection, Iterable

from norm_mlir.dialect.bindings import ir
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import COMPARISONS, RESHAPES, Kind, Node
from norm_mlir.passes.raising.grow.arithmetic import kernel_op
from norm_mlir.passes.raising.grow.frames import is_copy
from norm_mlir.passes.raising.match.tracing import ancestors


def find_seeds(nodes: Iterable[Node]) -> list[Node]:
    """Returns each rotation, and each product that gates one tensor by an activation of another.

    A seed only decides where a kernel is worth having. The kernel computes the model's own ops one by one,
    so a loose test here cannot change a result.
    """
    rows = (node for node in nodes if node.value is not None and node.shape and 0 not in node.shape)
    return [node for node in rows if node.kind in (Kind.ROTATE, Kind.TURN) or _is_gating(node)]


def find_followers(nodes: Iterable[Node], products: Collection[ir.Value]) -> list[Node]:
    """Returns the elementwise ops that read one of `products`, in rows of its own length."""
    found: list[Node] = []
    reached: set[Node] = set()
    for node in nodes if products else ():
        if node.value is not None and node.value in products:
            reached.add(node)
        elif any(each in reached and each.shape[-1:] == node.shape[-1:] for each in node.operands):
            is_move = node.kind in (*RESHAPES, Kind.CAST)
            if is_move or (node.value is None and _is_computed(node)):
                reached.add(node)
            elif node.kind is not Kind.ROTATE and not is_copy(node) and _is_computed(node):
                found.append(node)
    return found


def _is_gating(node: Node) -> bool:
    if node.kind is not Kind.MUL:
        return False
    first, second = (_elementwise_past(factor, node) for factor in node.operands)
    return any(
        any(map(_is_activation, gate)) and any(not _is_computed(each) and each not in gate for each in up)
        for gate, up in ((first, second), (second, first))
    )


def _elementwise_past(factor: Node, product: Node) -> list[Node]:
    """Returns the tensors, as large as `product`, from which elementwise ops compute `factor`."""

    def is_full(node: Node) -> bool:
        return node.number is None and shapes.regroups(*map(shapes.trimmed, (node.shape, product.shape)))

    return list(filter(is_full, ancestors(factor, lambda node: is_full(node) and _is_computed(node))))


def _is_computed(node: Node) -> bool:
    return node.kind not in (Kind.SLICE, Kind.TURN) and (is_copy(node) or kernel_op(node) is not None)


def _is_activation(node: Node) -> bool:
    if node.kind is Kind.ADD:  # The denominator of a logistic function, or the inside of a softplus.
        return any(operand.kind is Kind.EXP for operand in node.operands)
    return node.kind in (Kind.TANH, Kind.ERF, Kind.MAX, *COMPARISONS)
