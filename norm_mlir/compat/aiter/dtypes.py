"""AITER's names for the types that its norms take."""

import torch

from norm_mlir.dialect.types import E4M3_FNUZ
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.devices import default_target

fp32, fp16, bf16, i8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
fp4x2, fp8_e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
# Asking for the chip opens a driver, which an import should do only where the answer can matter.
_is_fnuz = torch.version.hip and E4M3_FNUZ in find_target(default_target()).native_codes
fp8 = torch.float8_e4m3fnuz if _is_fnuz else torch.float8_e4m3fn
