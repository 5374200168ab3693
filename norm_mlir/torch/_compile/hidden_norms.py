"""Reports the norms that no graph shows, as PyTorch runs them inside a larger op or outside any graph."""

import re

from torch import fx
from torch._dynamo import utils

from norm_mlir.torch._compile.report import GraphReport

_FAST_PATH = (
    "2 norms not raised: they are inside PyTorch's fast path for nn.TransformerEncoderLayer, which is "
    "one op; torch.backends.mha.set_fastpath_enabled(False) turns that off"
)
_OPTION = "skip_fwd_side_effects_in_bwd_under_checkpoint"
_SIDE_EFFECT = (
    "any norms inside a checkpoint, or another higher-order op, are not raised: Dynamo met a side effect "
    f"there, and so does not compile it; torch._dynamo.config.{_OPTION} = True allows one in a checkpoint"
)

_reported_breaks: list[object] = []


def report_fast_paths(graph: fx.Graph, report: GraphReport) -> None:
    """Reports each encoder layer that is a single op, in Dynamo's graph or in an ATen one."""
    for node in graph.nodes:
        if node.op == "call_function" and "_transformer_encoder_layer_fwd" in str(node.target):
            report.add_left(node, _FAST_PATH)


def report_skipped_checkpoints(report: GraphReport) -> None:
    """Reports the checkpoints that Dynamo has given up on since the last call.

    They run in eager PyTorch, and no backend sees their code. Dynamo's own records are the only trace.
    """
    count = sum(n for message, n in utils.counters["unimplemented"].items() if _OPTION in message)
    ours = utils.counters["norm_mlir"]  # It is cleared together with Dynamo's.
    if count > ours["side_effects"]:
        report.add_left(None, _SIDE_EFFECT)
    ours["side_effects"] = count

    known = set(map(id, _reported_breaks))
    for each in utils.graph_break_reasons:
        if id(each) in known or _OPTION in each.reason:
            continue
        if any(
            re.search(r"\b(checkpoint|\w+_checkpointing_func)\(", f.line or "") for f in each.user_stack[:-1]
        ):
            last, cause = each.user_stack[-1], each.reason.partition("\n")[0]
            report.add_left(
                None,
                f"{last.filename}:{last.lineno}: any norms inside this checkpoint are not raised: it runs in "
                f"eager PyTorch because of a graph break ({cause}); move that code out of the checkpoint",
            )
    _reported_breaks[:] = utils.graph_break_reasons
