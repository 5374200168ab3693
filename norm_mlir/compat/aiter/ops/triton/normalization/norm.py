"""AITER's Triton layernorm functions. They normalise the rounded sum, and truncate int8 codes."""

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in, drop_in_with_autograd
from norm_mlir.compat.aiter._buffers import add_and_normalize
from norm_mlir.compat.aiter._conventions import adding, triton
from norm_mlir.compat.aiter._scales import row_major


@drop_in_with_autograd
def layer_norm(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5, x_bias: Tensor | None = None
) -> Tensor:
    out: Tensor = norm.layer_norm(input, weight, bias, eps, x_bias=x_bias)
    return out


@drop_in_with_autograd
def layernorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> Tensor:
    outs = (out, residual_out)
    return add_and_normalize(norm.layer_norm, outs, residual_in, input, weight, bias, epsilon, x_bias=x_bias)


@drop_in
def layernorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    outs = (out, row_major(yscale, input))
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, quant=triton(out.dtype), out=outs)


@drop_in
def layernorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    quant, outs = triton(out.dtype), (out, row_major(yscale, input))
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, quant=quant, smooth=xscale, out=outs)


@drop_in
def layernorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    add, outs = adding(residual_in, residual_out), (out, row_major(yscale, input), residual_out)
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, quant=triton(out.dtype), out=outs, **add)


@drop_in
def layernorm2d_fwd_with_add_smoothquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    quant, outs = triton(out.dtype), (out, row_major(yscale, input), residual_out)
    add = adding(residual_in, residual_out)
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, quant=quant, smooth=xscale, out=outs, **add)


__getattr__ = lacking(__name__)
