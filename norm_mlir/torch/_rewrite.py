"""Replaces the norms of an ATen graph by kernel calls, and warns of each one that it leaves."""

import re
import warnings

import torch
from torch import fx
from torch._guards import TracingContext

from norm_mlir.dialect.context import session
from norm_mlir.passes.raising import F32_STATISTICS, find_sites
from norm_mlir.torch._shadow import Shadow
from norm_mlir.torch._splice import splice

F32_STATISTICS_OPTION = "norm.f32_statistics"
_TOO_LATE = (
    "norm not raised: it follows from a trainable tensor, and autograd has already traced it; "
    "only the backends train, and for inference call the model under torch.no_grad()"
)


class LeftToPyTorchWarning(UserWarning):
    """A norm, or something much like one, does not run in our kernels."""


def rewrite(graph: fx.Graph, f32_statistics: bool) -> None:
    """`graph` comes from AOTAutograd: it is functional, and its nodes have fake values."""
    training = _needing_gradients(graph)
    with session() as context:
        missed = _norms_among(training, Shadow(graph, context), f32_statistics) if training else []
        shadow = Shadow(graph, context, left_out=training)
        findings = find_sites(shadow.function, f32_statistics=f32_statistics, unseen=shadow.unseen)
        left = [(node, _TOO_LATE) for node in missed]
        left += [(shadow.node(miss.op), miss.message) for miss in findings.near_misses]
        fusions = []
        for fusion in findings.fusions:
            node = shadow.node(fusion.parts[0].anchor)
            value = node.meta["val"]
            device = (value[0] if isinstance(value, tuple | list) else value).device
            if refusal := refusal_of_device(device):
                left.append((node, refusal))
            else:
                fusions.append(fusion)
        if fusions:
            splice(fusions, shadow)
    for node, message in left:
        warn_at(node, message)


def refusal_of_device(device: torch.device) -> str | None:
    is_served = device.type in ("cpu", "cuda")
    return None if is_served else f"not raised: kernels run on cpu and cuda, not on {device}"


def warn_at(node: fx.Node, message: str) -> None:
    places = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    where = f"{':'.join(places[-1])}: " if places else ""
    message = message.replace(F32_STATISTICS, F32_STATISTICS_OPTION)
    warnings.warn(where + message, LeftToPyTorchWarning, stacklevel=1)


def _norms_among(nodes: set[fx.Node], shadow: Shadow, f32_statistics: bool) -> list[fx.Node]:
    sites = find_sites(shadow.function, f32_statistics=f32_statistics).sites
    return [node for site in sites if (node := shadow.node(site.norm.anchor)) in nodes]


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
