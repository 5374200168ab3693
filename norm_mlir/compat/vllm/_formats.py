"""vLLM's largest codes and least scales, as options of `norm_mlir.torch`."""

from typing import Any

import torch

from norm_mlir.compat._arguments import FP8
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import Quant

QMAX = {dtype: torch.finfo(dtype).max for dtype in FP8} | {torch.float8_e4m3fnuz: 224.0}
STATIC = {dtype: Quant(dtype, qmax=qmax) for dtype, qmax in QMAX.items()}
_SCALE_FLOORS = {torch.int8: 2.0**-23} | {dtype: 1 / (512 * qmax) for dtype, qmax in QMAX.items()}


def dynamic(dtype: torch.dtype, **groups: Any) -> Quant:
    if not isinstance(dtype, torch.dtype) or dtype not in _SCALE_FLOORS:
        raise NormError(f"quant_dtype must be torch.int8 or an fp8 dtype, but is {dtype!r}")
    return Quant(dtype, qmax=QMAX.get(dtype), scale_min=_SCALE_FLOORS[dtype], **groups)
