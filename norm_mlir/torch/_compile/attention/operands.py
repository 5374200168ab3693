"""Finds attention's tensors behind the copies that a model makes of them, and gives them the op's axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from norm_mlir.torch._compile.attention.forms import Form, Masking
from norm_mlir.torch._compile.editing import Editor, is_same_size, value_of
from norm_mlir.torch._compile.views import (
    Left,
    are_same_sizes,
    argument,
    first,
    is_cast,
    keeps_order,
    number_of,
    op_name,
    permutation,
    reshaped,
    same_order,
    sizes_of,
)

_aten = torch.ops.aten
_LOWEST = torch.finfo(torch.float32).min
_HIDING = -1e9
"""A score that is replaced by this or less has no weight beside any that is kept."""


class Source(NamedTuple):
    """A tensor of four axes that an operand is made of."""

    node: fx.Node
    sizes: list[Any]
    """The shape to see `node` in."""
    axes: Sequence[int]
    """Where that shape has the batch, the positions, the heads and the columns."""
    factor: float = 1.0

    @property
    def kind(self) -> tuple[Any, ...]:
        return value_of(self.node).dtype, str(self.sizes[self.axes[2]])

    def build(self, editor: Editor) -> fx.Node:
        node = editor.permute(reshaped(editor, self.node, self.sizes), self.axes)
        return node if is_same_size(value_of(node).stride(-1), 1) else editor.reorder(node, range(4))


def batch_and_heads(form: Form) -> list[Any]:
    leading = form.scores[:-2]
    return [*leading, 1, 1][:2] if len(leading) < 2 else [leading[0], math.prod(leading[1:])]


def sources(node: fx.Node, leading: Sequence[Any], is_transposed: bool, is_cached: bool) -> list[Source]:
    """Returns the tensors that the operand `node` could be read from, the earliest last."""
    sizes = sizes_of(node)
    if len(sizes) != 4:
        if not is_same_size(math.prod(sizes[:-2]), math.prod(leading)):
            raise Left("its operands broadcast against each other")
        sizes = [*leading, *sizes[-2:]]
    found = [Source(node, sizes, (0, 3, 1, 2) if is_transposed else (0, 2, 1, 3))]
    while earlier := _earlier(found[-1], is_cached):
        found.append(earlier)
    return found


def _earlier(source: Source, is_cached: bool) -> Source | None:
    node, sizes, axes, factor = source
    if keeps_order(node):
        return source._replace(node=first(node))
    if is_cast(node):
        return source._replace(node=first(node)) if _is_widening(node) else None
    if (
        value_of(node).dtype == torch.float32
        and op_name(node) == "mul"
        and not isinstance(node.args[1], fx.Node)
    ):
        return source._replace(node=first(node), factor=factor * (number_of(node.args[1]) or math.nan))
    is_whole, head = are_same_sizes(sizes_of(node), sizes), axes[2]
    if is_whole and (moves := permutation(node)):
        return Source(first(node), sizes_of(first(node)), [moves[axis] for axis in axes], factor)
    if not is_cached or op_name(node) not in ("expand", "repeat_interleave"):
        return None
    new, old = sizes_of(node), sizes_of(first(node))
    if op_name(node) == "repeat_interleave":
        is_repeat = is_whole and isinstance(node.args[1], int) and argument(node, "dim") in (head, head - 4)
        return source._replace(node=first(node), sizes=old) if is_repeat else None
    # Each KV head is repeated along the axis after its own, or a single one along its own.
    spare = head + (len(new) == 5)
    merged = [*new[:head], math.prod(new[head : spare + 1]), *new[spare + 1 :]]
    if not are_same_sizes(merged, sizes) or not are_same_sizes(old, [*new[:spare], 1, *new[spare + 1 :]]):
        return None
    return source._replace(node=first(node), sizes=[*sizes[:head], old[head], *sizes[head + 1 :]])


def _is_widening(cast: fx.Node) -> bool:
    return bool(value_of(cast).dtype.itemsize > value_of(first(cast)).dtype.itemsize)


def is_readable(source: Source) -> bool:
    """Returns whether a kernel can read the source where it lies."""
    value = value_of(source.node)
    if not are_same_sizes(sizes_of(source.node), source.sizes):
        kept = [[size for size in each if not is_same_size(size, 1)] for each in (value.shape, source.sizes)]
        if not are_same_sizes(*kept) and not value.is_contiguous():
            return False
    columns = source.sizes[source.axes[3]]
    return any(
        is_same_size(n, columns) and is_same_size(step, 1) for n, step in zip(value.shape, value.stride())
    )


def build_mask(editor: Editor, form: Form, dtype: torch.dtype) -> fx.Node:
    """Returns one mask of four axes that does what the form's masks do. `dtype` is that of q."""
    masks = [_simplified(each) for each in form.masks]
    if all(each.fill == -math.inf for each in masks):
        shown = [
            each.tensor if each.keeps else editor.call(_aten.logical_not.default, each.tensor)
            for each in masks
        ]
        mask = functools.reduce(functools.partial(editor.call, _aten.logical_and.default), shown)
    elif len(masks) == 1 and masks[0].fill is None and not (form.is_spelt_out and dtype == torch.float16):
        mask = masks[0].tensor
    else:
        mask = _combined(editor, masks, dtype)
    sizes = [*[1] * (len(form.scores) - value_of(mask).ndim), *sizes_of(mask)]
    heads = sizes[1:-2]
    if len(sizes) > len(form.scores) or not (
        math.prod(heads) == 1 or are_same_sizes(heads, form.scores[1:-2])
    ):
        raise Left("its mask differs among only some of the heads")
    mask = reshaped(editor, mask, [sizes[0] if len(sizes) > 2 else 1, math.prod(heads), *sizes[-2:]])
    return mask if is_same_size(value_of(mask).stride(-1), 1) else editor.reorder(mask, range(4))


