"""The object that `patch` puts in the place of one module's `forward`."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling

from norm_mlir.torch._compile.report import LeftToPyTorchWarning
from norm_mlir.torch._patch.calls import describe_call, is_plain
from norm_mlir.torch._patch.recipes import Recipe, prepare, recipe_of

_REMEMBERED_CALLS = 256
_REPLICATE = "_replicate_for_data_parallel"


class PatchedForward:
    """Runs the plan for each call of `module`. Without one it warns, and runs the module's own `forward`."""

    def __init__(self, module: torch.nn.Module, recipe: Recipe) -> None:
        self.module, self.recipe = module, recipe
        self._runs: dict[Hashable, Callable[..., Any]] = {}
        self._attributes = 0
        """How many attributes the module had when its recipe was last looked up."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runs": {}}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.recipe.forward, self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, recipe = self.module, self.recipe
        if is_compiling():
            is_current = [getattr(module, name) for name in recipe.settings] == [*recipe.settings.values()]
        else:
            attributes = vars(module)
            is_current = len(attributes) == self._attributes and recipe.settings.items() <= attributes.items()
        if not is_current:
            recipe = self._refresh()
        values = [getattr(module, name) for name in recipe.names]
        values += [*args, *kwargs.values()]
        key = None if is_compiling() else _key(values, kwargs, module.training)
        if key is None or (run := self._runs.get(key)) is None:
            if (run := self._plan(values[: len(recipe.names)], args, kwargs)) is None:
                return recipe.forward(module, *args, **kwargs)
            if key is not None:
                if len(self._runs) >= _REMEMBERED_CALLS:
                    self._runs.clear()
                self._runs[key] = run
        return run(*values)

    def _refresh(self) -> Recipe:
        self.recipe, self._runs = recipe_of(self.module, self.recipe.forward, self.recipe.f32_statistics), {}
        self._attributes = len(vars(self.module))
        return self.recipe

    def _plan(self, owned: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recipe, given = self.recipe, [*args, *kwargs.values()]
        others = [each for each in given if not (isinstance(each, torch.Tensor) and _is_dense(each))]
        name, reason = "", "its arguments are not dense tensors and constants"
        if len(others) < len(given) and all(map(is_plain, others)):
            sizes = [size for each in owned if each is not None for size in each.shape]
            for fixed in ([*recipe.sizes, *sizes], None):
                name, reason = prepare(
                    recipe.number, describe_call(owned, args, kwargs, self.module.training, fixed)
                )
                if name or reason:
                    break
        if not name:
            _warn(f"a call of a patched {recipe.kind.__name__} is left to PyTorch: {reason}")
        return getattr(recipe.plans, name) if name else None

    def replicate(self) -> torch.nn.Module:
        """Makes `DataParallel`'s shallow copy of the module, which must read its own parameters."""
        replica: torch.nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        install(replica, self.recipe)
        return replica


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(message: str) -> None:
    """Warns, which under Dynamo happens once, while it traces."""
    warnings.warn(message, LeftToPyTorchWarning, stacklevel=1)


def _key(values: Sequence[Any], kwargs: Mapping[str, Any], training: bool) -> Hashable:
    """Returns a key that determines a call's plan and is quick to make, or None if there is none."""
    key: list[Any] = [training, torch.is_grad_enabled(), *kwargs]
    if torch._C._is_any_autocast_enabled():
        key += [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    for each in values:
        if type(each) in (torch.Tensor, torch.nn.Parameter) and _is_dense(each):
            key.append((each.shape, each.stride(), each.dtype, each.device, each.requires_grad))
        elif is_plain(each):
            key.append(each)
        else:
            return None
    return tuple(key)


def _slot(module: torch.nn.Module) -> str:
    """Returns the attribute that holds the module's computation, which accelerate's hooks wrap and move."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def own_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Returns the `forward` of the module's class, or None if the module runs another."""
    declared: Any = getattr(type(module), "forward", None)  # That of a TorchScript class raises.
    found = vars(module).get(_slot(module))
    return declared if found is None or declared is None or found == MethodType(declared, module) else None


def install(module: torch.nn.Module, recipe: Recipe) -> None:
    forward = PatchedForward(module, recipe)
    vars(module).update({_slot(module): forward, _REPLICATE: forward.replicate})


def uninstall(module: torch.nn.Module) -> None:
    attributes, slot = vars(module), _slot(module)
    if isinstance(attributes.get(slot), PatchedForward):
        del attributes[slot], attributes[_REPLICATE]
        if slot != "forward":
            attributes[slot] = MethodType(type(module).forward, module)
