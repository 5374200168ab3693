"""Replaces each fusion that the matcher found in an ATen graph with a call of one kernel."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Shape, Tensor
from norm_mlir.passes.raising import Fusion, Operand, Result, Step, shapes
from norm_mlir.torch._compile.buildable import reason_of, require_buildable
from norm_mlir.torch._compile.calls import Call
from norm_mlir.torch._compile.editing import Editor, erase_unused, hoist, order_of, shape_of, value_of
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.shadow import Shadow
from norm_mlir.torch._execution.arrays import DTYPES
from norm_mlir.torch._execution.custom_ops import KERNEL
from norm_mlir.torch._execution.description import Op, describe

_LATE_OPERAND = "an operand is computed after it, and cannot be moved in front"


class _Input(NamedTuple):
    source: fx.Node | float
    """The node to read, or a number to fill the input with."""
    type: Tensor
    order: Sequence[int]


def splice(fusions: Sequence[Fusion], shadow: Shadow, report: GraphReport) -> list[Call]:
    splicer = _Splicer(shadow, report)
    for fusion in fusions:
        splicer.splice(fusion)
    erase_unused(shadow.copied)
    return splicer.calls


def covered_nodes(steps: Sequence[Step], shadow: Shadow) -> list[fx.Node]:
    """Returns the nodes whose work `steps` do, in the graph's order."""
    values = (value for step in steps for op in step.covers for value in op.results)
    nodes = {node for value in values for node in shadow.tensors(value)}
    return sorted({node.all_input_nodes[0] if node.target is operator.getitem else node for node in nodes})


class _Splicer:
    def __init__(self, shadow: Shadow, report: GraphReport) -> None:
        self._shadow, self._report = shadow, report
        self._successors: dict[fx.Node, fx.Node] = {}
        self.calls: list[Call] = []

    def splice(self, fusion: Fusion) -> None:
        """Tries one kernel for the fusion, then one without the neighbours, then one for each part."""
        if not (refusal := self._fuse(fusion.steps, fusion.stored, fusion.rows)):
            return
        used = [result for step in fusion.parts for result in step.results if result.used]
        left = {}
        if self._fuse(fusion.parts, used, fusion.rows):
            for step in fusion.parts:
                stored = [result for result in step.results if result.replaces]
                if (reason := self._fuse([step], stored, fusion.rows)) and not step.is_a(ops.FusedAdd):
                    left[step] = (
                        f"{'quantisation' if step.is_a(ops.Quantization) else 'norm'} not raised: {reason}"
                    )
        if not left and refusal != _LATE_OPERAND:
            what = "not fused with all its neighbours" if fusion.parts else "row op not raised"
            left[(fusion.parts or fusion.steps)[0]] = f"{what}: {refusal}"
        for step, reason in left.items():
            self._report.add_left(self._shadow.node(step.anchor), reason)

    def _fuse(self, steps: Sequence[Step], stored: Sequence[Result], rows: Shape) -> str | None:
        """Replaces `steps` by one kernel, or returns why it cannot."""
        needed = {result: self._nodes(result) for result in stored}
        replaced = [node for nodes in needed.values() for node in nodes]
        if not replaced:
            return None
        results = [result for step in steps for result in step.results]
        operands = {step: [self._input(operand, results) for operand in step.operands] for step in steps}
        inputs = list(dict.fromkeys(o for each in operands.values() for o in each if isinstance(o, _Input)))
        inputs.sort(key=lambda each: each.type.shape != rows)
        if not hoist((each.source for each in inputs if isinstance(each.source, fx.Node)), replaced):
            return _LATE_OPERAND

        numbers = {value: number for number, value in enumerate([*inputs, *results])}
        fixed = any(step.is_a(ops.GroupNorm) for step in steps)  # Its groups' axes must stay static.
        body = [
            Op(
                step.op,
                [numbers[o] for o in operands[step]],
                _result_types(step, rows, fixed),
                step.attributes,
            )
            for step in steps
        ]
        types = [each.type if fixed else _general(each.type, rows) for each in inputs]
        editor, device = Editor(min(replaced)), replaced[0].meta["val"].device
        arguments = [_argument(editor, each, device) for each in inputs]
        try:
            text = describe(types, body, [numbers[result] for result in needed])
            require_buildable(text, [value_of(each).shape for each in arguments], device)
        except NormError as error:
            erase_unused(editor.made)
            return reason_of(error)
        call = editor.call(KERNEL, text, arguments, _order(needed, rows))
        anchor = next((step for step in steps if step.is_a(ops.Normalization)), steps[-1]).anchor
        early = takewhile(lambda step: step.is_a(ops.FusedAdd) or not step.is_a(ops.LAYER_OPS), steps)
        front = [step for step in early if step.results[0].type.shape == rows]
        covered = (covered_nodes(each, self._shadow) for each in (steps, front))
        self.calls.append(Call(call, self._shadow.node(anchor), *covered))
        for position, (result, nodes) in enumerate(needed.items()):
            value = editor.permute(editor.call(operator.getitem, call, position), result.order)
            if nodes and value_of(nodes[0]).dtype is torch.uint8:  # A kernel stores its bits as int8.
                value = editor.call(torch.ops.aten.view.dtype, value, torch.uint8)
            # Nodes that had separate memory get separate copies, since the caller may write to one.
            copies: dict[torch.UntypedStorage, fx.Node] = {}
            for node in nodes:
                if (memory := node.meta["val"].untyped_storage()) not in copies:
                    copies[memory] = editor.call(torch.ops.aten.clone.default, value) if copies else value
                self._successors[node] = editor.like(copies[memory], node)
        for node in replaced:
            node.replace_all_uses_with(self._successors[node])
        return None

    def _nodes(self, result: Result) -> list[fx.Node]:
        return [node for value in result.replaces for node in self._shadow.tensors(value)]

    def _input(self, operand: Operand, inside: Collection[Result]) -> _Input | Result:
        source = operand.source
        if isinstance(source, int | float):
            return _Input(source, operand.type, ())
        if isinstance(source, Result) and source in inside:
            return source
        node = (self._nodes(source) if isinstance(source, Result) else self._shadow.tensors(source))[0]
        return _Input(self._successors.get(node, node), operand.type, operand.order)


