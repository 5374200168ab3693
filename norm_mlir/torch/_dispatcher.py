"""Whether a call may go round PyTorch's dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_watched_from_python() -> bool:
    """Whether a mode is on that no dispatch key shows."""
    return bool(torch._C._is_torch_function_mode_enabled() or forward_ad._current_level >= 0)


def may_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether nothing in PyTorch would act on a call with these tensors, or wants to see it."""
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
