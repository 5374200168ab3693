"""Replaces the norms of an ATen graph by kernel calls, and reports each one that it leaves."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import fx
from torch._guards import TracingContext

from norm_mlir.dialect import ops
from norm_mlir.dialect.context import session
from norm_mlir.lowering import environment
from norm_mlir.passes.raising import find_sites
from norm_mlir.passes.raising.take import ALL, NORMS
from norm_mlir.torch._compile.attention import replace_attention
from norm_mlir.torch._compile.hidden_norms import report_fast_paths
from norm_mlir.torch._compile.joining import join_calls
from norm_mlir.torch._compile.linear import replace_linears
from norm_mlir.torch._compile.linear.recutting import recut
from norm_mlir.torch._compile.linear.stability import mark_stable_weights
from norm_mlir.torch._compile.positions import simplify_positions
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.shadow import Shadow
from norm_mlir.torch._compile.splice import covered_nodes, splice
from norm_mlir.torch._compile.stores import add_stores
from norm_mlir.torch._compile.tile_calls import Inserter
from norm_mlir.torch._execution.custom_ops import KERNEL, KERNEL_OUT
from norm_mlir.torch._execution.description import signature

_FOR_INFERENCE = "for inference, call the model under torch.no_grad()"
_TOO_LATE = (
    "norm not raised: it follows from a trainable tensor, and autograd has already traced it; "
    f"only the backends train, and {_FOR_INFERENCE}"
)
_UNFOLLOWED = (
    "norm not raised: it follows from a trainable tensor, and not all its steps can be followed before "
    f"autograd, as when one is detached, under torch.no_grad() or in a torch.func transform; {_FOR_INFERENCE}"
)
_QUANTISER = (
    f"quantisation not raised: it follows from a trainable tensor in a graph that trains; {_FOR_INFERENCE}"
)


@dataclass(frozen=True)
class Settings:
    """What the user has asked of a backend, or of `InductorPass`."""

    f32_statistics: bool
    explain: bool
    take: str

    @property
    def explains(self) -> bool:
        return self.explain or environment.explain()


def rewrite(graph: fx.Graph, settings: Settings, reported: Collection[str | None] | None = None) -> None:
    """Rewrites a graph from AOTAutograd, which is functional and whose nodes have fake values.

    A backend has seen the graph before autograd, and gives the stack traces of what it `reported` then.
    """
    if any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
        return  # A backward graph holds only gradients, and copies of what its forward graph has reported.
    training = _needing_gradients(graph)
    report = GraphReport("forward pass after autograd" if training else "inference", settings.explains)
    for node in graph.nodes:
        if node.target in (KERNEL, KERNEL_OUT):
            report.add_kernel(signature(node.args[0]).name, node, [])
    if reported is None:
        report_fast_paths(graph, report)
    products = []
    if settings.take == ALL:
        if not training:
            simplify_positions(graph)
        replace_attention(graph, Inserter(), training, report)
        products = replace_linears(graph, Inserter(), training, report)
    with session() as context:
        if training:
            too_late = _TOO_LATE if reported is None else _UNFOLLOWED
            for node, others, reason in _left_among(training, Shadow(graph, context), settings, too_late):
                is_known = any(each.meta.get("stack_trace") in (reported or ()) for each in (node, *others))
                if not (is_known and reason.startswith("norm")):
                    report.add_left(node, reason)
        shadow = Shadow(graph, context, left_out=training)
        findings = find_sites(
            shadow.function,
            f32_statistics=settings.f32_statistics,
            take=settings.take,
            unseen=shadow.unseen,
            products=shadow.inputs_among({result for call in products for result in call.results}),
        )
        for miss in findings.near_misses:
            report.add_left(shadow.node(miss.op), miss.message)
        calls = splice(findings.fusions, shadow, report) if findings.fusions else []
        if products:
            products, calls = recut(products, calls)
            mark_stable_weights(graph, products)
        add_stores(graph, calls, settings.take != NORMS, training, report)
        for call in sorted([*products, *join_calls(calls, products)], key=lambda call: call.node):
            report.add_kernel(signature(call.text).name, call.anchor, call.covered)
    report.issue()


def _left_among(
    nodes: set[fx.Node], shadow: Shadow, settings: Settings, too_late: str
) -> Iterator[tuple[fx.Node, list[fx.Node], str]]:
    """Yields each norm or quantiser among `nodes`: its anchor, its other nodes, and why it is left.

    `too_late` is the reason for a norm that has nothing else wrong with it.
    """
    findings = find_sites(shadow.function, f32_statistics=settings.f32_statistics)
    for step in (step for fusion in findings.fusions for step in fusion.parts):
        if step.is_a((ops.Normalization, ops.Quantization)) and (node := shadow.node(step.anchor)) in nodes:
            reason = too_late if step.is_a(ops.Normalization) else _QUANTISER
            yield node, covered_nodes([step], shadow), reason
    for miss in findings.near_misses:
        if miss.message.startswith(("norm", "quant")) and (node := shadow.node(miss.op)) in nodes:
            reason = miss.message
            if "has another user" in reason:  # That user is autograd, which saves such values.
                reason = too_late if reason.startswith("norm") else _QUANTISER
            yield node, [*node.all_input_nodes, *node.users], reason


def _needing_gradients(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes of a forward graph that follow from a trainable input."""
    primals = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("primals")]
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is not None and len(metadata.input_info) == len(primals):
        primals = [node for node, info in zip(primals, metadata.input_info) if info.requires_grad]
    found = set(primals)
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
