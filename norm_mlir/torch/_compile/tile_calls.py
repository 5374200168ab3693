"""Puts a call of a tile kernel into an ATen graph, for a backend to run."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from norm_mlir.passes.targets.records import Heuristics
from norm_mlir.torch._compile.buildable import target_for
from norm_mlir.torch._compile.calls import add_call, check_call
from norm_mlir.torch._compile.editing import Editor
from norm_mlir.torch._compile.views import Left
from norm_mlir.torch._execution.description import Input

TRAINS = "it needs a gradient"


class Inserter:
    """The rules for tile ops reach the graph through this, so that the importer can use them too."""

    recuts = True
    """Whether the calls are fused in the FX graph, for which products are put on matrices."""

    def limits(self, device: torch.device) -> Heuristics:
        if (target := target_for(device)).matrix_unit is None:
            raise Left(f"{target.name} has no matrix unit that we use")
        return target.heuristics

    def types(self, general: tuple[Input, ...], nodes: Mapping[str, fx.Node]) -> tuple[Input, ...]:
        """Returns the types to describe a kernel with, given those that leave open whatever may vary."""
        return general

    def call(
        self, editor: Editor, text: str, inputs: Sequence[fx.Node], orders: Sequence[Sequence[int]]
    ) -> list[fx.Node]:
        """Returns the kernel's results, laid out in `orders`. Raises a `NormError` if it could not run."""
        check_call(text, inputs)
        call = add_call(editor, text, inputs, orders, [])
        return [editor.call(operator.getitem, call, position) for position in range(len(orders))]
