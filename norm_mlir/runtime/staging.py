"""Copies of NumPy arrays in a GPU's memory, so that a GPU program takes NumPy without PyTorch."""

from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import TILINGS, Tensor, memory_order
from norm_mlir.runtime.arrays import HOST, NUMPY, Place, View
from norm_mlir.runtime.devices.driver import Driver


class Staging(ExitStack):
    """Packed tensors on the current device, each a bare `View`. They are freed when the block ends."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self.place = Place(driver.vendor, driver.current_device())
        self.enter_context(driver.on(self.place.device))

    def empty(self, shape: tuple[int, ...], type_: Tensor) -> View:
        """Allocates a tensor with the layout that `Arrays.empty` gives."""
        if type_.layout in TILINGS:
            return self.upload(NUMPY.empty(shape, type_.element, HOST, type_.layout), type_)
        return self._allocate(shape, type_)

    def upload(self, array: Any, type_: Tensor) -> View:
        view = self._allocate(array.shape, type_)
        packed = np.ascontiguousarray(array.transpose(memory_order(array.ndim, type_.layout)))
        if packed.size:
            self._driver.call("upload", view.address, packed.ctypes.data, packed.nbytes)
        return view

    def download(self, view: View, type_: Tensor) -> Any:
        """Copies a tensor to the host. The copy waits for the default stream, where the kernels ran."""
        array = NUMPY.empty(view.shape, view.element, HOST, type_.layout)
        if array.size:
            self._driver.call("download", array.ctypes.data, view.address, array.nbytes)
        return array

    def copy(self, source: View, destination: View) -> None:
        """Copies a tensor of no layout, by way of the host."""
        array = self.download(source, Tensor(source.shape, source.element))
        if array.size:
            self._driver.call("upload", destination.address, array.ctypes.data, array.nbytes)

    def _allocate(self, shape: tuple[int, ...], type_: Tensor) -> View:
        element, strides, count = type_.stored_element, [0] * len(shape), 1
        for axis in reversed(memory_order(len(shape), type_.layout)):
            strides[axis], count = count, count * shape[axis]
        address = self._driver.ask("allocate", c_void_p, max(count, 1) * element.size)
        self.push(lambda failure, *_: self._free(address, failure is not None))
        return View(address, shape, tuple(strides), element)

    def _free(self, address: int, failing: bool) -> None:
        try:
            self._driver.call("free", address)
        except NormError:
            if not failing:  # After a kernel's fault every call fails, and the first error tells most.
                raise
