"""Imports a PyTorch model as torch-dialect IR, through `torch.export` and torch-mlir's FX importer."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from norm_mlir.dialect.bindings import fx_importer, ir
from norm_mlir.dialect.context import session, verify
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import environment
from norm_mlir.passes.raising import Raise
from norm_mlir.passes.raising.take import ALL, NORMS
from norm_mlir.torch._compile.symbolic_sizes import keep_dynamic_axes
from norm_mlir.torch._import.devices import node_importer
from norm_mlir.torch._import.tile_ops import mark_tile_ops, raise_markers


def import_model(
    model: torch.nn.Module | torch.export.ExportedProgram,
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    f32_statistics: bool = False,
    take: str | None = None,
) -> ir.Module:
    """Returns the model as an MLIR module with its norms raised, and not yet fused.

    The function `main` takes the parameters, the buffers and then the inputs, so the model may be on the
    `meta` device. `dynamic_shapes` is `torch.export`'s. `f32_statistics` also raises the norms that round
    their statistics to 16 bits, which then compute them in f32.

    `take="rows"` also raises the rotary embeddings and gated activations that touch no norm, and
    `take="all"` attention and linear layers too.
    """
    raising = Raise(f32_statistics=f32_statistics, take=environment.take(take, "take"))
    if not isinstance(model, torch.export.ExportedProgram):
        model = export(model, example_args, example_kwargs, dynamic_shapes)
    elif example_args or example_kwargs or dynamic_shapes is not None:
        raise NormError("an ExportedProgram has its shapes already: give no examples and no dynamic_shapes")
    module = import_program(model, raising.take)
    raising.run(module.operation)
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
    name = model._get_name()  # type: ignore[no-untyped-call]
    with failing_as(f"torch.export cannot trace {name}"), torch.no_grad():
        return torch.export.export(model, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes)


def import_program(program: torch.export.ExportedProgram, take: str = NORMS) -> ir.Module:
    """Imports `program` as raw torch-dialect IR. torch-mlir's lowerings would move its roundings."""
    with failing_as("PyTorch cannot make the program functional"):
        program = program.run_decompositions(_missing_from_the_dialect(program.graph))
        _inline_scalars(program)
        if take == ALL:
            mark_tile_ops(program.graph)
        keep_dynamic_axes(program.graph)
        _hide_pytorch_frames(program.graph)
    with session() as context, failing_as("torch-mlir cannot import the program"):
        importer = fx_importer().FxImporter(context=context, graph_node_importer_cls=node_importer())
        importer.import_graph_module(program.graph_module)
        raise_markers(importer.module)
        verify(importer.module.operation)
    return importer.module


def _missing_from_the_dialect(graph: torch.fx.Graph) -> dict[Any, Callable[..., Any]]:
    """Returns PyTorch's decompositions of the ops that the torch dialect lacks, such as `aten.diff`."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    targets = {node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    with session() as context:
        missing = [
            op
            for op in targets
            if op.has_kernel_for_dispatch_key(composite)
            and not context.is_registered_operation(f"torch.{op}".removesuffix(".default"))
        ]
    table: Any = torch.export.default_decompositions() if missing else {}
    return {op: table[op] for op in missing if op in table}


def _hide_pytorch_frames(graph: torch.fx.Graph) -> None:
    """Locates an op at the model's own line, and not inside `torch.nn.LayerNorm`."""
    inside = f'File "{Path(torch.__file__).parent}{os.sep}'
    for node in graph.nodes:
        frames = [line for line in (node.stack_trace or "").split("\n") if line.lstrip().startswith('File "')]
        if own := [frame for frame in frames if inside not in frame]:
            node.stack_trace = "\n".join(own)


def _inline_scalars(program: torch.export.ExportedProgram) -> None:
    """Turns one-element constants such as `torch.tensor(1e-6)` from arguments back into visible values."""
    graph, lifted = program.graph, program.graph_signature.inputs_to_lifted_tensor_constants
    for node in graph.find_nodes(op="placeholder"):
        tensor = program.constants.get(lifted.get(node.name, ""))
        if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.numel() != 1 or tensor.is_complex():
            continue
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            arguments = (list(tensor.shape), tensor.item())
            constant = graph.call_function(torch.ops.aten.full.default, arguments, {"dtype": tensor.dtype})
        node.replace_all_uses_with(constant, propagate_meta=True)
        graph.erase_node(node)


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
