"""Merges the nodes of an ATen graph that compute one value, where a kernel gains by knowing that they do.

Each of Q, K and V may quantise the same rows for itself, and each layer may convert the same mask. Merging
everything would hide norms from the matcher, which refuses one whose inner values have other readers.
"""

import operator
from collections.abc import Hashable, Iterable

import torch
from torch import fx

from norm_mlir.torch._compile.views import op_name, shows_layout

_PURE_PRIMITIVES = ("convert_element_type", "iota")


def merge_duplicates(graph: fx.Graph, values: Iterable[fx.Node]) -> None:
    """Replaces each of `values` that the graph has computed before, and likewise what it is computed from."""
    if not (pending := list(values)):
        return
    earliest, repeated = _earliest(graph), set[fx.Node]()
    while pending:
        if (node := pending.pop()) in earliest and node not in repeated:
            repeated.add(node)
            pending += node.all_input_nodes
    for node in sorted(repeated, reverse=True):
        node.replace_all_uses_with(earliest[node])
        graph.erase_node(node)


def _earliest(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Maps each node that repeats an earlier one to the first of them."""
    known, earliest = dict[Hashable, fx.Node](), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        if _is_pure(node):
            # Printing tells 1 from 1.0 and 0.0 from -0.0, and gives a node's unique name.
            arguments = repr(fx.map_arg((node.args, node.kwargs), lambda each: earliest.get(each, each)))
            first = known.setdefault((node.target, arguments, repr(node.meta.get("custom"))), node)
            if first is not node and not shows_layout(node):
                earliest[node] = first
        elif node.op == "call_function" and node.is_impure(impure_random=False) and not _is_assertion(node):
            known.clear()  # It may have changed a tensor.
    return earliest


def _is_pure(node: fx.Node) -> bool:
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return target is operator.getitem
    is_known = target.namespace == "aten" or (
        target.namespace == "prims" and op_name(node) in _PURE_PRIMITIVES
    )
    varies = torch.Tag.nondeterministic_seeded in target.tags or "empty" in op_name(node)
    return is_known and not (varies or node.is_impure() or node.meta.get("unbacked_bindings"))


def _is_assertion(node: fx.Node) -> bool:
    return op_name(node).startswith("_assert")
