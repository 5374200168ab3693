"""Implements the `with_add` norms that write into the caller's tensors and yet have gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from norm_mlir import NormError
from norm_mlir.compat.aiter._conventions import adding
from norm_mlir.runtime.overlap import check_result
from norm_mlir.torch._execution.arrays import TORCH
from norm_mlir.torch._execution.dispatcher import may_skip_dispatcher


def add_and_normalize(
    norm: Callable[..., Any], outs: tuple[Tensor, Tensor], residual: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Writes y and the sum to `outs`, and returns y. If autograd is recording, it writes them by a copy."""
    options |= adding(residual, outs[1]) | {"dtype": outs[0].dtype}
    inputs = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
    if torch.is_grad_enabled():
        for out in outs:
            # A buffer that is used again would lead this step's backward pass into the last step's graph.
            if out.requires_grad and not (out.is_leaf or out._is_view() or any(out is t for t in inputs)):
                out.detach_()
        if any(tensor.requires_grad for tensor in inputs):
            results = norm(*arguments, **options)
            for position, (out, result) in enumerate(zip(outs, results)):
                _check_buffer(f"out[{position}]", out, result)
            plain = [out.detach() for out in outs]
            if not is_compiling() and not outs[0].is_meta and may_skip_dispatcher(plain):
                first, second = (TORCH.view(out, "out") for out in plain)
                check_result("out[0]", first, {})
                check_result("out[1]", second, {"out[0]": first})
            for out, result in zip(outs, results):
                out.copy_(result)
            return outs[0]
    norm(*arguments, **options, out=outs)
    return outs[0]


def _check_buffer(name: str, out: Tensor, result: Tensor) -> None:
    if (out.shape, out.device) != (result.shape, result.device):
        wanted, found = (f"shape {tuple(each.shape)} on {each.device}" for each in (result, out))
        raise NormError(f"{name} must have {wanted}, but has {found}")
    if out.is_leaf and out.requires_grad:
        raise NormError(f"{name} is a leaf that needs a gradient, and so cannot be written")
