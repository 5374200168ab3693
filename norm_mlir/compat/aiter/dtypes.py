"""AITER's names for the types that its norms take."""

import torch

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, resolved

fp32, fp16, bf16, i8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
fp4x2, fp8_e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
fp8: torch.dtype


# Asking for the chip starts HIP, which an import must not do.
__getattr__ = lacking(__name__, fp8=lambda: resolved(CHIPS_FP8))
