"""Turns the graph of a module's `forward` into a function that calls `rms_norm` or `layer_norm`."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.raising import F32_STATISTICS, Operand, Result, Site, find_sites, shapes
from norm_mlir.torch._api.autograd import kernels_of
from norm_mlir.torch._api.functional import layer_norm, rms_norm
from norm_mlir.torch._compile.buildable import reason_of, require_buildable
from norm_mlir.torch._compile.editing import (
    Editor,
    erase_unused,
    hoist,
    is_view,
    order_of,
    shape_of,
    value_of,
)
from norm_mlir.torch._compile.shadow import Shadow
from norm_mlir.torch._execution.arrays import DTYPES
from norm_mlir.torch._execution.custom_ops import KERNEL
from norm_mlir.torch._patch.calls import Call
from norm_mlir.torch._patch.tracing import Trace

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default)


class Plan(NamedTuple):
    run: Callable[..., Any]
    """Takes the values of a `Call`, and returns what the module does."""
    summary: str


def make_plan(trace: Trace, call: Call, f32_statistics: bool) -> Plan | str | None:
    """Returns a plan, or the reason why the module's norm stays with PyTorch, or None if it has no norm."""
    graph = trace.module.graph
    if graph.find_nodes(op="call_function", target=KERNEL):
        return "it already runs in our kernels"
    with session() as context:
        shadow = Shadow(graph, context)
        found = find_sites(shadow.function, f32_statistics=f32_statistics, unseen=shadow.unseen, trains=True)
        if not found.sites:
            misses = (miss.message for miss in found.near_misses if miss.message.startswith("norm"))
            reason = next(misses, "").removeprefix("norm not raised: ")
            return reason.replace(F32_STATISTICS, "f32_statistics") or None
        refusals = [trace.objection, *(site.gradient_differs for site in found.sites)]
        if refusal := next(filter(None, refusals), None):
            return refusal.removeprefix("it needs a gradient, and ")
        successors: dict[fx.Node, fx.Node] = {}
        try:
            kernels = [_replace(site, shadow, successors) for site in found.sites]
        except NormError as error:
            return reason_of(error)
        erase_unused(shadow.copied)
    graph.eliminate_dead_code()
    others = [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    others = [
        node for node in others if isinstance(value_of(node), torch.Tensor | tuple) and not is_view(node)
    ]
    for node in others:
        if torch.Tag.pointwise not in node.target.tags and node.target not in _COPIES:
            return f"its forward does more than a norm and elementwise steps, such as {_name(node)}"
    summary = " and ".join(kernels)
    if others:
        summary += f"; PyTorch still runs {', '.join(dict.fromkeys(map(_name, others)))}"
    return Plan(_runnable(trace.module, call.autocast[0] if call.autocast and others else None), summary)


def _name(node: fx.Node) -> str:
    return "a copy" if node.target in _COPIES else str(node.target).split(".")[1]


def _runnable(module: fx.GraphModule, autocast_device: str | None) -> Callable[..., Any]:
    for node in module.graph.nodes:
        node.meta.clear()
        # A call's tensors may have gaps that the traced ones had not, and then a view needs a copy.
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default
    # Under Dynamo the traced module would generate its code at the first call, which Dynamo cannot follow.
    forward: Callable[..., Any] = fx.GraphModule(module, module.graph).forward
    if autocast_device is None:
        return forward

    def run(*values: Any) -> Any:
        with torch.autocast(autocast_device, enabled=False):  # The graph holds autocast's casts.
            return forward(*values)

    return run


def _replace(site: Site, shadow: Shadow, successors: dict[fx.Node, fx.Node]) -> str:
    """Replaces the site's norm and its residual add by one call, and returns a description of that call."""

    def nodes(source: Any) -> list[fx.Node]:
        values = source.replaces if isinstance(source, Result) else [source]
        return [node for value in values for node in shadow.tensors(value)]

    def source(operand: Operand | None) -> fx.Node | None:
        if operand is None or isinstance(operand.source, int | float):  # A weight of ones.
            return None
        node = nodes(operand.source)[0]
        return successors.get(node, node)

    norm, add = site.norm, site.steps[0]
    if any(result.used for result in norm.results[1:]):
        raise NormError("its forward uses the norm's statistics again")
    adds = norm.operands[0].source is add.results[0] and successors.keys().isdisjoint(nodes(add.results[0]))
    operands = [*(add.operands if adds else (norm.operands[0], None)), *norm.operands[1:], None, None][:4]
    replaced = [nodes(step.results[0]) for step in (norm, add)[: 1 + adds]]
    sources, olds = list(map(source, operands)), [node for each in replaced for node in each]
    if not hoist(filter(None, sources), olds):
        raise NormError("an operand of its norm is computed after it")

    editor = Editor(min(olds))
    arguments: list[Any] = [n and o and editor.reshape(n, o.type.shape) for n, o in zip(sources, operands)]
    x, residual, weight, bias = arguments
    attributes: Any = norm.attributes
    function = layer_norm if norm.is_a(ops.LayerNorm) else rms_norm
    options = {
        "eps": float(attributes["eps"]),
        "residual_dtype": DTYPES[add.results[0].type.element] if adds else None,
        "round_sum": True,
        "weight_offset": float(attributes.get("weight_offset", 0)),
        "round_before_weight": DTYPES.get(attributes.get("round_before_weight")),
        "dtype": DTYPES[norm.results[0].type.element],
    }
    tensors = [each and value_of(each) for each in arguments]
    for text, sizes in kernels_of(*tensors, function.__name__.replace("_", ""), *options.values()):
        require_buildable(text, sizes, value_of(x).device)

    # A transposed x is given in the order of its memory, which the results then keep without a copy.
    axes = order_of(x)
    has_wide_parameter = any(len(shape_of(each)) > 1 for each in (weight, bias) if each)
    if axes == sorted(axes) or axes[-1] != len(axes) - 1 or has_wide_parameter:
        axes = []
    x, residual = (rows and editor.permute(rows, axes) for rows in (x, residual))
    with torch.no_grad():
        y = editor.call(function, x, weight, bias=bias, residual=residual, **options)
    results = [editor.call(operator.getitem, y, position) for position in range(2)] if adds else [y]
    for result, each in zip(results, replaced):
        for old in each:
            successors[old] = editor.like(editor.permute(result, shapes.inverse(axes)), old)
            old.replace_all_uses_with(successors[old])
    shown = ["residual"] * adds
    shown += [f"{name}={options[name]:g}" for name in ("eps", "weight_offset") if options[name]]
    shown += [f"{name}={options[name]}" for name in ("round_before_weight",) if options[name]]
    return f"{function.__name__}({', '.join(shown)})"
