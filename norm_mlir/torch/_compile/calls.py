"""The kernel calls that have been put into an ATen graph, and how one of them replaces others."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from norm_mlir.torch._compile.buildable import require_buildable
from norm_mlir.torch._compile.editing import Editor, value_of
from norm_mlir.torch._execution.custom_ops import KERNEL, KERNEL_IN_PLACE
from norm_mlir.torch._execution.description import signature
from norm_mlir.torch._execution.launch import orders_of


@dataclass(eq=False)
class Call:
    node: fx.Node
    anchor: fx.Node
    """The model's node whose source line the report gives."""
    covered: list[fx.Node]
    """The model's nodes whose work it does."""
    front: list[fx.Node] = field(default_factory=list)
    """Those among them that come before its first norm, and so may move to the product that feeds it."""

    @property
    def text(self) -> str:
        return str(self.node.args[0])

    @property
    def inputs(self) -> list[fx.Node]:
        inputs: Any = self.node.args[1]
        return list(inputs)

    @property
    def orders(self) -> list[Sequence[int]]:
        """The order in memory of each result's axes."""
        order: Any = self.node.args[2]
        return orders_of(signature(self.text), order)

    @property
    def results(self) -> list[fx.Node | None]:
        """The node that reads each result, if there is one."""
        readers = {user.args[1]: user for user in self.node.users}
        return [readers.get(position) for position in range(len(self.orders))]


def check_call(text: str, inputs: Sequence[fx.Node]) -> None:
    """Raises a `NormError` unless the kernel `text` can run on these nodes."""
    require_buildable(text, [value_of(each).shape for each in inputs], value_of(inputs[0]).device)


def add_call(
    editor: Editor,
    text: str,
    inputs: Sequence[fx.Node],
    orders: Sequence[Sequence[int]],
    replaced: Sequence[fx.Node | None],
) -> fx.Node:
    """Adds a call of a kernel, whose results take the places of the nodes `replaced`, which are erased."""
    op = KERNEL_IN_PLACE if signature(text).caches else KERNEL
    call = editor.call(op, text, list(inputs), [axis for order in orders for axis in order])
    results = [old and editor.call(operator.getitem, call, position) for position, old in enumerate(replaced)]
    for old, new in zip(replaced, results):
        if old and new:
            old.replace_all_uses_with(new)
            old.graph.erase_node(old)
    return call