def _simplified(masking: Masking) -> Masking:
    """Looks through what PyTorch does to a mask for its own kernels: it widens, pads and repeats it."""
    node = masking.tensor
    while True:
        if op_name(node) in ("expand", "alias") or (is_cast(node) and _is_widening(node)):
            node = first(node)
        elif op_name(node) == "slice" and op_name(padded := first(node)) == "constant_pad_nd":
            pads: Any = padded.args[1]
            if pads[0] or len(pads) != 2 or argument(node, "start") or argument(node, "step") != 1:
                break
            if not are_same_sizes(sizes_of(node), sizes_of(first(padded))):
                break
            node = first(padded)
        else:
            break
    if masking.fill is None and value_of(node).dtype == torch.bool:
        return Masking(node, -math.inf)
    if masking.fill is None and op_name(node) == "where" and len(node.args) == 3:
        arms = list(map(number_of, node.args[1:]))
        if 0 in arms and (-math.inf in arms or _converts_boolean_mask(node)):
            return _simplified(Masking(first(node), -math.inf, keeps=arms[0] == 0))
    return masking._replace(tensor=node)


def _converts_boolean_mask(where: fx.Node) -> bool:
    """Returns whether PyTorch's attention made this node itself. For cuDNN, 2.11 hides a key by -65504."""
    *_, (_, source) = where.meta.get("source_fn_stack") or [(None, None)]
    return source is torch.nn.functional.scaled_dot_product_attention


def _combined(editor: Editor, masks: Sequence[Masking], dtype: torch.dtype) -> fx.Node:
    """Applies the masks to an f32 zero. What absorbs a score in `dtype` becomes what does so in f32."""
    device, lowest = value_of(masks[0].tensor).device, torch.finfo(dtype).min

    def number(value: float) -> fx.Node:
        return editor.call(_aten.full.default, [], value, dtype=torch.float32, device=device)

    total = number(0.0)
    for tensor, fill, keeps in masks:
        if fill is None:
            wide = editor.convert(tensor, torch.float32, device)
            wide = editor.call(
                _aten.where.self, editor.call(_aten.eq.Scalar, wide, lowest), number(_LOWEST), wide
            )
            total = editor.call(_aten.add.Tensor, total, wide)
        elif fill <= max(_HIDING, lowest):
            arms = total, number(min(fill, _LOWEST))
            total = editor.call(_aten.where.self, tensor, *(arms if keeps else arms[::-1]))
        else:
            raise Left(f"its mask replaces scores by {fill:g}, which may leave them a weight")
    return total


def build_sinks(editor: Editor, sinks: fx.Node, heads: Any) -> fx.Node:
    while op_name(sinks) == "expand":
        sinks = first(sinks)
    if not are_same_sizes(([1] * 4 + sizes_of(sinks))[-4:], [1, heads, 1, 1]):
        raise Left("its sinks are not one for each head")
    return reshaped(editor, list(same_order(sinks))[-1], [heads])
