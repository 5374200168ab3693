"""vLLM's quantisers that follow no norm."""

import torch
from torch import Tensor

from norm_mlir.compat._arguments import fp8_format, refuse, require
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, resolved
from norm_mlir.compat.vllm._formats import QMAX, STATIC, dynamic
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import Quant, quantize
from norm_mlir.torch._api.functional import bounded_quantize

_INT8 = Quant(torch.int8, zero_scale=0.0)


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales. A given `scale` must be one value, so `group_shape` says nothing."""
    require(input=input)
    if input.ndim != 2:
        raise NormError(f"input must have two axes, but has shape {tuple(input.shape)}")
    rows = len(input)
    if output is None:
        padded = max(num_token_padding or 0, rows)
        output = input.new_empty((padded, input.shape[1]), dtype=resolved(CHIPS_FP8))
    elif num_token_padding is not None:
        raise NormError("num_token_padding cannot be combined with output")
    dtype = fp8_format("output", output)
    if scale is None and use_per_token_if_dynamic:
        scale = input.new_empty((len(output), 1), dtype=torch.float32)
        bounded_quantize(input, dynamic(dtype), scale_ub, out=(output[:rows], scale[:rows]))
        return output, scale
    if scale is None:  # No kernel of ours reduces a whole tensor.
        amax = torch.linalg.vector_norm(input, torch.inf).float().reshape(1)
        scale = (amax / QMAX[dtype]).clamp(min=torch.finfo(torch.float32).tiny)
    quantize(input, STATIC[dtype], scale=scale, out=output[:rows])
    return output, scale


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, None]:
    """Returns the codes, `scale` or one for each token, and no zero points."""
    refuse(azp=azp)
    if not symmetric:
        raise NormError("zero points are not supported, so symmetric must be True")
    if scale is not None:
        return quantize(input, torch.int8, scale=scale), scale, None
    codes, scales = quantize(input, _INT8)
    return codes, scales.view(-1, 1), None
