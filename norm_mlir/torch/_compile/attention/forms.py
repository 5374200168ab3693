"""Recognises attention in an ATen graph: PyTorch's fused ops, and a softmax between two products."""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from norm_mlir.torch._compile.editing import is_same_size, value_of
from norm_mlir.torch._compile.shadow import READ_NO_ELEMENTS
from norm_mlir.torch._compile.views import (
    Left,
    are_same_sizes,
    argument,
    first,
    is_cast,
    keeps_order,
    number_of,
    op_name,
    sizes_of,
)

_FUSED = {
    "scaled_dot_product_attention": "attn_mask",
    "_scaled_dot_product_flash_attention_for_cpu": "attn_mask",
    "_scaled_dot_product_flash_attention": "",
    "_scaled_dot_product_efficient_attention": "attn_bias",
    "_scaled_dot_product_cudnn_attention": "attn_bias",
}
"""Each fused op, and what it calls its mask."""
_PRODUCTS = ("bmm", "matmul")


class Masking(NamedTuple):
    tensor: fx.Node
    """What is added to the scores, or the condition under which they are kept or replaced."""
    fill: float | None = None
    keeps: bool = True


@dataclass(frozen=True)
class Form:
    """One attention, with its tensors as the model has them: heads before positions."""

    result: fx.Node
    q: fx.Node
    k: fx.Node
    v: fx.Node
    scores: list[Any]
    """The sizes of the scores, to which the masks broadcast."""
    attributes: dict[str, Any]
    nodes: list[fx.Node]
    """The nodes whose work the kernel does."""
    masks: list[Masking] = field(default_factory=list)
    sinks: fx.Node | None = None
    is_spelt_out: bool = False
    """If so, k is transposed, and the scores are rounded to the type of the softmax's operand."""


def find_form(node: fx.Node) -> Form | None:
    """Returns the attention that ends in `node`, if any. Raises `Left` if one cannot be replaced."""
    if op_name(node) in _FUSED:
        return _fused(node)
    return _spelt_out(node) if op_name(node) in _PRODUCTS else None


def _fused(node: fx.Node) -> Form:
    name, result = op_name(node), node
    if argument(node, "dropout_p"):
        raise Left("it has dropout")
    if isinstance(value_of(node), tuple | list):
        used = [user for user in node.users if user.users]
        if [user.args[1] for user in used] != [0]:
            raise Left("the model reads more of it than its result")
        (result,) = used
    q, k, v, mask, scale = (argument(node, each) for each in ("query", "key", "value", _FUSED[name], "scale"))
    if isinstance(scale, fx.Node):
        raise Left("its scale is not a constant")
    attributes = {"scale": scale}
    if argument(node, "is_causal"):  # Only the GPU's flash op stands the last query at the last key.
        attributes |= {"causal": True, "align": "first" if _FUSED[name] else None}
    scores, masks = [*sizes_of(result)[:-1], sizes_of(k)[-2]], [Masking(mask)] if mask else []
    return Form(result, q, k, v, scores, attributes, list(dict.fromkeys([node, result])), masks)


def _spelt_out(product: fx.Node) -> Form | None:
    path = [product]
    weights = _through(first(product), path)
    if has_sink := op_name(weights) == "slice" and _drops_last_column(weights):
        weights = _through(first(weights), path := [*path, weights])
    if not (softmax := _softmax(weights, path)):
        return None
    logits, is_safe = softmax
    attributes = {"empty": None if is_safe else "nan"}
    form = Form(product, product, product, product.args[1], [], attributes, path, is_spelt_out=True)  # type: ignore[arg-type]
    if not (found := _scores(logits, form, 1.0, has_sink)):
        return None
    while value_of(found.result).dtype == torch.float32:  # The kernel's result has 16 bits.
        readers = _readers(found.result)
        if len(readers) != 1 or not (keeps_order(readers[0]) or is_cast(readers[0])):
            break
        found = replace(found, result=readers[0], nodes=[*found.nodes, readers[0]])
    inner = set(found.nodes)
    if any(not inner.issuperset(_readers(node)) for node in inner - {found.result}):
        raise Left("the model also reads its scores or its probabilities")
    return found


def _readers(node: fx.Node) -> list[fx.Node]:
    return [
        user
        for user in node.users
        if user.target not in READ_NO_ELEMENTS and (user.users or user.is_impure())
    ]


