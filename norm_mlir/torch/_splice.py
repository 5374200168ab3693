"""Puts a kernel call in the place of the steps that the matcher found."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.raising import Operand, Result, Site, Step
from norm_mlir.torch._arrays import DTYPES
from norm_mlir.torch._description import Op, any_columns, any_rows, describe
from norm_mlir.torch._editing import Editor, erase_unused, hoist, order_of, shape_of
from norm_mlir.torch._ops import KERNEL
from norm_mlir.torch._shadow import Shadow

_Input = tuple[fx.Node | float, Tensor, bool]
"""A node or a number to fill with, the type to bring it to, and whether it has a value for every element."""


def splice(sites: Sequence[Site], shadow: Shadow) -> None:
    splicer = _Splicer(shadow)
    sharing: dict[Step, dict[Step, None]] = {}
    for site in sites:  # Norms that are fed by one add go into one kernel.
        sharing.setdefault(site.steps[0], {}).update(dict.fromkeys(site.steps))
    for steps in sharing.values():
        splicer.splice(list(steps))
    erase_unused(shadow.copied)


class _Splicer:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._successors: dict[fx.Node, fx.Node] = {}

    def splice(self, steps: Sequence[Step]) -> None:
        """One kernel, unless an operand comes from a result through ops that the matcher could not see."""
        if self._fuse(steps, ()):
            return
        chained = [each.source for step in steps for each in step.operands if isinstance(each.source, Result)]
        for step in steps:
            self._fuse([step], chained)

    def _fuse(self, steps: Sequence[Step], also_needed: Sequence[Result]) -> bool:
        results = [result for step in steps for result in step.results]
        needed = {result: self._nodes(result) for result in results if result.used or result in also_needed}
        replaced = [node for nodes in needed.values() for node in nodes]
        if not replaced:
            return True
        operands = {
            step: [self._input(step, i, results) for i in range(len(step.operands))] for step in steps
        }
        inputs = list(
            dict.fromkeys(o for each in operands.values() for o in each if not isinstance(o, Result))
        )
        if not hoist((source for source, _, _ in inputs if isinstance(source, fx.Node)), replaced):
            return False

        numbers = {value: number for number, value in enumerate([*inputs, *results])}
        body = [
            Op(step.op, [numbers[o] for o in operands[step]], [*map(_type, step.results)], step.attributes)
            for step in steps
        ]
        types = [replace(t, shape=(any_rows if full else any_columns)(t.shape)) for _, t, full in inputs]
        text = describe(types, body, [numbers[result] for result in needed])

        editor, device = Editor(min(replaced)), replaced[0].meta["val"].device
        arguments = [_argument(editor, source, type_, device) for source, type_, _ in inputs]
        call = editor.call(KERNEL, text, arguments, _order(replaced, inputs[0][1]))
        successors: dict[fx.Node, fx.Node] = {}
        for position, nodes in enumerate(needed.values()):
            value = editor.call(operator.getitem, call, position)
            # Later views, and the caller, rely on the strides that were traced.
            successors |= {n: editor.reorder(editor.reshape(value, shape_of(n)), order_of(n)) for n in nodes}
        for old, new in successors.items():
            old.replace_all_uses_with(new)
        self._successors |= successors
        return True

    def _nodes(self, result: Result) -> list[fx.Node]:
        return [node for value in result.replaces for node in self._shadow.tensors(value)]

    def _input(self, step: Step, position: int, inside: Sequence[Result]) -> _Input | Result:
        operand: Operand = step.operands[position]
        source, is_full = operand.source, step.op.roles[position] in ("x", "residual")
        if isinstance(source, int | float):
            return source, operand.type, is_full
        if isinstance(source, Result) and source in inside:
            return source
        node = (self._nodes(source) if isinstance(source, Result) else self._shadow.tensors(source))[0]
        return self._successors.get(node, node), operand.type, is_full


def _type(result: Result) -> Tensor:
    return replace(result.type, shape=any_rows(result.type.shape))


def _argument(editor: Editor, source: fx.Node | float, type_: Tensor, device: torch.device) -> fx.Node:
    dtype = DTYPES[type_.element]
    if not isinstance(source, fx.Node):
        return editor.call(torch.ops.aten.full.default, list(type_.shape), source, dtype=dtype, device=device)
    node = editor.convert(editor.reshape(source, type_.shape), dtype, device)
    # The runtime would copy rows that are not packed. In the graph, Inductor can fuse that copy away.
    return node if _has_packed_rows(order_of(node)) else editor.reorder(node, range(len(type_.shape)))


def _order(replaced: Sequence[fx.Node], x: Tensor) -> list[int]:
    """The layout that spares the results a copy, as after a transposed x. Empty for a contiguous one."""
    order = next((order_of(node) for node in replaced if shape_of(node) == x.shape), [])
    return order if _has_packed_rows(order) and order != sorted(order) else []


def _has_packed_rows(order: Sequence[int]) -> bool:
    return not order or order[-1] == len(order) - 1
