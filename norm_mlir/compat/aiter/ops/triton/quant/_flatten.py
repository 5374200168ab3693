"""Quantises the heads of each token as one row, without first copying them together."""

import torch
from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import require_whole_groups
from norm_mlir.compat.aiter._scales import E8M0
from norm_mlir.torch._api.checks import check_count


def flattened(x: Tensor, quant: norm.Quant, group_size: int, by_columns: bool) -> tuple[Tensor, Tensor]:
    if x.ndim != 3:
        raise NormError(f"x must have three axes, but has shape {tuple(x.shape)}")
    check_count("group_size", group_size, 2)
    require_whole_groups(x, group_size, "group_size")
    tokens, heads, groups = *x.shape[:2], x.shape[2] // group_size
    dtype, order = E8M0 if quant.mx else torch.float32, (1, 0) if by_columns else (0, 1)
    scales = torch.empty_permuted((tokens, heads * groups), order, dtype=dtype, device=x.device)
    codes, _ = norm.quantize(x, quant, out=(None, scales.view(tokens, heads, groups)))
    return codes.flatten(1), scales
