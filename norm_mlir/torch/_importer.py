"""From a PyTorch model to torch-dialect IR, through `torch.export` and torch-mlir's FX importer."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from norm_mlir.dialect.bindings import fx_importer, ir
from norm_mlir.dialect.context import session, verify
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.raising import Raise


def import_model(
    model: torch.nn.Module | torch.export.ExportedProgram,
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    f32_statistics: bool = False,
) -> ir.Module:
    """The model as an MLIR module with its norms raised, and not yet fused.

    The function `main` takes the parameters, the buffers and then the inputs, so the model may be on the
    `meta` device. `dynamic_shapes` is `torch.export`'s. `f32_statistics` also raises the norms that round
    their statistics to 16 bits, which then compute them in f32.
    """
    if not isinstance(model, torch.export.ExportedProgram):
        model = export(model, example_args, example_kwargs, dynamic_shapes)
    elif example_args or example_kwargs or dynamic_shapes is not None:
        raise NormError("an ExportedProgram has its shapes already: give no examples and no dynamic_shapes")
    module = import_program(model)
    Raise(f32_statistics=f32_statistics).run(module.operation)
    return module


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise NormError(
            f"model must be a torch.nn.Module or an ExportedProgram, but is {type(model).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise NormError(f"example_args must be a tuple of arguments, but is {type(args).__name__}")
    with failing_as(f"torch.export cannot trace {type(model).__name__}"), torch.no_grad():
        return torch.export.export(model, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes)


def import_program(program: torch.export.ExportedProgram) -> ir.Module:
    """Raw torch-dialect IR. torch-mlir's own lowerings would move the program's roundings."""
    with failing_as("PyTorch cannot make the program functional"):
        program = program.run_decompositions({})
    with session() as context, failing_as("torch-mlir cannot import the program"):
        importer = fx_importer().FxImporter(context=context)
        importer.import_graph_module(program.graph_module)
        verify(importer.module.operation)
    return importer.module


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turns whatever another library raises into a `NormError` that keeps its first paragraph."""
    try:
        with warnings.catch_warnings():
            # PyTorch trips over its own deprecations here, and a user can do nothing about them.
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except Exception as error:
        reason = str(error).strip().split("\n\n")[0][:1000]
        named = reason if isinstance(error, NormError) else f"{type(error).__name__}: {reason}"
        raise NormError(f"{what}: {named}") from error
