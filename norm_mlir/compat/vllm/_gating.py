"""vLLM's gated activations. The first half of `input`'s columns is the gate, and the second half is up."""

import torch
from torch import Tensor

from norm_mlir.compat._arguments import fp8_format, require, require_whole_groups
from norm_mlir.compat.vllm._formats import QMAX, STATIC, dynamic
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import gated_activation
from norm_mlir.torch._api.checks import check_count
from norm_mlir.torch._api.functional import bounded_quantize


def silu_and_mul(result: Tensor, input: Tensor) -> None:
    require(result=result)
    gated_activation(input, round_activation=True, out=result)


def mul_and_silu(out: Tensor, input: Tensor) -> None:
    """Takes the second half of the columns for the gate."""
    require(out=out)
    gated_activation(*_halves(input)[::-1], round_activation=True, out=out)


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    require(out=out)
    gated_activation(input, activation="gelu", round_activation=True, out=out)


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    require(out=out)
    gated_activation(input, activation="gelu_tanh", round_activation=True, out=out)


def silu_and_mul_with_clamp(
    result: Tensor, input: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    require(result=result)
    gated_activation(input, alpha=alpha, limit=limit, up_offset=beta, round_activation=True, out=result)


def swigluoai_and_mul(out: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    """Computes gpt-oss's activation, whose gate is the even columns."""
    require(out=out)
    gated_activation(input, interleaved=True, alpha=alpha, limit=limit, up_offset=1.0, out=out)


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    require(input=input, scale=scale)
    quant = STATIC[fp8_format("result", result)]
    gated_activation(input, round_activation=True, dtype=input.dtype, quant=quant, scale=scale, out=result)


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales. Unlike in vLLM's other ops, `scale_ub` bounds the scale itself."""
    gate, up = _halves(input)
    check_count("group_size", group_size, 2)
    require_whole_groups(up, group_size, "group_size")
    layout = "column_major" if is_scale_transposed else "row_major"
    quant = dynamic(quant_dtype, group_size=group_size, scale_layout=layout)
    if scale_ub is not None:
        require(scale_ub=scale_ub)
        scale_ub = scale_ub * QMAX.get(quant_dtype, 127)
    codes, scales = bounded_quantize(up, quant, scale_ub, gate)
    return codes, scales


def _halves(input: Tensor) -> tuple[Tensor, ...]:
    require(input=input)
    if not input.ndim or not input.shape[-1] or input.shape[-1] % 2:
        raise NormError(f"input must have rows of an even length, but has shape {tuple(input.shape)}")
    return input.chunk(2, -1)
