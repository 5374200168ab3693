"""Reads a block into a graph, and works out who uses each node."""

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, users
from norm_mlir.passes.raising.explain.refusals import refusal
from norm_mlir.passes.raising.graph import NodeGraph, Unreadable
from norm_mlir.passes.raising.match.tracing import label
from norm_mlir.passes.raising.read import linalg, torch_dialect
from norm_mlir.passes.raising.read.rotary import restate_rope

ANNOTATIONS = ("torch.aten._assert_tensor_metadata", "torch.bind_symbolic_shape")
"""Ops that only restate a value's type. They are no reason to keep it."""
SIZE_QUERIES = ("tensor.dim", "torch.aten.size.int")


def read_block(block: ir.Block) -> NodeGraph:
    graph = NodeGraph()
    for op in block.operations:
        graph.op, name, reason = op, label(op), ""
        try:
            if (torch_dialect if name.startswith("torch.") else linalg).read(graph, op, name):
                graph.expressed.add(op.operation)
                restate_rope(graph, op.results[0])
                continue
        except Unreadable as error:
            reason = str(error)
        if message := refusal(op, name, reason):
            graph.refused.append((op, message))
    _find_users(graph)
    return graph


def _find_users(graph: NodeGraph) -> None:
    for node in reversed(graph.nodes):
        if node.value is not None and node.operands:
            node.readers = [op for op in users(node.value) if _is_foreign(op, graph)]
        if node.readers or node.users:  # A dead node uses nothing.
            for operand in node.operands:
                operand.users.append(node)


def _is_foreign(op: ir.OpView, graph: NodeGraph) -> bool:
    """Whether `op` reads the elements of its operands in a way that `graph` does not show."""
    if name_of(op) == "torch.prim.ListConstruct":
        return any(_is_foreign(user, graph) for user in users(op.result))
    if name_of(op) == "tensor.extract":
        return op.parent not in graph.expressed
    return op.operation not in graph.expressed and name_of(op) not in (*ANNOTATIONS, *SIZE_QUERIES)
