"""Calls a GPU's driver through ctypes. HIP's module API mirrors CUDA's, so one class drives both."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar, NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Geometry

Signatures = Mapping[str, Sequence[Any]]

_SHARED_SIGNATURES: Signatures = {
    "device_count": [POINTER(c_int)],
    "load_module": [POINTER(c_void_p), c_char_p],
    "get_function": [POINTER(c_void_p), c_void_p, c_char_p],
    "allocate": [POINTER(c_void_p), c_size_t],
    "free": [c_void_p],
    "upload": [c_void_p, c_void_p, c_size_t],
    "download": [c_void_p, c_void_p, c_size_t],
}


class DriverCall(NamedTuple):
    """A call that enqueues a kernel, ready to be made again and again."""

    function: Callable[..., int]
    """It has no declared argument types, which ctypes would check at every call."""
    arguments: tuple[Any, ...]
    stream: c_void_p
    """The cell among the arguments that takes the stream."""


class Driver:
    """A vendor's library, with at least one device. A subclass names the functions and switches devices."""

    vendor: ClassVar[str]
    symbols: ClassVar[Mapping[str, str]]
    """The library's name for `launch` and for each of `_SHARED_SIGNATURES`."""

    def __init__(self, library: ctypes.CDLL, own_signatures: Signatures) -> None:
        """`own_signatures` are further functions, by the library's names."""
        self._functions = {}
        for name, argument_types in {**_SHARED_SIGNATURES, **own_signatures}.items():
            function = self._functions[name] = library[self.symbols.get(name, name)]
            function.argtypes, function.restype = argument_types, c_int
        self.library = library
        self._images: list[bytes] = []
        self.start()
        if not self.ask("device_count", c_int):
            raise NormError("the driver finds no device")

    def start(self) -> None:
        """Makes the calls that the library needs before any other."""

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise self.failure(self._functions[name], status)

    def failure(self, function: Any, status: int) -> NormError:
        return NormError(f"{function.__name__} failed: {self.describe(status)}")

    def ask(self, name: str, result_type: Any, *arguments: Any) -> int:
        """Calls a function that gives its result through its first argument."""
        result = result_type()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)

    def load(self, binary: bytes, name: str, shared_bytes: int = 0) -> int:
        """Loads a kernel on the current device, for launches with that much dynamic shared memory."""
        self._images.append(binary)  # HIP keeps a pointer into the image, and makes no copy.
        module = self.ask("load_module", c_void_p, binary)
        return self.ask("get_function", c_void_p, module, name.encode())

    def bind_launch(self, function: c_void_p, geometry: Geometry, parameters: Any) -> DriverCall:
        """Returns the plain launch call, which takes no attributes. `parameters` point at the arguments."""
        stream, sizes = c_void_p(), (*geometry.grid, *geometry.block, geometry.shared_bytes)
        arguments = (function, *sizes, stream, parameters, None)
        return DriverCall(self.library[self.symbols["launch"]], arguments, stream)

    def spilt_bytes(self, function: int) -> int:
        """Returns the bytes that a thread spills, if the driver allocated registers as it loaded a kernel."""
        return 0

    def describe(self, status: int) -> str:
        """Returns the library's own text for an error."""
        raise NotImplementedError

    def current_device(self) -> int:
        raise NotImplementedError

    def chip(self, device: int) -> str:
        """Returns the name of the target that suits `device` best, which may be one that we lack."""
        raise NotImplementedError

    def compute_units(self, device: int) -> int:
        raise NotImplementedError

    def runs(self, target: str, device: int) -> bool:
        return target == self.chip(device)

    def enter(self, device: int) -> int | None:
        """Makes `device` current. Returns what `leave` needs to undo that, or None if it already was."""
        raise NotImplementedError

    def leave(self, previous: int) -> None:
        raise NotImplementedError

    @contextmanager
    def on(self, device: int) -> Iterator[None]:
        previous = self.enter(device)
        try:
            yield
        finally:
            if previous is not None:
                self.leave(previous)
