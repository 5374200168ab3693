"""Replaces each norm in Dynamo's graph that needs a gradient with the differentiable op `norm_mlir::norm`.

The other norms wait for the functional graph, where they fuse with more of their neighbours.
"""

import operator
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from norm_mlir.dialect import ops
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.raising import Operand, Result, Site, Step, find_sites, shapes
from norm_mlir.torch._api.autograd import NORM, kernels_of
from norm_mlir.torch._compile.buildable import reason_of, require_buildable
from norm_mlir.torch._compile.editing import Editor, erase_unused, hoist, order_of, shape_of, value_of
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.shadow import Shadow
from norm_mlir.torch._compile.splice import covered_nodes
from norm_mlir.torch._compile.trace_aten import Expansion, name_of
from norm_mlir.torch._execution.arrays import DTYPES

_aten = torch.ops.aten
_CLONE = _aten.clone.default
_COPIES = (_CLONE, _aten.view.default, _aten._unsafe_view.default, _aten.alias.default)
"""The ops that keep the elements and their order."""


class _Left(Exception):
    """Raised with the reason why a norm is left to PyTorch."""


def rewrite_before_autograd(module: fx.GraphModule, f32_statistics: bool, report: GraphReport) -> None:
    """Rewrites `module`, and the graphs inside it."""
    seen: set[fx.GraphModule] = set()
    obstacle = _obstacle(module)

    def rewrite(part: fx.GraphModule) -> None:
        if part not in seen and any(map(_has_history, part.graph.nodes)):
            seen.add(part)
            _rewrite(Expansion(part, rewrite), f32_statistics, obstacle, report)
            part.recompile()

    rewrite(module)


def _obstacle(module: fx.GraphModule) -> str | None:
    """Returns why our kernels cannot train this graph, if it asks for more than a first derivative."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if name_of(node).endswith("enter_dual_level"):
            return "its graph uses forward-mode differentiation, which our kernels lack"
        if name_of(node) == "grad" and node.kwargs.get("create_graph"):
            return "its graph asks for a second derivative, which our kernels lack"
    return None


def _has_history(node: fx.Node) -> bool:
    """Returns whether autograd records `node`. `requires_grad` would also be true under `no_grad`."""
    return any(getattr(each, "grad_fn", None) for each in tree_leaves(node.meta.get("example_value")))


def _rewrite(expansion: Expansion, f32_statistics: bool, obstacle: str | None, report: GraphReport) -> None:
    with session() as context:
        shadow = Shadow(expansion.graph, context)
        findings = find_sites(
            shadow.function, f32_statistics=f32_statistics, unseen=shadow.unseen, trains=True
        )
        splicer = _TrainingSplicer(expansion, shadow)
        for miss in findings.near_misses:
            if miss.message.startswith("norm") and (node := shadow.node(miss.op)) in expansion.trained:
                report.add_left(node, miss.message, [*node.all_input_nodes, *node.users])
        for site in findings.sites:
            if (node := shadow.node(site.norm.anchor)) in expansion.trained:
                try:
                    if refusal := obstacle or site.gradient_differs:
                        raise _Left(refusal)
                    steps = splicer.splice(site)
                except _Left as reason:
                    report.add_left(node, f"norm not raised: {reason}", covered_nodes([site.norm], shadow))
                else:
                    name = "add_" * (len(steps) - 1) + _kind(site.norm)
                    report.add_kernel(f"{name} and its backward kernel", node, covered_nodes(steps, shadow))
    erase_unused(expansion.expanded)


class _TrainingSplicer:
    def __init__(self, expansion: Expansion, shadow: Shadow) -> None:
        self._expansion, self._shadow = expansion, shadow
        self._successors: dict[fx.Node, fx.Node] = {}
        self._harmless = set(expansion.harmless)

    def splice(self, site: Site) -> list[Step]:
        """Replaces the site's norm, with its add if possible, and returns the steps that were replaced."""
        first, norm = site.steps[0], site.norm
        if norm.operands[0].source is first.results[0]:
            with suppress(_Left):  # The add then stays outside.
                self._replace(norm, first)
                return [first, norm]
        self._replace(norm, None)
        return [norm]

    def _replace(self, norm: Step, add: Step | None) -> None:
        results = [norm.results[0], *(add.results if add else ())]
        replaced = dict(enumerate(map(self._original, results)))
        operands = [*(add.operands if add else (norm.operands[0], None)), *norm.operands[1:], None, None][:4]
        inputs = [self._input(operand) for operand in operands]
        statistics = {
            position: self._original(result)
            for position, result in enumerate(norm.results[1:], len(results))
            if result.used
        }
        self._check([node for node in inputs if node], [*replaced.values()], [*statistics.values()])
        replaced |= statistics

        editor = Editor(min(replaced.values()))
        arguments = [
            node and operand and editor.reshape(_unchanging(editor, node), operand.type.shape)
            for node, operand in zip(inputs, operands)
        ]
        try:
            values = _call(editor, norm, add, arguments, replaced)
        except NormError as error:
            erase_unused(editor.made)
            raise _Left(reason_of(error)) from None
        successors = {
            old: editor.like(_unchanging(editor, new, old), old)
            for old, new in zip(replaced.values(), values)
        }
        if any(_placements(old) != _placements(new) for old, new in successors.items()):
            erase_unused(editor.made)
            raise _Left("its result is a DTensor that our kernel would have placed otherwise")
        for old, new in successors.items():
            old.replace_all_uses_with(new)
        self._successors |= successors
        self._harmless.update(editor.made)

    def _original(self, source: Any) -> fx.Node:
        """Returns Dynamo's node for a value. An op such as `rms_norm` may copy its operand or its result."""
        sources, is_result = self._expansion.sources, isinstance(source, Result)
        pending = [
            node
            for value in (source.replaces if is_result else [source])
            for node in self._shadow.tensors(value)
        ]
        for node in pending:
            if node in sources:
                return sources[node]
            if is_result:
                pending += [user for user in node.users if user.target in _COPIES]
            elif node.target in _COPIES:
                pending.append(node.all_input_nodes[0])
        raise _Left("it needs a gradient, and is a step inside an op that does more")

    def _input(self, operand: Operand | None) -> fx.Node | None:
        if operand is None or isinstance(operand.source, int | float):  # A weight of ones.
            return None
        node = self._original(operand.source)
        return self._successors.get(node, node)

    def _check(
        self, inputs: Sequence[fx.Node], replaced: Sequence[fx.Node], statistics: Sequence[fx.Node]
    ) -> None:
        """Raises `_Left` unless one op, placed at the first result, can safely read all the inputs."""
        y, *total = replaced
        if any(value_of(node).device != value_of(y).device for node in inputs):
            raise _Left("its operands are on several devices")
        steps = self._steps(y, inputs)
        if any(map(_is_ever_written, (*inputs, *steps - {y}))) and not self._is_harmless(min(steps), y):
            raise _Left("it needs a gradient, and its operands may be written while it runs")
        if any(map(_is_watched, {*steps, *total} - {y})):
            raise _Left("a hook or autograd.grad asks for the gradient of one of its steps")
        for node in total:
            if node in self._successors or not self._is_harmless(node, y):
                raise _Left
        if not hoist(inputs, [*replaced, *statistics]):
            raise _Left("an operand is computed after it")

    def _steps(self, y: fx.Node, inputs: Collection[fx.Node]) -> set[fx.Node]:
        steps, pending = set(), [y]
        while pending:
            node = pending.pop()
            if node not in steps and node not in inputs and node in self._expansion.expanded:
                steps.add(node)
                pending += node.all_input_nodes
        return steps

    def _is_harmless(self, first: fx.Node, last: fx.Node) -> bool:
        while first is not last and first in self._harmless:
            first = first.next
        return first is last


