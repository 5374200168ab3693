"""AITER's Triton quantisers to MXFP4."""

from typing import Any

import torch
from torch import Tensor

from norm_mlir import NormError
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter import dtypes
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._scales import shuffled_shape
from norm_mlir.compat.aiter.ops.triton.quant._flatten import flattened
from norm_mlir.compat.aiter.ops.triton.quant._pair import first_norm, second_norm
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.torch import Quant

_PLAIN = Quant(dtypes.fp4x2, mx=True, scale_rule="even")
_SHUFFLED = Quant(dtypes.fp4x2, mx=True, scale_rule="even", scale_layout="shuffled")


@drop_in
def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float = 0.0,
    res1: Tensor | None = None,
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> tuple[Any, ...]:
    """`((q, scales), y1, y2, sum)`, with None for each that was not asked for. q and the scales are bytes."""
    if inargs not in ("auto", "triton"):  # AITER too refuses "gluon" on every chip that we compile for.
        raise NormError(f"inargs must be 'auto' or 'triton', but is {inargs!r}")
    rows, length = matrix_shape(x1)
    whole = corner = None
    if scale_shuffle_padding and not shuffle:
        whole = x1.new_zeros(shuffled_shape(rows, ceil_div(length, 32)), dtype=torch.uint8)
        corner = whole.view(dtypes.fp8_e8m0)[:rows, : ceil_div(length, 32)]
    quant = _SHUFFLED if shuffle else _PLAIN
    (q, scales), y1, total = first_norm(
        x1, x1_weight, x1_epsilon, res1, output_unquantized_inp1, corner, quant=quant
    )
    scales = scales.view(torch.uint8) if whole is None else whole
    return (q, scales), y1, second_norm("x2", x2, x2_weight, x2_epsilon, x1), total


@drop_in
def fused_flatten_mxfp4_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises x with its last two axes joined. It returns bytes, and stores the scales by columns."""
    codes, scales = flattened(x, _PLAIN, 32, by_columns=True)
    return codes, scales.view(torch.uint8)


__getattr__ = lacking(__name__)
