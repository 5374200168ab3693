"""What PyTorch knows about symbolic sizes, and torch-mlir's types cannot say."""

from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)


def static(size: Any) -> Any:
    """`size` as an int, if it can have only one value."""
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
