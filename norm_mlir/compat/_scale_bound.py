"""Turns `scale_ub`, a tensor, into the constant that a kernel is compiled for."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from norm_mlir.compat._arguments import require
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import SMALLEST_AMAX
from norm_mlir.torch._api.checks import F32_MAX

_read = WeakIdKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def amax_bound(scale_ub: torch.Tensor) -> float:
    """Reading a GPU's tensor waits for the GPU, so that is done once for each version of it."""
    require(scale_ub=scale_ub)
    if scale_ub.numel() != 1:
        raise NormError(f"scale_ub must hold one value, but has shape {tuple(scale_ub.shape)}")
    version = None if scale_ub.is_inference() else (scale_ub._version, scale_ub.data_ptr())
    known: tuple[object, float] | None = _read.get(scale_ub)  # type: ignore[no-untyped-call]
    capturing = scale_ub.is_cuda and torch.cuda.is_current_stream_capturing()
    # An inference tensor has no version, so it is read whenever that is possible.
    if known and known[0] == version and (version or capturing):
        return known[1]
    if capturing:
        raise NormError("scale_ub cannot be read while a graph is captured; call once before the capture")
    # Any bound this low gives the scale's floor, as zero or a negative one does.
    bound = min(max(float(scale_ub.item()), SMALLEST_AMAX), F32_MAX)
    _read[scale_ub] = version, bound
    return bound
