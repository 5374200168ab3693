"""Registers PyTorch as an array library of the runtime: its types, and how tensors are read and made."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import BYTE, COLUMN_MAJOR, E2M1, ELEMENTS, TILINGS, Element, memory_order
from norm_mlir.runtime.arrays import HOST, LIBRARIES, Place, View, unsupported_type
from norm_mlir.runtime.devices.cuda import CUDA
from norm_mlir.runtime.devices.hip import HIP

DTYPES: dict[Element, torch.dtype] = {
    element: torch.float4_e2m1fn_x2 if element is E2M1 else getattr(torch, element.dtype_name)
    for element in ELEMENTS.values()
}
ELEMENT_OF = {dtype: element for element, dtype in DTYPES.items()}
_STORED_ELEMENT_OF = {**ELEMENT_OF, DTYPES[E2M1]: BYTE}

# A ROCm build of PyTorch calls its devices "cuda" too.
GPU_VENDOR = (HIP if torch.version.hip else CUDA).vendor

LARGE = 4 << 20
"""Bytes that hold a whole huge page wherever they start. NumPy gives the same advice from this size."""
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class TorchArrays:
    def place(self, arrays: Sequence[Any], names: Sequence[str]) -> Place:
        device = None
        for tensor, name in zip(arrays, names):
            if not isinstance(tensor, torch.Tensor):
                raise NormError(
                    f"{name} must be a torch tensor like the others, but is {type(tensor).__name__}"
                )
            device = device or tensor.device
            if tensor.device != device:
                raise NormError(f"{name} is on {tensor.device}, but {names[0]} is on {device}")
        if device is None or device.type == "cpu":
            return HOST
        if device.type != "cuda":
            raise NormError(f"{names[0]} is on {device}, but kernels run only on cpu and cuda devices")
        return Place(GPU_VENDOR, device.index, torch._C._cuda_getCurrentRawStream(device.index))

    def view(self, array: Any, name: str) -> View:
        if (element := _STORED_ELEMENT_OF.get(array.dtype)) is None:
            raise unsupported_type(name, array.dtype)
        refuse_gradient(name, array)
        try:
            view = View(array.data_ptr(), tuple(array.shape), array.stride(), element)
        except RuntimeError:
            view = None
        if view is None or array.is_neg() or (not view.address and array.numel()):
            raise NormError(f"{name} must be a plain dense tensor that holds its own values")
        return view

    def empty(self, shape: tuple[int, ...], element: Element, place: Place, layout: str | None = None) -> Any:
        device = "cpu" if place == HOST else place.device
        if layout:
            return new_result(shape, DTYPES[element], layout, device)
        tensor = torch.empty(shape, dtype=DTYPES[element], device=device)
        return on_huge_pages(tensor) if device == "cpu" else tensor

    def copy(self, source: Any, destination: Any) -> None:
        destination.copy_(source)

    def will_write(self, array: Any, name: str) -> None:
        torch.autograd.graph.increment_version(array)


TORCH = LIBRARIES[torch.Tensor] = TorchArrays()


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Asks Linux for huge pages for a large CPU result, whose page faults would cost more than a kernel."""
    if fresh.nbytes >= LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        size = (fresh.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(fresh.data_ptr() + skipped, size, mmap.MADV_HUGEPAGE)
    return fresh


def new_result(
    shape: Sequence[int],
    dtype: torch.dtype,
    layout: str | None,
    device: torch.device | str | int,
    order: Sequence[int] = (),
    alignment: int = 1,
) -> torch.Tensor:
    """Allocates a result. `alignment` pads the stride between rows or, if column-major, between columns."""
    if layout in TILINGS:  # Kernels leave its padding alone.
        return torch.zeros(shape, dtype=dtype, device=device)
    axes = list(order) if len(order) == len(shape) and not layout else memory_order(len(shape), layout)
    if alignment == 1:
        return torch.empty_permuted(shape, axes, dtype=dtype, device=device)
    padded_axis = axes[0] if layout == COLUMN_MAJOR or len(axes) == 1 else axes[-2]
    strides, step = [0] * len(shape), 1
    for axis in axes[::-1]:
        strides[axis] = round_up(step, alignment) if axis == padded_axis else step
        step = strides[axis] * shape[axis]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def refuse_gradient(name: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NormError(f"{name} needs a gradient, which kernels do not give; call under torch.no_grad()")