def _through(node: fx.Node, path: list[fx.Node]) -> fx.Node:
    """Looks through casts, and through the views that keep the last two axes. It adds them to `path`."""
    while is_cast(node) or (
        keeps_order(node) and are_same_sizes(*(sizes_of(n)[-2:] for n in (node, first(node))))
    ):
        if value_of(node).dtype.itemsize < 2:
            break
        path.append(node)
        node = first(node)
    return node


def _is_last_axis(axes: Any, node: fx.Node) -> bool:
    return (list(axes) if isinstance(axes, tuple | list) else [axes]) in ([-1], [value_of(node).ndim - 1])


def _drops_last_column(node: fx.Node) -> bool:
    is_prefix = _is_last_axis(argument(node, "dim"), node) and not argument(node, "start")
    return (
        is_prefix
        and argument(node, "step") == 1
        and is_same_size(sizes_of(node)[-1] + 1, sizes_of(first(node))[-1])
    )


def _reduces(node: Any, names: tuple[str, ...], source: fx.Node | None, path: list[fx.Node]) -> bool:
    """Returns whether `node` reduces `source` along its last axis, and keeps that axis."""
    own = [node]
    if getattr(node, "target", None) is operator.getitem and node.args[1] == 0:
        own.append(node := node.args[0])
    if op_name(node) not in names or source not in (None, first(node)) or not argument(node, "keepdim"):
        return False
    path += own
    return _is_last_axis(argument(node, "dim"), first(node))


def _softmax(node: fx.Node, path: list[fx.Node]) -> tuple[fx.Node, bool] | None:
    """Returns a softmax's operand, and whether it gives zeros for a row that is all minus infinity."""
    path.append(node)
    name = op_name(node)
    if name in ("softmax", "_softmax", "_safe_softmax"):
        return (first(node), name == "_safe_softmax") if _is_last_axis(node.args[1], node) else None
    if name == "div" and not node.kwargs and op_name(power := first(node)) == "exp":
        path.append(power)
        shifted = logits = _one_arm(first(power), path)
        while _factor(shifted) is not None:
            shifted = first(shifted)
        is_stable = _unshifted(shifted, []) is not None
        return (logits, False) if is_stable and _reduces(node.args[1], ("sum",), power, path) else None
    if name != "where" or number_of(node.args[1]) != 0:
        return None
    empty, _, weights = node.args
    inner = _softmax(_through(weights, path), path)  # type: ignore[arg-type]
    if not inner or op_name(empty) != "logical_not" or not _reduces(first(empty), ("any",), None, path):  # type: ignore[arg-type]
        return None
    shown = first(first(empty))  # type: ignore[arg-type]
    hidden = first(shown) if op_name(shown) == "logical_not" else shown
    if hidden is shown or op_name(hidden) != "eq" or number_of(hidden.args[1]) != -math.inf:
        return None
    path += [empty, shown, hidden]  # type: ignore[list-item]
    tested, logits = _through(first(hidden), path), _unshifted(inner[0], []) or inner[0]
    return (inner[0], True) if tested is _through(logits, []) else None


def _one_arm(node: fx.Node, path: list[fx.Node]) -> fx.Node:
    """Returns one arm if `node` is a `where` between two equal forms of shifted scores, or else `node`.

    Inductor rewrites a scaled softmax as a choice between `c * (x - max x)` and `c * x - max(c * x)`. The
    nodes that follow from x alone, up to the choice, are added to `path`.
    """
    arms = list[Any](node.args[1:]) if op_name(node) == "where" else []
    if len(arms) != 2 or not all(isinstance(arm, fx.Node) for arm in arms):
        return node
    one, other = map(_shifted_multiple, arms)
    if not one or not other or one[0] is not other[0] or not math.isclose(one[1], other[1]):
        return node
    between, step = {one[0]}, one[0]
    while step is not node:
        step = step.next
        if step.all_input_nodes and between.issuperset(step.all_input_nodes):
            between.add(step)
    if node not in between:
        return node
    path += sorted(between)
    return arms[1]  # type: ignore[no-any-return]


def _shifted_multiple(node: fx.Node) -> tuple[fx.Node, float] | None:
    """Returns x and c if `node` is `c * x` less each row's largest element."""
    shift, outer = _multiple(node)
    if outer <= 0 or not (scaled := _unshifted(shift, [])):
        return None
    source, inner = _multiple(scaled)
    return source, outer * inner


