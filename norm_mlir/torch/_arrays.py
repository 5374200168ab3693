"""PyTorch's side of `runtime.arrays.Arrays`."""

from collections.abc import Sequence
from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import BYTE, COLUMN_MAJOR, E2M1, ELEMENTS, SHUFFLED, Element
from norm_mlir.runtime.arrays import HOST, Place, View, unsupported_type
from norm_mlir.runtime.pages import advise_huge_pages

DTYPES: dict[Element, torch.dtype] = {
    element: torch.float4_e2m1fn_x2 if element is E2M1 else getattr(torch, element.dtype_name)
    for element in ELEMENTS.values()
}
ELEMENT_OF = {dtype: element for element, dtype in DTYPES.items()}
_STORED_ELEMENT_OF = {**ELEMENT_OF, DTYPES[E2M1]: BYTE}

# A ROCm build of PyTorch calls its devices "cuda" too.
_GPU_VENDOR = "amd" if torch.version.hip else "nvidia"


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
        return Place(_GPU_VENDOR, device.index, torch._C._cuda_getCurrentRawStream(device.index))

    def view(self, array: Any, name: str) -> View:
        if (element := _STORED_ELEMENT_OF.get(array.dtype)) is None:
            raise unsupported_type(name, array.dtype)
        if array.requires_grad and torch.is_grad_enabled():
            raise NormError(f"{name} needs a gradient, which kernels do not give; call under torch.no_grad()")
        try:
            view = View(array.data_ptr(), tuple(array.shape), array.stride(), element)
        except RuntimeError:
            view = None
        if view is None or array.is_neg() or (not view.address and array.numel()):
            raise NormError(f"{name} must be a plain dense tensor that holds its own values")
        return view

    def empty(self, shape: tuple[int, ...], element: Element, place: Place, layout: str | None = None) -> Any:
        device = "cpu" if place.vendor == "cpu" else place.device
        if layout == COLUMN_MAJOR:
            return torch.empty((shape[-1], *shape[:-1]), dtype=DTYPES[element], device=device).movedim(0, -1)
        if layout == SHUFFLED:
            return torch.zeros(shape, dtype=DTYPES[element], device=device)
        tensor = torch.empty(shape, dtype=DTYPES[element], device=device)
        return on_huge_pages(tensor) if device == "cpu" else tensor

    def copy(self, source: Any, destination: Any) -> None:
        destination.copy_(source)

    def will_write(self, array: Any, name: str) -> None:
        torch.autograd.graph.increment_version(array)


TORCH = TorchArrays()


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
