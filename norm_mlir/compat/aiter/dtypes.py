"""AITER's names for the types that its norms take."""

import torch

from norm_mlir.compat.aiter._conventions import CHIPS_FP8, resolved

fp32, fp16, bf16, i8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
fp4x2, fp8_e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
fp8: torch.dtype


def __getattr__(name: str) -> torch.dtype:
    """Finds `fp8` when it is first used. Asking for the chip starts HIP, which an import must not do."""
    if name != "fp8":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return resolved(CHIPS_FP8)
