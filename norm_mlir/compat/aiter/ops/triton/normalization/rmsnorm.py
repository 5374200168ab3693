"""AITER's Triton rmsnorm functions. They normalise the rounded sum, and truncate int8 codes."""

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in, drop_in_with_autograd
from norm_mlir.compat.aiter._buffers import add_and_normalize
from norm_mlir.compat.aiter._conventions import adding, triton
from norm_mlir.compat.aiter._scales import row_major
from norm_mlir.torch._api.functional import bounded_rms_norm


@drop_in_with_autograd
def rms_norm(input: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out: Tensor = norm.rms_norm(input, weight, epsilon)
    return out


@drop_in
def rmsnorm_forward_inference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out: Tensor = norm.rms_norm(x, weight, eps)
    return out


@drop_in_with_autograd
def rmsnorm2d_fwd_with_add(
    out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, weight: Tensor, epsilon: float
) -> Tensor:
    return add_and_normalize(norm.rms_norm, (out, residual_out), residual_in, input, weight, epsilon)


@drop_in
def rmsnorm2d_fwd_with_smoothquant(
    out: Tensor, input: Tensor, xscale: Tensor, yscale: Tensor, weight: Tensor, epsilon: float
) -> None:
    outs = (out, row_major(yscale, input))
    norm.rms_norm(input, weight, epsilon, quant=triton(out.dtype), smooth=xscale, out=outs)


@drop_in
def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    scale_ub: Tensor | None = None,
    clamp_out: bool = False,
    dump_rms_norm: bool = False,
) -> Tensor | None:
    """`scale_ub` bounds each row's amax. With `dump_rms_norm`, returns y before it is quantised."""
    quant = triton(out.dtype, clamp_out, amax_min=None if scale_ub is None else 1e-12)
    dumps = bool(dump_rms_norm)
    outs = (out, row_major(yscale, input), *[None] * dumps)
    results = bounded_rms_norm(
        input, weight, epsilon, scale_ub, quant=quant, return_unquantized=dumps, out=outs
    )
    return results[2] if dumps else None


@drop_in
def rmsnorm2d_fwd_with_add_smoothquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
) -> None:
    add, outs = adding(residual_in, residual_out), (out, row_major(yscale, input), residual_out)
    norm.rms_norm(input, weight, epsilon, quant=triton(out.dtype), smooth=xscale, out=outs, **add)


@drop_in
def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
) -> None:
    add, outs = adding(residual_in, residual_out), (out, row_major(yscale, input), residual_out)
    norm.rms_norm(input, weight, epsilon, quant=triton(out.dtype), out=outs, **add)


__getattr__ = lacking(__name__)
