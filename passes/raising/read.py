"""Reads a block into a graph, and works out who uses each node."""

from contextlib import suppress

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.passes.raising import read_linalg, read_torch
from norm_mlir.passes.raising.graph import Graph, Unreadable

ANNOTATIONS = ("torch.aten._assert_tensor_metadata", "torch.bind_symbolic_shape")
"""Ops that only restate a value's type. They are no reason to keep it."""
SIZE_QUERIES = ("tensor.dim", "torch.aten.size.int")


def read_block(block: ir.Block) -> tuple[Graph, list[ir.OpView]]:
    """The graph of `block`, and the ops that it expresses."""
    graph, expressed = Graph(), []
    for op in block.operations:
        graph.op, name = op, name_of(op)
        with suppress(Unreadable):
            if (read_torch if name.startswith("torch.") else read_linalg).read(graph, op, name):
                expressed.append(op)
    _find_users(graph, {op.operation for op in expressed})
    return graph, expressed


def _find_users(graph: Graph, expressed: set[ir.Operation]) -> None:
    for node in reversed(graph.nodes):
        if node.value is not None and node.operands:
            owners = [use.owner for use in node.value.uses if use.owner.operation not in expressed]
            node.readers = [op for op in owners if name_of(op) not in (*ANNOTATIONS, *SIZE_QUERIES)]
        if node.readers or node.users:  # A dead node uses nothing.
            for operand in node.operands:
                operand.users.append(node)
