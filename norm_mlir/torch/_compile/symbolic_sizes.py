"""Rewrites FX graphs to keep facts about symbolic sizes that torch-mlir's types would lose."""

from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)
_REACH = 8
"""How many nodes in front of a division are searched for the rows that it averages."""


def static(size: Any) -> Any:
    """Returns a symbolic size as an int if it can have only one value, and otherwise unchanged."""
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def keep_dynamic_axes(graph: fx.Graph) -> None:
    """Spells a view that only splits or joins static last axes as `unflatten` or `flatten`.

    From the types alone, a view of ?x?x64 as ?x?x2x32 might also swap the two dynamic sizes.
    """
    for node in graph.nodes:
        if node.target not in _VIEWS or "val" not in node.meta or "val" not in node.args[0].meta:
            continue
        source = node.args[0]
        old, new = ([*map(static, each.meta["val"].shape)] for each in (source, node))
        axis = min(len(old), len(new)) - 1
        # Comparing the symbols as text adds no guard.
        is_kept = axis >= 0 and [*map(str, old[:axis])] == [*map(str, new[:axis])]
        is_static = all(isinstance(size, int) for size in (*old[axis:], *new[axis:]))
        if not is_kept or not is_static or sum(not isinstance(size, int) for size in old) < 2:
            continue
        if len(new) > len(old):
            node.target, node.args = _aten.unflatten.int, (source, axis, new[axis:])
        else:
            node.target, node.args = _aten.flatten.using_ints, (source, axis, -1)


def name_row_lengths(graph: fx.Graph) -> None:
    """Spells a symbolic divisor as the size of the last axis of the tensor that is being averaged.

    To the matcher, a symbol is only some number, so `sum(x * x) / x.size(-1)` would not be a mean.
    """
    for node in graph.nodes:
        if node.target not in (_aten.div.Tensor, _aten.div.Scalar) or not isinstance(node.args[1], fx.Node):
            continue
        size = node.args[1].meta.get("val")
        sources = node.all_input_nodes[:1]
        for source in sources:
            sources += source.all_input_nodes if len(sources) < _REACH else []
        rows = [each for each in sources if _has_row_length(each.meta.get("val"), size)]
        if rows:
            measured = max(rows, key=lambda each: each.meta["val"].ndim)
            with graph.inserting_before(node):
                query = graph.call_function(_aten.sym_size.int, (measured, measured.meta["val"].ndim - 1))
            query.meta["val"] = size
            node.update_arg(1, query)


def _has_row_length(tensor: Any, size: Any) -> bool:
    is_tensor = isinstance(tensor, torch.Tensor) and tensor.ndim > 0
    return is_tensor and isinstance(size, torch.SymInt) and str(tensor.shape[-1]) == str(size)
