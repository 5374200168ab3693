"""The public function `gated_activation`."""

from typing import Any, Literal

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.gating import ACTIVATIONS
from norm_mlir.torch._api.checks import F32_MAX, check_choice, check_number, check_tensor
from norm_mlir.torch._api.request import Options, checked_layer, specialized, types_of
from norm_mlir.torch._execution.call import Out, Request, call
from norm_mlir.torch._execution.description import describe_layer
from norm_mlir.torch._quant import Quant


def gated_activation(
    gate: torch.Tensor,
    up: torch.Tensor | None = None,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    round_activation: bool = False,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | Quant | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    out: Out = None,
) -> Any:
    """Computes `activation(gate) * (up + up_offset)` in f32, and rounds or quantises it, in one kernel.

    `dtype`, `quant`, `smooth`, `scale` and `out` are those of `rms_norm`. It has no gradients.

    Args:
        up: Without it, the first half of `gate`'s columns is the gate and the second half is up.
        interleaved: Without `up`, the even columns are the gate and the odd ones are up.
        alpha: Makes "silu" `gate * sigmoid(alpha * gate)`.
        limit: First clamps the gate to at most `limit`, and up to plus and minus `limit`.
        round_activation: Rounds the activation to `gate`'s type before the product, as eager PyTorch does.
    """
    check_choice("interleaved", interleaved, (False, True))
    check_choice("round_activation", round_activation, (False, True))
    if up is None:
        check_tensor("gate", gate, gate)
        if not gate.ndim or not gate.shape[-1] or gate.shape[-1] % 2:
            raise NormError(f"without up, gate must have rows of an even length, but is {tuple(gate.shape)}")
    elif interleaved:
        raise NormError("interleaved is True, but up is a tensor of its own")
    second, first = (gate, None) if interleaved else gate.chunk(2, -1)[::-1] if up is None else (up, gate)
    options = (activation, alpha, limit, up_offset, interleaved, round_activation, dtype, quant)
    return call(_request, options, (second, smooth, scale, first), out)


def _request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    activation, alpha, limit, up_offset, interleaved, _, dtype, quant = options
    x, smooth, scale, gate = tensors
    check_choice("activation", activation, ACTIVATIONS)
    check_number("alpha", alpha, -F32_MAX)
    check_number("up_offset", up_offset, -F32_MAX)
    if limit is not None:
        check_number("limit", limit, 0)
    if alpha != 1 and activation != "silu":
        raise NormError(f"alpha is {alpha}, but only the activation 'silu' takes one")
    if not interleaved:
        check_tensor("up", x, x)
        check_tensor("gate", gate, x)
        if gate.shape != x.shape:
            raise NormError(f"up must have gate's shape {tuple(gate.shape)}, but has {tuple(x.shape)}")
    roles = (x[..., 1::2] if interleaved else x, None, None, None, smooth, scale, None, gate)
    given, named, alignment = checked_layer(Options(None, dtype=dtype, quant=quant), roles, quant is not None)
    given["x"] = x
    gating = tuple([specialized(value) for value in options[:6]])
    return Request(describe_layer(types_of(given), gating=gating, **named), alignment)
