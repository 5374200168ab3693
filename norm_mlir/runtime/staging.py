"""Copies of NumPy arrays in a GPU's memory, so that a GPU program takes NumPy without PyTorch."""

import math
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Element
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.driver import Driver


class Staging(ExitStack):
    """Packed tensors on the current device, each a bare `View`. They are freed when the block ends."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self.place = Place(driver.vendor, driver.current_device())
        self.enter_context(driver.on(self.place.device))

    def empty(self, shape: tuple[int, ...], element: Element) -> View:
        address = self._driver.ask("allocate", c_void_p, max(math.prod(shape), 1) * element.size)
        self.push(lambda failure, *_: self._free(address, failure is not None))
        return View(
            address, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), element
        )

    def _free(self, address: int, failing: bool) -> None:
        try:
            self._driver.call("free", address)
        except NormError:
            if not failing:  # After a kernel's fault every call fails, and the first error tells most.
                raise

    def upload(self, array: Any, element: Element) -> View:
        view, packed = self.empty(array.shape, element), np.ascontiguousarray(array)
        if packed.size:
            self._driver.call("upload", view.address, packed.ctypes.data, packed.nbytes)
        return view

    def download(self, view: View) -> Any:
        """The copy waits for the default stream, where the kernels ran."""
        array = np.empty(view.shape, view.element.dtype)
        if array.size:
            self._driver.call("download", array.ctypes.data, view.address, array.nbytes)
        return array