def _any_rows(shape: Shape) -> Shape:
    """Makes the leading axes dynamic, so that one kernel serves every batch and sequence length."""
    return (*[None] * (len(shape) - 1), *shape[-1:])


def _any_columns(shape: Shape) -> Shape:
    """Makes the leading axes of a weight or a scale dynamic, except those of size 1, which broadcast."""
    return (*(1 if size == 1 else None for size in shape[:-1]), *shape[-1:])


def _general(type_: Tensor, rows: Shape) -> Tensor:
    has_all_rows = type_.shape == rows or (type_.shape[:-1] == rows[:-1] and type_.shape[-1:] != (1,))
    return replace(type_, shape=(_any_rows if has_all_rows else _any_columns)(type_.shape))


def _result_types(step: Step, rows: Shape, is_fixed: bool) -> list[Tensor]:
    if is_fixed:
        return [result.type for result in step.results]
    if step.is_a(ops.LAYER_OPS):  # Its scales and statistics follow the rows too.
        return [replace(result.type, shape=_any_rows(result.type.shape)) for result in step.results]
    return [_general(result.type, rows) for result in step.results]


def _argument(editor: Editor, argument: _Input, device: torch.device) -> fx.Node:
    source, type_, order = argument
    dtype = DTYPES[type_.element]
    if not isinstance(source, fx.Node):
        return editor.call(torch.ops.aten.full.default, list(type_.shape), source, dtype=dtype, device=device)
    if value_of(source).is_complex():
        source = editor.call(torch.ops.aten.view_as_real.default, source)
    node = editor.permute(editor.reshape(source, shapes.permuted(type_.shape, order)), shapes.inverse(order))
    node = editor.convert(node, dtype, device)
    # The runtime would copy rows that are not packed. In the graph, Inductor can fuse that copy away.
    return node if _has_packed_rows(order_of(node)) else editor.reorder(node, range(len(type_.shape)))


def _order(needed: Mapping[Result, Sequence[fx.Node]], rows: Shape) -> list[int]:
    """Returns the axis order in which the results need no copy, or [] if that is the contiguous one."""
    orders = (
        [result.order[axis] if result.order else axis for axis in order_of(node)]
        for result, nodes in needed.items()
        for node in nodes
        if shape_of(node) == shapes.permuted(rows, result.order)
    )
    order = next(orders, [])
    return order if _has_packed_rows(order) and order != sorted(order) else []


def _has_packed_rows(order: Sequence[int]) -> bool:
    return not order or order[-1] == len(order) - 1
