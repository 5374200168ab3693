"""Decides whether a module is a norm, by matching its `forward` on arguments that a norm would take."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from norm_mlir.torch._patch.calls import Call, Layout
from norm_mlir.torch._patch.planning import Plan
from norm_mlir.torch._patch.recipes import PARAMETRIZATIONS, Recipe, Untraceable, recipe_of

_ANY_WIDTH = 64
_LEADING = 2, 3


def probe(
    module: torch.nn.Module, forward: Callable[..., Any] | None, dtype: torch.dtype, f32_statistics: bool
) -> tuple[Recipe | None, Plan | str | None]:
    """Returns the module's recipe, and a plan, or why it is left, or None if it is nothing like a norm.

    `forward` is None if something has replaced the module's own. `dtype` is the model's.
    """
    parameters = list(module.parameters())
    if any(map(is_lazy, (*parameters, *module.buffers()))):
        return None, None
    has_only_vectors = bool(parameters) and all(each.ndim == 1 for each in parameters)
    children = [name for name, _ in module.named_children()]
    if set(children) - {PARAMETRIZATIONS}:
        # Such as a gated norm with its activation, as opposed to a container of norms.
        is_alone = has_only_vectors and len(parameters) == len(list(module.parameters(recurse=False)))
        return None, "it has submodules, whose hooks a kernel would skip" if is_alone else None
    if children and not has_only_vectors:  # Even reading a spectrally normalised weight changes it.
        return None, None
    if not inspect.isfunction(function := forward or getattr(type(module), "forward", None)):
        return None, "its forward is not a Python function" if has_only_vectors else None

    recipe = recipe_of(module, function, f32_statistics)
    reasons = []
    for call in _calls(module, recipe, dtype):
        outcome, _ = recipe.outcome(call)
        if isinstance(outcome, Plan):
            return recipe, outcome if forward else "something else has replaced its forward"
        reasons.append(outcome)
    traced = [reason for reason in reasons if not isinstance(reason, Untraceable)]
    return recipe, next(filter(None, traced if traced or not has_only_vectors else reasons), None)


def _calls(module: torch.nn.Module, recipe: Recipe, dtype: torch.dtype) -> Iterator[Call]:
    """Yields calls with a tensor for each argument that has no default, and then for one more, as a gate."""
    owned = [getattr(module, name) for name in recipe.names]
    layouts = [None if t is None else _layout(tuple(t.shape), t.dtype, _may_train(t)) for t in owned]
    weight = next((each for each in layouts if each and each.shape and each.dtype.is_floating_point), None)
    _, *declared = inspect.signature(recipe.forward).parameters.values()
    positional = [
        each for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    needed = max(sum(each.default is each.empty for each in positional), 1)
    for count in (needed, needed + 1)[: 1 + (len(positional) > needed)]:
        for shape in _shapes(recipe, weight):
            x = _layout(shape, weight.dtype if weight else dtype, True)
            yield Call((*layouts, *[x] * count), (), module.training, True, None)


def _shapes(recipe: Recipe, weight: Layout | None) -> Iterator[tuple[int, ...]]:
    """Yields shapes that end in the weight's, or in an attribute's value, and then those of images."""
    if weight:
        yield (*_LEADING, *weight.shape)
        for positions in (_LEADING, _LEADING[1:]) if len(weight.shape) == 1 else ():
            yield (_LEADING[0], *weight.shape, *positions)
        return
    tuples = [value for value in recipe.settings.values() if isinstance(value, tuple) and value]
    for row in (*tuples, *zip(recipe.sizes), (_ANY_WIDTH,)):
        if all(type(size) is int and size > 0 for size in row):
            yield (*_LEADING, *row)


def _may_train(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))


def _layout(shape: tuple[int, ...], dtype: torch.dtype, trains: bool) -> Layout:
    """Returns a contiguous layout on the CPU, since a model may be patched before it is moved or loaded."""
    return Layout(shape, tuple(range(len(shape))), dtype, torch.device("cpu"), trains)
