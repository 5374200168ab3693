"""Replaces the attention of an ATen graph by kernel calls.

`forms` recognises it, and `operands` finds the tensors that the kernel should read.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.targets.records import TileHeuristics
from norm_mlir.torch._api.attention import attention_types
from norm_mlir.torch._compile.attention.forms import Form, find_form
from norm_mlir.torch._compile.attention.operands import (
    Source,
    batch_and_heads,
    build_mask,
    build_sinks,
    is_readable,
    sources,
)
from norm_mlir.torch._compile.buildable import reason_of
from norm_mlir.torch._compile.duplicates import merge_duplicates
from norm_mlir.torch._compile.editing import Editor, erase_behind, erase_unused, order_of, typical, value_of
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.tile_calls import TRAINS, Inserter
from norm_mlir.torch._compile.views import Left, reshaped, sizes_of
from norm_mlir.torch._execution.description import describe_attention, signature

_HALVES = (torch.float16, torch.bfloat16)
_HEADS_FIRST = (0, 2, 1, 3)


def replace_attention(
    graph: fx.Graph, inserter: Inserter, trains: Container[fx.Node], report: GraphReport
) -> None:
    """`trains` holds the nodes that need a gradient."""
    masks: list[fx.Node] = []
    for node in list(graph.nodes):
        try:
            if not node._erased and (form := find_form(node)):
                if node in trains:
                    raise Left(TRAINS)
                # Even if this attention is left to PyTorch, one copy of its mask serves all layers.
                masks += [each.tensor for each in form.masks]
                text, given = _replace(form, inserter)
                report.add_kernel(signature(text).name, node, sorted(set(form.nodes)))
                masks += [given["mask"]] if form.masks else []
        except Left as reason:
            report.add_left(
                node, f"attention not raised: {TRAINS if node in trains else reason}", warns=False
            )
        except NormError as error:
            report.add_left(node, f"attention not raised: {reason_of(error)}")
    merge_duplicates(graph, (mask for mask in masks if not mask._erased))


def _replace(form: Form, inserter: Inserter) -> tuple[str, dict[str, fx.Node]]:
    """Replaces one attention, and returns its kernel's text and operands."""
    old, leading = value_of(form.result), batch_and_heads(form)
    if old.dtype not in _HALVES:
        raise Left(f"it is in {old.dtype}, and kernels take only f16 and bf16")
    _require_few_queries(form.scores[-2], math.prod(leading), inserter.limits(old.device).tiles)
    q = _best(sources(form.q, leading, False, is_cached=False), lambda each: each.kind[0] == old.dtype)
    keys, values = sources(form.k, leading, form.is_spelt_out, True), sources(form.v, leading, False, True)
    values = [each for each in values if each.factor == 1 and each.kind[0] != torch.float32]
    k = _best(keys, lambda each: any(each.kind == other.kind for other in values))
    v = _best(values, lambda each: each.kind == k.kind)
    size, attributes = q.sizes[q.axes[3]], dict(form.attributes)
    if q.factor * k.factor != 1:
        attributes["scale"] = q.factor * k.factor * (attributes["scale"] or size**-0.5)
    editor = Editor(form.result)
    try:
        given = {role: source.build(editor) for role, source in zip("qkv", (q, k, v))}
        if form.masks:
            given["mask"] = build_mask(editor, form, old.dtype)
        if form.sinks:
            given["sinks"] = build_sinks(editor, form.sinks, leading[1])
        if sizes_of(given["v"])[-1] != size:
            raise Left("its values are not as long as its keys")
        types = inserter.types(attention_types({role: value_of(node) for role, node in given.items()}), given)
        text = describe_attention(types, False, **attributes)
        order = [_HEADS_FIRST[axis] for axis in (order_of(form.result) if old.ndim == 4 else range(4))]
        (out,) = inserter.call(editor, text, list(given.values()), [order if order[-1] == 3 else range(4)])
        out = reshaped(editor, editor.permute(out, _HEADS_FIRST), sizes_of(form.result))
    except (Left, NormError):
        erase_unused(editor.made)
        raise
    form.result.replace_all_uses_with(editor.like(out, form.result))
    erase_behind(form.nodes)
    return text, given


def _require_few_queries(queries: Any, heads: Any, limits: TileHeuristics) -> None:
    """Raises `Left` if PyTorch is faster at this many queries. `heads` are those of the whole batch."""
    if not guard_or_false(queries <= limits.most_queries):
        raise Left(f"it has more than {limits.most_queries} queries, for which PyTorch's kernels are faster")
    fewer = limits.most_queries // 2
    if typical(heads) > limits.most_chunk_heads and not guard_or_false(queries <= fewer):
        many = f"more than {fewer} queries on each of more than {limits.most_chunk_heads} heads"
        raise Left(f"it has {many}, for which PyTorch's kernels are faster")


def _best(found: Sequence[Source], fits: Callable[[Source], bool]) -> Source:
    """Returns the earliest source that fits, unless a later one spares a copy."""
    fitting = [each for each in found if fits(each) and math.isfinite(each.factor)]
    if not fitting:
        raise Left("its operands are not all of one 16-bit type")
    return next(filter(is_readable, reversed(fitting)), fitting[0])
