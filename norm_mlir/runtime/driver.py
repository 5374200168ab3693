"""Loads and launches on a GPU through ctypes. HIP's module API mirrors CUDA's, so one class drives both."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, ClassVar

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.executable import Executable

Signatures = Mapping[str, Sequence[Any]]

SHARED_SIGNATURES: Signatures = {
    "device_count": [POINTER(c_int)],
    "load_module": [POINTER(c_void_p), c_char_p],
    "get_function": [POINTER(c_void_p), c_void_p, c_char_p],
    "launch": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
    "allocate": [POINTER(c_void_p), c_size_t],
    "free": [c_void_p],
    "upload": [c_void_p, c_void_p, c_size_t],
    "download": [c_void_p, c_void_p, c_size_t],
}


class Driver:
    """A vendor's library, with at least one device. A subclass names the functions and switches devices."""

    vendor: ClassVar[str]
    symbols: ClassVar[Mapping[str, str]]
    """The library's name for each of `SHARED_SIGNATURES`."""

    def __init__(self, library: ctypes.CDLL, own_signatures: Signatures) -> None:
        """`own_signatures` are further functions, by the library's names."""
        self._functions = {}
        for name, argument_types in {**SHARED_SIGNATURES, **own_signatures}.items():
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
            raise NormError(f"{self.symbols.get(name, name)} failed: {self.describe(status)}")

    def ask(self, name: str, result_type: Any, *arguments: Any) -> int:
        """Calls a function that gives its result through its first argument."""
        result = result_type()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)

    def load(self, binary: bytes, name: str) -> int:
        """The kernel `name` of `binary`, on the current device."""
        self._images.append(binary)  # HIP keeps a pointer into the image, and makes no copy.
        module = self.ask("load_module", c_void_p, binary)
        return self.ask("get_function", c_void_p, module, name.encode())

    def describe(self, status: int) -> str:
        """The library's own text for an error."""
        raise NotImplementedError

    def current_device(self) -> int:
        raise NotImplementedError

    def chip(self, device: int) -> str:
        """The name of the target that suits `device` best, which may be one that we lack."""
        raise NotImplementedError

    def compute_units(self, device: int) -> int:
        raise NotImplementedError

    def runs(self, target: str, device: int) -> bool:
        return target == self.chip(device)

    def enter(self, device: int) -> int | None:
        """Makes `device` current. Gives what `leave` needs to undo that, or None if it already was."""
        raise NotImplementedError

    def leave(self, previous: int) -> None:
        raise NotImplementedError

    def on(self, device: int) -> "_OnDevice":
        return _OnDevice(self, device)


class _OnDevice:
    """A class, since `contextlib` would add a microsecond to every launch."""

    def __init__(self, driver: Driver, device: int) -> None:
        self._driver, self._device = driver, device

    def __enter__(self) -> None:
        self._previous = self._driver.enter(self._device)

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None:
            self._driver.leave(self._previous)


class GPUExecutable(Executable):
    """A launch only enqueues work on the caller's stream, so it can be captured in a graph.

    Modules are never unloaded, since a captured graph may outlive every Python object.
    """

    def __init__(self, build: Build, driver: Driver) -> None:
        super().__init__(build)
        self._driver = driver
        self._functions: dict[int, int] = {}
        self._count = len(self.interface.arguments)
        self._values, self._pointers = ctypes.c_int64 * self._count, c_void_p * self._count

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> None:
        packed = self._values(*values)
        first = ctypes.addressof(packed)
        pointers = self._pointers(*range(first, first + 8 * self._count, 8))
        with self._driver.on(place.device):
            function = self._functions.get(place.device) or self._load(place.device)
            self._driver.call(
                "launch", function, grid, 1, 1, self.block, 1, 1, 0, place.stream, pointers, None
            )

    def handle(self, device: int) -> int:
        """The driver's name for the kernel, once it has been launched on `device`."""
        return self._functions[device]

    def _load(self, device: int) -> int:
        driver, target = self._driver, self.interface.schedule.target
        if not driver.runs(target, device):
            raise NormError(
                f"the program is compiled for {target}, but GPU {device} is {driver.chip(device)}"
            )
        self._functions[device] = driver.load(self.binary, self.interface.name)
        return self._functions[device]
