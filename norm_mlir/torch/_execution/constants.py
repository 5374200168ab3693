"""Small tensors that kernels read and that no caller supplies."""

import functools
from collections.abc import Callable

import torch
from torch.compiler import is_compiling

from norm_mlir.torch._execution.dispatcher import may_skip_dispatcher


def constant(x: torch.Tensor, make: Callable[..., torch.Tensor], *arguments: int) -> torch.Tensor:
    """Returns `make(x.device, *arguments)`, made only once unless a trace or a mode has to see it made."""
    if is_compiling() or not may_skip_dispatcher([x]):
        return make(x.device, *arguments)
    return _kept(make, x.device, arguments)


@functools.cache  # Never evicted, because a captured graph holds the address.
def _kept(
    make: Callable[..., torch.Tensor], device: torch.device, arguments: tuple[int, ...]
) -> torch.Tensor:
    # A copy from the host is complete on return, so any stream may read it.
    return make(torch.device("cpu"), *arguments).to(device)
