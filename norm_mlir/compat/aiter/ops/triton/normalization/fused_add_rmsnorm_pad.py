"""AITER's Triton rmsnorm that pads the rows of its result. It normalises the sum before rounding it."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._conventions import adding
from norm_mlir.dialect.sizes import round_up
from norm_mlir.torch._api.checks import check_count


@drop_in
def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Any:
    """Returns y, padded with zeros to a multiple of `x_pad_to_multiple` columns, and with `res` the sum."""
    check_count("x_pad_to_multiple", x_pad_to_multiple, 0)
    rows, length = matrix_shape(x)
    out = x.new_empty((rows, round_up(length, x_pad_to_multiple or 1)))
    out[:, length:].zero_()
    if res is None:
        norm.rms_norm(x, weight, epsilon, out=out[:, :length])
        return out
    outs = (out[:, :length], None)
    _, total = norm.rms_norm(x, weight, epsilon, **adding(res, res), round_sum=False, out=outs)
    return out, total


__getattr__ = lacking(__name__)
