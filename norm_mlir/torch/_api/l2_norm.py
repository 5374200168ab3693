"""The public function `l2_norm`."""

from typing import Any

import torch

from norm_mlir.dialect.ops import SMALLEST_FLOOR
from norm_mlir.torch._api.checks import F32_MAX, check_choice, check_number
from norm_mlir.torch._api.request import Options, checked_layer, specialized, types_of
from norm_mlir.torch._execution.call import Out, Request, call
from norm_mlir.torch._execution.description import describe_layer
from norm_mlir.torch._quant import Quant


def l2_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-12,
    *,
    eps_under_root: bool = False,
    gain: float = 1.0,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | Quant | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    out: Out = None,
) -> Any:
    """Computes `x / max(sqrt(sum(x * x)), eps) * gain * weight` over the last axis, in one kernel.

    `dtype`, `quant`, `smooth`, `scale` and `out` are those of `rms_norm`. It has no gradients.

    Args:
        eps_under_root: Divides by `sqrt(sum(x * x) + eps)`, where `F.normalize` takes eps as a floor.
    """
    return call(_request, (eps, eps_under_root, gain, dtype, quant), (x, weight, smooth, scale), out)


def _request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    eps, under_root, gain, dtype, quant = options
    x, weight, smooth, scale = tensors
    check_choice("eps_under_root", under_root, (False, True))
    check_number("eps", eps, 0 if under_root or eps == 0 else SMALLEST_FLOOR)
    check_number("gain", gain, -F32_MAX)
    layer = Options("l2norm", eps if under_root else 0, dtype=dtype, quant=quant)
    given, named, alignment = checked_layer(layer, (x, None, weight, None, smooth, scale), quant is not None)
    floor = None if under_root else specialized(eps) or None
    return Request(describe_layer(types_of(given), floor=floor, gain=specialized(gain), **named), alignment)
