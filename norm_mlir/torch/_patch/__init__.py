"""`patch` and `unpatch`, which make a model's own norm modules run our kernels in eager mode.

`probing` decides which modules are norms, and `forward` takes the place of their `forward`. What a module
computes can depend on its arguments, on its attributes and on autocast, so each new kind of call (`calls`) is
traced (`tracing`) and matched (`planning`) once, for all the modules that are alike (`recipes`).
"""

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._patch.forward import install, own_forward, uninstall
from norm_mlir.torch._patch.planning import Plan
from norm_mlir.torch._patch.probing import probe
from norm_mlir.torch._patch.report import PatchReport


def patch(model: torch.nn.Module, *, f32_statistics: bool = False) -> PatchReport:
    """Makes the norm modules of `model` run our kernels, for inference and training, and reports on each.

    A module is a norm if the matcher finds one in what its `forward` computes. Its class, its parameters and
    its hooks stay as they are. `f32_statistics` also takes the norms that round their statistics to 16 bits,
    and computes them in f32.
    """
    _check(model)
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    patched, left, recipes = {}, {}, []
    for name, module in model.named_modules():
        uninstall(module)
        recipe, outcome = probe(module, own_forward(module), dtype, f32_statistics)
        recipes.append(recipe)  # Keeps what was found out for the next module that is alike.
        if recipe and isinstance(outcome, Plan):
            install(module, recipe)
            patched[name] = f"{type(module).__name__}: {outcome.summary}"
        elif outcome:
            left[name] = f"{type(module).__name__}: {outcome}"
    return PatchReport(patched, left)


def unpatch(model: torch.nn.Module) -> None:
    """Gives each module of `model` that `patch` has changed its own `forward` back."""
    _check(model)
    for module in model.modules():
        uninstall(module)


def _check(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise NormError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
