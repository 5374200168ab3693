"""Shares what has been traced and matched among the modules that compute the same."""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import _disable_current_modes

from norm_mlir.torch._patch.calls import Call, Layout, is_plain
from norm_mlir.torch._patch.planning import Plan, make_plan
from norm_mlir.torch._patch.tracing import trace

PARAMETRIZATIONS = "parametrizations"
"""The submodule that computes a module's parametrized tensors."""

_NO_SETTINGS = {
    *vars(torch.nn.Module()),
    *("forward", "_compiled_call_impl", "_replicate_for_data_parallel", "_is_replica", "_former_parameters"),
    *("_old_forward", "_hf_hook", "_is_hf_initialized"),  # Those of accelerate and transformers.
}
"""The attributes that do not say what a module computes, and `training`, which is part of a call."""

_recipes: WeakValueDictionary[Hashable, "Recipe"] = WeakValueDictionary()
"""Each recipe, under its number and under what it was made from."""
_numbers = itertools.count()
_tracing = threading.Lock()


class Untraceable(str):
    """The reason why a `forward` could not be traced."""


class Recipe:
    """A class of module with its `forward` and its attributes, and a plan for each call of it so far."""

    def __init__(
        self,
        kind: type[torch.nn.Module],
        forward: Callable[..., Any],
        settings: Mapping[str, Any],
        names: tuple[str, ...],
        f32_statistics: bool,
    ) -> None:
        self.kind, self.forward, self.f32_statistics = kind, forward, f32_statistics
        self.settings = dict(settings)
        self.names = names
        """The names of the module's parameters, buffers and other tensors."""
        sizes = (
            each for value in settings.values() for each in (value if isinstance(value, tuple) else [value])
        )
        self.sizes = tuple(sorted({size for size in sizes if type(size) is int and size > 1}))
        """The attributes that may be the length of a normalised axis."""
        self.number = next(_numbers)
        self.plans = SimpleNamespace()
        """The function of each plan, as an attribute, which Dynamo can read after its trace has added it."""
        self._outcomes: dict[Call, tuple[Plan | str | None, bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.kind, self.forward, self.settings, self.names, self.f32_statistics)

    def outcome(self, call: Call) -> tuple[Plan | str | None, bool]:
        """Returns what `make_plan` does, and whether that holds for all the sizes that `call` leaves open."""
        with _tracing:
            if call not in self._outcomes:
                # A new thread is outside the caller's autocast, checkpoint, transforms and compiler.
                # Only the modes of `torch.export` reach all threads.
                with _disable_current_modes(), ThreadPoolExecutor(1) as thread:
                    self._outcomes[call] = thread.submit(self._match, call).result()
            return self._outcomes[call]

    def _match(self, call: Call) -> tuple[Plan | str | None, bool]:
        module = object.__new__(self.kind)
        vars(module).update(vars(torch.nn.Module()), **self.settings)
        is_exact = all(size >= 0 for each in call.values if isinstance(each, Layout) for size in each.shape)
        try:
            traced = trace(module, self.forward, self.names, call)
        except Exception as error:  # This ran the model's own code.
            return Untraceable(f"its forward cannot be traced: {error!r}".split("\\n")[0]), is_exact
        is_general = not traced.shape_env.guards
        return make_plan(traced, call, self.f32_statistics), is_general


def recipe_of(module: torch.nn.Module, forward: Callable[..., Any], f32_statistics: bool) -> Recipe:
    attributes = {name: value for name, value in vars(module).items() if name not in _NO_SETTINGS}
    loose = [name for name, value in attributes.items() if isinstance(value, torch.Tensor)]
    names = tuple(
        dict.fromkeys([*module._parameters, *module._buffers, *loose, *getattr(module, PARAMETRIZATIONS, ())])
    )
    settings = {name: value for name, value in attributes.items() if name not in names}
    return _shared(type_before_parametrizations(module), forward, settings, names, f32_statistics)


def _shared(kind: type, forward: Callable[..., Any], settings: Mapping[str, Any], *others: Any) -> Recipe:
    values = [(name, repr(value) if is_plain(value) else id(value)) for name, value in settings.items()]
    if (recipe := _recipes.get(key := (kind, forward, *values, *others))) is None:
        recipe = Recipe(kind, forward, settings, *others)
        _recipes[key] = _recipes[recipe.number] = recipe
    return recipe


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def prepare(number: int, call: tuple[Any, ...]) -> tuple[str, str]:
    """Returns the name in `plans` of a recipe's plan for `call`, or else the reason why it has none.

    Both are empty if that depends on a size that `call` leaves open. Dynamo does not trace this function.
    """
    recipe = _recipes[number]
    outcome, is_general = recipe.outcome(Call.of(call))
    if not is_general:
        return "", ""
    if not isinstance(outcome, Plan):
        return "", str(outcome or "its forward computes no norm of these arguments")
    setattr(recipe.plans, name := f"plan_{id(outcome)}", outcome.run)
    return name, ""
