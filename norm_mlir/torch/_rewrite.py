"""Replaces the norms of an ATen graph by kernel calls, and warns of each one that it leaves."""

import re
import warnings

from torch import fx
from torch._guards import TracingContext

from norm_mlir.dialect.context import session
from norm_mlir.passes.raising import F32_STATISTICS, find_sites
from norm_mlir.torch._shadow import Shadow
from norm_mlir.torch._splice import splice

F32_STATISTICS_OPTION = "norm.f32_statistics"


class LeftToPyTorchWarning(UserWarning):
    """A norm, or something much like one, does not run in our kernels."""


def rewrite(graph: fx.Graph, f32_statistics: bool) -> None:
    """`graph` comes from AOTAutograd: it is functional, and its nodes have fake values."""
    training = _needing_gradients(graph)
    with session() as context:
        if training and _has_norm(Shadow(graph, context), training, f32_statistics):
            warn_of_gradients()
        shadow = Shadow(graph, context, left_out=training)
        findings = find_sites(shadow.function, f32_statistics=f32_statistics, unseen=shadow.unseen)
        left = [(shadow.node(miss.op), miss.message) for miss in findings.near_misses]
        fusions = []
        for fusion in findings.fusions:
            node = shadow.node(fusion.parts[0].anchor)
            value = node.meta["val"]
            device = (value[0] if isinstance(value, tuple | list) else value).device
            if device.type in ("cpu", "cuda"):
                fusions.append(fusion)
            else:
                left.append((node, f"not raised: kernels run on cpu and cuda, not on {device}"))
        if fusions:
            splice(fusions, shadow)
    for node, message in left:
        places = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
        where = f"{':'.join(places[-1])}: " if places else ""
        message = message.replace(F32_STATISTICS, F32_STATISTICS_OPTION)
        warnings.warn(where + message, LeftToPyTorchWarning, stacklevel=1)


def _has_norm(shadow: Shadow, among: set[fx.Node], f32_statistics: bool) -> bool:
    sites = find_sites(shadow.function, f32_statistics=f32_statistics).sites
    return any(shadow.node(site.norm.anchor) in among for site in sites)


def warn_of_gradients() -> None:
    warnings.warn(
        "norm-mlir has no backward kernels, and leaves each norm that needs a gradient to PyTorch; "
        "for inference, call the model under torch.no_grad()",
        LeftToPyTorchWarning,
        stacklevel=1,
    )


def _needing_gradients(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of a backward graph, or those of a forward graph that follow from a trainable input."""
    inputs = graph.find_nodes(op="placeholder")
    if any(node.name.startswith("tangents") for node in inputs):
        return set(graph.nodes)
    primals = [node for node in inputs if node.name.startswith("primals")]
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is not None and len(metadata.input_info) == len(primals):
        primals = [node for node, info in zip(primals, metadata.input_info) if info.requires_grad]
    found = set(primals)
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
