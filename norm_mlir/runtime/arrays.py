"""What the runtime needs from an array library, and NumPy's implementation of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import ELEMENTS, LAST_AXIS_OUTERMOST, TILINGS, Element


class View(NamedTuple):
    """The address, shape, strides and element type of a tensor."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    element: Element

    @property
    def has_packed_rows(self) -> bool:
        return not self.shape or self.strides[-1] == 1 or self.shape[-1] == 1 or 0 in self.shape

    @property
    def needs_copy(self) -> bool:
        """Whether a kernel cannot read it in place. Weights in an old safetensors file can be misaligned."""
        return not self.has_packed_rows or self.address % self.element.size != 0


class Place(NamedTuple):
    """The device that holds a call's tensors, and the stream that its launches go to."""

    memory: str = "cpu"
    """The vendor of the device."""
    device: int = 0
    stream: int = 0

    def __str__(self) -> str:
        return "the CPU" if self.memory == "cpu" else f"{self.memory.upper()} GPU {self.device}"


HOST = Place()


@functools.cache
def _element_of(dtype: np.dtype[Any]) -> Element | None:
    return next((element for element in ELEMENTS.values() if element.dtype == dtype), None)


class Arrays(Protocol):
    """An array library. A method that takes a `name` puts it in its error for an unusable array."""

    def place(self, arrays: Sequence[Any], names: Sequence[str]) -> Place:
        """Returns the one device that holds all of `arrays`."""

    def view(self, array: Any, name: str) -> View: ...

    def empty(self, shape: tuple[int, ...], element: Element, place: Place, layout: str | None = None) -> Any:
        """Allocates a packed array. A shuffled one is zeroed, since kernels leave its padding alone."""

    def copy(self, source: Any, destination: Any) -> None: ...

    def will_write(self, array: Any, name: str) -> None: ...


class NumPyArrays:
    def place(self, arrays: Sequence[Any], names: Sequence[str]) -> Place:
        for array, name in zip(arrays, names):
            if not isinstance(array, np.ndarray):
                raise NormError(
                    f"{name} must be a NumPy array like the others, but is {type(array).__name__}"
                )
        return HOST

    def view(self, array: Any, name: str) -> View:
        if (element := _element_of(array.dtype)) is None:
            raise unsupported_type(name, array.dtype)
        if not array.flags.aligned:
            raise NormError(f"{name} is not aligned to its own elements; copy it first")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.ctypes.data, array.shape, strides, element)

    def empty(self, shape: tuple[int, ...], element: Element, place: Place, layout: str | None = None) -> Any:
        if layout in LAST_AXIS_OUTERMOST:
            return np.moveaxis(np.empty((shape[-1], *shape[:-1]), element.dtype), 0, -1)
        return (np.zeros if layout in TILINGS else np.empty)(shape, element.dtype)

    def copy(self, source: Any, destination: Any) -> None:
        destination[...] = source

    def will_write(self, array: Any, name: str) -> None:
        if not array.flags.writeable:
            raise NormError(f"{name} is read-only")


NUMPY = NumPyArrays()

LIBRARIES: dict[type, Arrays] = {np.ndarray: NUMPY}
"""By the class of its arrays: each library that has registered itself."""
LOADERS: dict[str, Callable[[], object]] = {}
"""By the package that defines that class: what makes a library register itself, when it is first needed."""


def library_of(array: Any, name: str) -> Arrays:
    for base in type(array).__mro__:
        if base not in LIBRARIES and base.__module__ in LOADERS:
            LOADERS[base.__module__]()
        if base in LIBRARIES:
            return LIBRARIES[base]
    raise NormError(f"{name} must be a NumPy array or a torch tensor, but is {type(array).__name__}")


def unsupported_type(name: str, dtype: object) -> NormError:
    return NormError(f"{name} has the type {dtype}, but kernels take only {', '.join(ELEMENTS)}")