def _multiple(node: fx.Node) -> tuple[fx.Node, float]:
    """Returns x and c where `node` is `c * x`, but for casts to 16 bits or more."""
    total = 1.0
    while (factor := _factor(node)) is not None or (is_cast(node) and value_of(node).dtype.itemsize > 1):
        node, total = first(node), total * (factor or 1)
    return node, total


def _unshifted(node: fx.Node, path: list[fx.Node]) -> fx.Node | None:
    """Returns x if `node` is x less each row's largest element."""
    is_shift = (
        op_name(node) == "sub"
        and not node.kwargs
        and _reduces(node.args[1], ("amax", "max"), first(node), path)
    )
    return first(node) if is_shift else None


def _factor(node: fx.Node) -> float | None:
    """Returns the number by which `node` multiplies its first operand, if that is what it does."""
    if op_name(node) not in ("mul", "div") or node.kwargs or not (number := number_of(node.args[1])):
        return None
    is_whole = isinstance(node.args[0], fx.Node) and are_same_sizes(sizes_of(node), sizes_of(first(node)))
    return (
        None
        if not is_whole or not math.isfinite(number)
        else number
        if op_name(node) == "mul"
        else 1 / number
    )


def _scores(node: fx.Node, form: Form, factor: float, has_sink: bool) -> Form | None:
    """Walks from a softmax's operand back to the first product. `factor` is what has scaled it since."""
    path = list(form.nodes)
    node = _through(node, path)
    form, name, is_capped = replace(form, nodes=[*path, node]), op_name(node), "softcap" in form.attributes
    is_outermost = factor == 1 and not is_capped
    if name in _PRODUCTS and not has_sink:
        scale = factor * form.attributes.get("softcap", 1)
        scores = form.scores or max(
            (sizes_of(each) for each in form.nodes[1:] if _has_scores(each, node)), key=len
        )
        attributes = form.attributes | {"scale": scale}
        return replace(form, q=first(node), k=node.args[1], scores=scores, attributes=attributes)  # type: ignore[arg-type]
    if not is_capped and not form.masks and factor > 0 and (unshifted := _unshifted(node, form.nodes)):
        return _scores(unshifted, form, factor, has_sink)
    if has_sink:
        parts: Any = node.args[0]
        if (
            name != "cat"
            or len(parts) != 2
            or not _is_last_axis(argument(node, "dim"), node)
            or not is_outermost
        ):
            return None
        form = replace(form, sinks=parts[1], scores=sizes_of(parts[0]))
        return _scores(parts[0], form, factor, False) if sizes_of(parts[1])[-1:] == [1] else None
    if (more := _factor(node)) is not None:
        return _scores(first(node), form, factor * more, False)
    if name == "tanh" and factor > 0 and not is_capped:
        return _scores(first(node), replace(form, attributes=form.attributes | {"softcap": factor}), 1, False)
    if is_outermost and (not form.scores or are_same_sizes(form.scores, sizes_of(node))):
        for inner, masking in _maskings(node):
            masked = replace(form, masks=[masking, *form.masks], scores=sizes_of(node))
            if are_same_sizes(sizes_of(inner), masked.scores) and (found := _scores(inner, masked, 1, False)):
                return found
    return None


def _has_scores(node: fx.Node, product: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and are_same_sizes(sizes_of(node)[-2:], sizes_of(product)[-2:])


def _maskings(node: fx.Node) -> list[tuple[fx.Node, Masking]]:
    """Returns each way to read `node` as scores with a mask applied."""
    name, given = op_name(node), list[Any](node.args)
    if name == "add" and not node.kwargs and all(isinstance(each, fx.Node) for each in given):
        return [(given[0], Masking(given[1])), (given[1], Masking(given[0]))]
    choices = {"masked_fill": [(0, 1, 2, False)], "where": [(1, 0, 2, True), (2, 0, 1, False)]}.get(name, [])
    return [
        (given[scores], Masking(given[condition], fill, keeps))
        for scores, condition, filler, keeps in choices
        if len(given) == 3
        and isinstance(given[scores], fx.Node)
        and (fill := number_of(given[filler])) is not None
    ]