def _kind(norm: Step) -> str:
    return "layernorm" if norm.is_a(ops.LayerNorm) else "rmsnorm"


def _call(
    editor: Editor, norm: Step, add: Step | None, arguments: Sequence[Any], wanted: Collection[int]
) -> list[fx.Node]:
    """Calls the op, and returns the `wanted` ones of y, the sum and the statistics.

    A transposed x is given in the order of its memory, which the results then keep.
    """
    x, residual, *parameters = arguments
    axes = order_of(x)
    has_wide_parameter = any(len(shape_of(each)) > 1 for each in parameters if each)
    if axes == sorted(axes) or axes[-1] != len(axes) - 1 or has_wide_parameter:
        axes = []
    options: Any = norm.attributes
    given: Any = (
        *(rows and editor.permute(rows, axes) for rows in (x, residual)),
        *parameters,
        _kind(norm),
        float(options["eps"]),
        add and DTYPES[add.results[0].type.element],
        True,
        float(options.get("weight_offset", 0)),
        DTYPES.get(options.get("round_before_weight")),
        DTYPES[norm.results[0].type.element],
    )
    for text, input_shapes in kernels_of(*fx.map_arg(given, value_of)):
        require_buildable(text, input_shapes, value_of(x).device)
    call = editor.call(NORM, *given)
    results = [editor.call(operator.getitem, call, position) for position in wanted]
    return [editor.permute(result, shapes.inverse(axes)) for result in results]


def _is_watched(node: fx.Node) -> bool:
    """Returns whether a hook or `autograd.grad` wants the gradient of `node`, which a kernel skips."""
    return any(word in name_of(user) for user in node.users for word in ("hook", "grad"))


def _is_ever_written(node: fx.Node) -> bool:
    """Returns whether any op of the graph mutates `node`, going by its fake tensor's version."""
    return bool(getattr(value_of(node), "_version", 0))


def _unchanging(editor: Editor, node: fx.Node, original: fx.Node | None = None) -> fx.Node:
    """Clones `node` if the model mutates it, to protect what autograd saves. Inductor drops the clone."""
    return editor.call(_CLONE, node) if _is_ever_written(original or node) else node


def _placements(node: fx.Node) -> Any:
    return getattr(value_of(node), "placements", None)
