"""Routes a public function's call to its kernel: as a replay, as a direct launch, or by the custom ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import E2M1, TILINGS
from norm_mlir.torch._api.checks import check_tensor
from norm_mlir.torch._execution.arrays import DTYPES, new_result
from norm_mlir.torch._execution.custom_ops import KERNEL, KERNEL_OUT
from norm_mlir.torch._execution.description import signature
from norm_mlir.torch._execution.dispatcher import (
    is_watched_from_python,
    may_need_gradient,
    may_skip_dispatcher,
)
from norm_mlir.torch._execution.launch import Tensors, launch_and_remember, repeat

Out = torch.Tensor | Sequence[torch.Tensor | None] | None

_FP4 = DTYPES[E2M1]


class Request(NamedTuple):
    text: str
    """A kernel with a static row length, whose first input is x."""
    scale_alignment: int = 1
    """What the strides of the second result, the scales, are padded to. A type cannot express padding."""
    sources: tuple[int, ...] = ()
    """For each result, the input whose leading sizes it has, if that is not x for all."""


def call(
    request: Callable[..., Request],
    options: tuple[Any, ...],
    tensors: tuple[Any, ...],
    out: Any,
    train: Callable[..., Any] | None = None,
) -> Any:
    """Runs the kernel that `request(options, tensors)` describes, on the tensors that are not None.

    `request` also checks its arguments, and a repeated call skips it.
    `train(options, tensors, out)` serves a call that needs a gradient, which is otherwise refused.
    """
    inputs = [tensor for tensor in tensors if tensor is not None]
    outs = None if out is None else list(out) if isinstance(out, tuple | list) else [out]
    label = results = None
    if not is_compiling() and not is_watched_from_python() and outs != []:
        label = (options, *map(type, tensors))
        results = repeat(label, inputs, outs, may_skip_dispatcher)
    if results is None:
        if train and torch.is_grad_enabled() and any(map(may_need_gradient, inputs)):
            return train(options, tensors, out)
        results = _checked_call(request(options, tensors), inputs, outs, label)
    return results[0] if len(results) == 1 else tuple(results)


def _checked_call(request: Request, inputs: Tensors, outs: list[Any] | None, label: Any) -> Tensors:
    """Launches directly if it may and has a `label` to remember the call by, or else by the custom ops."""
    if label is not None and may_skip_dispatcher([*inputs, *(outs or ())]) and not inputs[0].is_meta:
        return launch_and_remember(label, request.text, inputs, outs, _completed(outs, request, inputs))
    if outs is None and request.scale_alignment == 1:
        return list(KERNEL(request.text, inputs, []))
    if hasattr(inputs[0], "placements"):
        raise NormError("x is a DTensor, which takes neither out nor a scale_alignment")
    results = _completed(outs, request, inputs)
    KERNEL_OUT(request.text, inputs, results)
    return results


def _completed(outs: Sequence[Any] | None, request: Request, inputs: Tensors) -> list[torch.Tensor]:
    """Checks `outs`, and returns them with a new tensor in place of each None."""
    types = _results_of(request.text)
    if outs is not None and len(outs) != len(types):
        raise NormError(
            f"out must have a tensor or None for each of {len(types)} results, but has {len(outs)}"
        )
    completed = []
    for position, (rows, columns, dtype, layout) in enumerate(types):
        name, tensor = f"out[{position}]", None if outs is None else outs[position]
        x = inputs[request.sources[position] if request.sources else 0]
        leading = (round_up(x.shape[0], rows),) if layout in TILINGS else x.shape[:-1]
        shape = (*leading, columns)
        if tensor is None:
            alignment = request.scale_alignment if position == 1 else 1
            tensor = new_result(shape, dtype, layout, x.device, (), alignment)
        check_tensor(name, tensor, x)
        if tensor.shape != shape or (torch.uint8 if tensor.dtype == _FP4 else tensor.dtype) != dtype:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise NormError(f"{name} must be {dtype} of shape {shape}, but is {found}")
        completed.append(tensor)
    return completed


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _results_of(text: str) -> tuple[tuple[Any, ...], ...]:
    """Returns the stored shape of one row, the dtype and the layout of each result."""
    return tuple(
        (*result.stored_shape((1, result.shape[-1] or 0)), DTYPES[result.stored_element], result.layout)
        for result in signature(text).results
    )


def constant(x: torch.Tensor, make: Callable[..., torch.Tensor], *arguments: int) -> torch.Tensor:
    """Returns the extra input `make(x.device, *arguments)`, made once unless a trace or a mode is on."""
    if is_compiling() or not may_skip_dispatcher([x]):
        return make(x.device, *arguments)
    return _kept(make, x.device, arguments)


@functools.cache  # Never evicted, because a captured graph holds the address.
def _kept(
    make: Callable[..., torch.Tensor], device: torch.device, arguments: tuple[int, ...]
) -> torch.Tensor:
    # A copy from the host is complete on return, so any stream may read it.
    return make(torch.device("cpu"), *arguments).to(device)
