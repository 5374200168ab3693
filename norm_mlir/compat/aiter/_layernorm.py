"""AITER's top-level layernorm functions. As in its Composable Kernel code, they normalise the f32 sum."""

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat.aiter._arguments import drop_in
from norm_mlir.compat.aiter._conventions import adding, ck
from norm_mlir.compat.aiter._scales import row_major


@drop_in
def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> Tensor:
    out: Tensor = norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias)
    return out


@drop_in
def layernorm2d_fwd(
    input: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5, x_bias: Tensor | None = None
) -> Tensor:
    return layer_norm(input, weight, bias, epsilon, x_bias)


@drop_in
def layernorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> None:
    add, outs = adding(residual_in, residual_out), (out, residual_out)
    norm.layer_norm(
        input, weight, bias, epsilon, x_bias=x_bias, round_sum=False, dtype=out.dtype, out=outs, **add
    )


@drop_in
def layernorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> None:
    outs = (out, row_major(yscale, input))
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, quant=ck(out.dtype), smooth=xscale, out=outs)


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
    epsilon: float,
    x_bias: Tensor | None = None,
) -> None:
    options = adding(residual_in, residual_out)
    options.update(round_sum=False, quant=ck(out.dtype))
    outs = (out, row_major(yscale, input), residual_out)
    norm.layer_norm(input, weight, bias, epsilon, x_bias=x_bias, smooth=xscale, out=outs, **options)
