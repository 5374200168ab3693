"""Decides, while a graph is being compiled, whether a kernel that the matcher asks for could run.

No limit is restated here. The kernel goes through the compiler's own verifiers, the runtime's own check of
shapes, and the scheduler, and each of them raises a `NormError` that names the limit. The backends catch that
error alone, leave the ops to PyTorch and put the message in a warning. Any other failure is a fault of ours,
and propagates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from norm_mlir._program import compile
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.targets import Target, find_target
from norm_mlir.runtime.function import CallGraph, graph_of
from norm_mlir.runtime.machine import target_of
from norm_mlir.torch._execution.arrays import GPU_VENDOR
from norm_mlir.torch._execution.description import signature

_GPU = "cuda"
"""PyTorch's type of device for the GPUs of both vendors."""


def require_buildable(text: str, shapes: Sequence[Sequence[Any]], device: torch.device) -> None:
    """Raises a `NormError` unless the kernel `text` can run on `device` with inputs of these shapes.

    Checking a symbolic size adds a guard, so a later call that passes a limit makes PyTorch compile again.
    """
    target = _target(device)
    graph = _graph(text, target)
    try:
        graph.shapes(map(tuple, shapes), workspaces=False)
    except GuardOnDataDependentSymNode:
        raise NormError("one of its sizes depends on the data, and may be past a kernel's limits") from None
    length = shapes[graph.steps[0].operands[graph.steps[0].kernel.x]][-1]
    _require_schedule(text, target, length if isinstance(length, int) else length.node.hint or 0)


def refusal_of_gpu(device: torch.device) -> str | None:
    """Returns why we have no target for `device`, if it is a GPU for which we have none."""
    try:
        if device.type == _GPU:
            _target(device)
    except NormError as error:
        return str(error)
    return None


def reason_of(error: NormError) -> str:
    """Returns an error's message without its place, which is in IR that the user has never seen."""
    diagnostics = getattr(error, "diagnostics", ())
    return str(diagnostics[0].message if diagnostics else error)


def target_for(device: torch.device) -> Target:
    return find_target(_target(device))


def _target(device: torch.device) -> str:
    if device.type == _GPU:
        return target_of(GPU_VENDOR, device.index or 0)
    if device.type != "cpu":
        raise NormError(f"kernels run on cpu and cuda, not on {device}")
    return "cpu"


@functools.lru_cache(maxsize=1024)
def _graph(text: str, target: str) -> CallGraph:
    return graph_of(compile(text, target)[signature(text).name])


@functools.lru_cache(maxsize=1024)
def _require_schedule(text: str, target: str, length: int) -> None:
    for step in _graph(text, target).steps:
        step.kernel.require_schedule(length)
