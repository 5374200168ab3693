"""AITER's top-level rmsnorm functions that quantise their result to `out`'s dtype."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import require_whole_groups
from norm_mlir.compat.aiter import _scales, dtypes
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._conventions import adding, floored, opus, picks_hip, roundings
from norm_mlir.dialect.sizes import round_up
from norm_mlir.torch._api.checks import check_count


@drop_in
def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    _hip(input, weight, epsilon, [out, scale], group_size, shuffle_scale, weight_offset=float(gemma_norm))


@drop_in
def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    outs, add = [out, scale, residual_out], adding(residual_in, residual_out)
    _hip(input, weight, epsilon, outs, group_size, shuffle_scale, weight_offset=float(gemma_norm), **add)


@drop_in
def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    _dispatch(input, weight, epsilon, [out, yscale], group_size, shuffle_scale, use_model_sensitive_rmsnorm)


@drop_in
def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    outs, add = [out, yscale, residual_out], adding(residual_in, residual_out)
    _dispatch(input, weight, epsilon, outs, group_size, shuffle_scale, use_model_sensitive_rmsnorm, **add)


@drop_in
def rmsnorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    _opus(input, weight, epsilon, [out, yscale], use_model_sensitive_rmsnorm, smooth=xscale)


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
    out_before_quant: Tensor | None = None,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """`out_before_quant` receives the quantiser's input, which is already multiplied by `xscale`."""
    outs, options = [out, yscale, residual_out], adding(residual_in, residual_out)
    if out_before_quant is not None:
        outs.insert(2, out_before_quant)
        options["return_unquantized"] = "smoothed"
    _opus(input, weight, epsilon, outs, use_model_sensitive_rmsnorm, smooth=xscale, **options)


def _dispatch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    outs: list[Tensor],
    group: int,
    shuffle: bool,
    sensitive: int,
    **options: Any,
) -> None:
    if group or shuffle or _is_mx(outs) or picks_hip(x, sensitive):
        _hip(x, weight, eps, outs, group, shuffle, sensitive, **options)
    else:
        _opus(x, weight, eps, outs, sensitive, **options)


def _is_mx(outs: list[Tensor]) -> bool:
    """Returns whether the scales are MX bytes. With fp4 codes they are, whatever their buffer's dtype."""
    return outs[0].dtype == dtypes.fp4x2 or outs[1].element_size() == 1


def _opus(x: Tensor, weight: Tensor, eps: float, outs: list[Tensor], sensitive: int, **options: Any) -> None:
    out, buffer, *others = outs
    results = (out, _scales.row_major(buffer, x), *others)
    norm.rms_norm(x, weight, eps, quant=opus(out.dtype), out=results, **roundings(x, sensitive), **options)


def _hip(
    x: Tensor,
    weight: Tensor,
    eps: float,
    outs: list[Tensor],
    group: int,
    shuffle: bool,
    sensitive: int = 0,
    **options: Any,
) -> None:
    (out, buffer, *others), mx = outs, _is_mx(outs)
    check_count("group_size", group, 0)
    if mx and not group:
        raise NormError(f"group_size is 0, but {out.dtype} codes with {buffer.dtype} scales mean MX groups")
    require_whole_groups(x, group or 1)
    groups = matrix_shape(x)[1] // group if group else 1

    def run(scales: Tensor | None, layout: str = "row_major") -> Any:
        quant = floored(out.dtype, group_size=group or None, mx=mx, scale_layout=layout)
        return norm.rms_norm(
            x, weight, eps, quant=quant, out=(out, scales, *others), **roundings(x, sensitive), **options
        )

    if not shuffle:
        run(_scales.row_major(buffer, x, groups, mx))
    elif not mx or group != 32:
        run(_scales.column_major(buffer, x, groups, mx))
    else:
        rows, columns = _scales.shuffled_shape(len(x), groups)
        if buffer.numel() * buffer.element_size() >= rows * columns:
            run(_scales.start_of(buffer, rows * columns, mx).view(rows, columns), "shuffled")
        else:  # AITER needs only whole tiles of 32 rows, which are the start of our result.
            tiles = _scales.start_of(buffer, round_up(len(x), 32) * columns, mx)
            tiles.copy_(run(None, "shuffled")[1].view(-1)[: len(tiles)])
