"""Decides whether a call may bypass PyTorch's dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_watched_from_python() -> bool:
    """Returns whether a torch function mode or forward-mode AD is on, which no dispatch key shows."""
    return bool(torch._C._is_torch_function_mode_enabled() or forward_ad._current_level >= 0)


def needs_gradient(tensor: Any) -> bool:
    """Returns whether autograd records what is done to `tensor`, looking through `torch.func`'s wrappers."""
    while isinstance(tensor, torch.Tensor) and not tensor.requires_grad:
        if is_compiling() or not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return isinstance(tensor, torch.Tensor)


def may_need_gradient(tensor: Any) -> bool:
    """Returns `needs_gradient`, or True for a tensor under vmap that Dynamo traces and cannot unwrap."""
    if is_compiling() and isinstance(tensor, torch.Tensor) and torch._C._functorch.is_batchedtensor(tensor):
        return True
    return needs_gradient(tensor)


def may_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Returns whether nothing in PyTorch would act on a call with these tensors, or wants to see it."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or tensor.is_neg()
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or is_watched_from_python()
    )
