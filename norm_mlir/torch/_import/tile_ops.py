"""Raises the tile ops of an exported program by the backends' own rules, which work on its FX graph.

Each kernel crosses the import as a marker op that holds its text, and is then replaced by that text's ops.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.rewriting import before, body_of, inlined, replace, users, walk
from norm_mlir.passes.targets import DEFAULT, find_target
from norm_mlir.passes.targets.records import Heuristics
from norm_mlir.torch._compile.attention import replace_attention
from norm_mlir.torch._compile.editing import Editor, shape_of
from norm_mlir.torch._compile.linear import replace_linears
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.tile_calls import Inserter
from norm_mlir.torch._execution.custom_ops import LIBRARY
from norm_mlir.torch._execution.description import Input
from norm_mlir.torch._execution.launch import allocate

LIBRARY.define("_marker(str ir, Tensor[] inputs) -> Tensor")
_MARKER: Any = torch.ops.norm_mlir._marker.default
torch.library.register_fake(_MARKER, lambda text, inputs: allocate(text, inputs)[0], lib=LIBRARY)


class _Marker(Inserter):
    recuts = False

    def limits(self, device: torch.device) -> Heuristics:
        return find_target(DEFAULT).heuristics

    def types(self, general: tuple[Input, ...], nodes: Mapping[str, fx.Node]) -> tuple[Input, ...]:
        return tuple((role, shape_of(nodes[role]), dtype) for role, _, dtype in general)

    def call(
        self, editor: Editor, text: str, inputs: Sequence[fx.Node], orders: Sequence[Sequence[int]]
    ) -> list[fx.Node]:
        return [editor.call(_MARKER, text, list(inputs))]


def mark_tile_ops(graph: fx.Graph) -> None:
    for replace_all in (replace_attention, replace_linears):
        replace_all(graph, _Marker(), (), GraphReport("import", explain=False))


def raise_markers(module: ir.Module) -> None:
    for op in walk(module.operation, "torch.operator"):
        if op.attributes["name"].value != "torch.norm_mlir._marker":
            continue
        text, tensors = (operand.owner for operand in op.operands)
        kernel = parse(text.attributes["value"].value)
        body = body_of(kernel.body.operations[0])
        with before(op):
            arguments = [_cast("to", each, like.type) for each, like in zip(tensors.operands, body.arguments)]
            replace(op, [_cast("from", inlined(body, iter(arguments))[0], op.result.type)])
        for each in (text, tensors):
            if not users(each.result):
                each.erase()


def _cast(direction: str, value: ir.Value, type_: ir.Type) -> ir.Value:
    return ir.Operation.create(f"torch_c.{direction}_builtin_tensor", [type_], [value]).result
