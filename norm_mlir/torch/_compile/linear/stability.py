"""Marks the weights that no running kernel writes, which a dependent launch may load before it waits."""

import functools
from collections.abc import Sequence

import torch
from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.rewriting import walk
from norm_mlir.torch._compile.calls import Call
from norm_mlir.torch._compile.editing import value_of
from norm_mlir.torch._compile.views import first, is_only_read, op_name
from norm_mlir.torch._execution.description import one_line


def mark_stable_weights(graph: fx.Graph, products: Sequence[Call]) -> None:
    """Sets `stable_weight` where the weight is an input that the graph only reads.

    The product must also follow another on its device. The first of those is left unmarked, so it lets no
    later kernel start until all that came before the graph has ended.
    """
    calls, behind = {call.node: call for call in products}, dict[fx.Node, set[torch.device]]()
    for node in graph.nodes:
        behind[node] = set().union(*(behind[each] for each in node.all_input_nodes))
        if call := calls.get(node):
            device = value_of(call.inputs[0]).device
            if device in behind[node]:
                node.update_arg(0, _marked(call.text, tuple(map(_is_stable, call.inputs))))
            behind[node].add(device)


def _is_stable(node: fx.Node) -> bool:
    """Returns whether `node` is an input that is only read, or a view of one that Inductor never copies."""
    while op_name(node) in ("permute", "t", "slice"):
        node = first(node)
    return node.op == "placeholder" and is_only_read(node)


@functools.lru_cache(maxsize=1024)
def _marked(text: str, is_stable: tuple[bool, ...]) -> str:
    with session():
        module = parse(text)
        for op in walk(module.operation, ops.Linear.OPERATION_NAME):
            if is_stable[ir.BlockArgument(op.operands[1]).arg_number]:
                op.attributes["stable_weight"] = ir.UnitAttr.get()
        return one_line(module.body.operations[0])
