"""The HIP runtime, versions 5 to 8."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from ctypes import POINTER, c_char_p, c_int, c_void_p
from importlib.machinery import PathFinder
from pathlib import Path
from typing import ClassVar, NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.devices.driver import Driver, Signatures

_LIBRARY = "libamdhip64"
_SUFFIXES = (".so", ".so.8", ".so.7", ".so.6", ".so.5")


class _Properties(NamedTuple):
    """One layout of `hipDeviceProp_t`."""

    function: str
    size: int
    arch_offset: int
    """Where the string `gcnArchName` starts."""
    units_offset: int
    """Where `multiProcessorCount` is."""


# HIP 6 rearranged the struct, and gave the function that fills the new one a name of its own.
_SINCE_6 = _Properties("hipGetDevicePropertiesR0600", 1472, 1160, 388)
_BEFORE_6 = _Properties("hipGetDeviceProperties", 792, 396, 336)


class HIP(Driver):
    """AMD's driver. It knows no launch attributes, so it launches without them.

    HIP starts itself. `hipInit` is left out, since in HIP 5 it calls a missing GPU an invalid device.
    """

    vendor = "amd"
    symbols: ClassVar[Mapping[str, str]] = {
        "device_count": "hipGetDeviceCount",
        "load_module": "hipModuleLoadData",
        "get_function": "hipModuleGetFunction",
        "launch": "hipModuleLaunchKernel",
        "allocate": "hipMalloc",
        "free": "hipFree",
        "upload": "hipMemcpyHtoD",
        "download": "hipMemcpyDtoH",
    }

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        library = library or find_library()
        self._properties = _SINCE_6 if hasattr(library, _SINCE_6.function) else _BEFORE_6
        self._error_string = library["hipGetErrorString"]
        self._error_string.argtypes, self._error_string.restype = [c_int], c_char_p
        own: Signatures = {
            "hipGetDevice": [POINTER(c_int)],
            "hipSetDevice": [c_int],
            self._properties.function: [c_void_p, c_int],
        }
        super().__init__(library, own)

    def describe(self, status: int) -> str:
        # HIP also keeps the error for the thread, and PyTorch would blame its own next launch for it.
        self.library.hipGetLastError()
        return f"{self._error_string(status).decode()} ({status})"

    def current_device(self) -> int:
        return self.ask("hipGetDevice", c_int)

    def _describe_device(self, device: int) -> bytes:
        # Twice the size, in case a release appends fields.
        properties = ctypes.create_string_buffer(2 * self._properties.size)
        self.call(self._properties.function, properties, device)
        return properties.raw

    def compute_units(self, device: int) -> int:
        return c_int.from_buffer_copy(self._describe_device(device), self._properties.units_offset).value

    def chip(self, device: int) -> str:
        name = self._describe_device(device)[self._properties.arch_offset :].partition(b"\0")[0].decode()
        # Features follow, as in gfx942:sramecc+:xnack-. Our code objects allow either setting of each.
        return name.partition(":")[0]

    def enter(self, device: int) -> int | None:
        if (previous := self.current_device()) == device:
            return None
        self.call("hipSetDevice", device)
        return previous

    def leave(self, previous: int) -> None:
        self.call("hipSetDevice", previous)


def find_library() -> ctypes.CDLL:
    """Loads the `libamdhip64` that PyTorch uses or would use, or else the system's.

    Each copy of HIP in a process has its own streams and current device, so PyTorch's would mean nothing to
    a second one.
    """
    bundled = [path.resolve() for path in _bundled_with_torch()]
    if loaded := _loaded():
        return ctypes.CDLL(str(min(loaded, key=lambda path: path not in bundled)), os.RTLD_NOLOAD)
    for candidate in (*map(str, bundled), *_on_the_system()):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            # One that exists is the one that was meant, so another version does not take its place.
            if not str(error).startswith(f"{candidate}: cannot open"):
                raise NormError(f"cannot load {candidate}: {error}") from None
    raise NormError(f"found no {_LIBRARY}; set ROCM_PATH if ROCm is installed")


def _loaded() -> list[Path]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    # A wheel may add a hash to the name of a library that it bundles.
    return [Path(path) for path in re.findall(rf" (/(?:.*/)?{_LIBRARY}[-\w]*\.so[-.\w]*)", maps)]


def _bundled_with_torch() -> Iterator[Path]:
    """Finds the library in PyTorch's wheel, or in the package that AMD's wheel needs. Imports neither."""
    for package in ("torch", "_rocm_sdk_core"):
        spec = PathFinder.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            yield from sorted(Path(folder, "lib").glob(f"{_LIBRARY}*.so*"))


def _on_the_system() -> Iterator[str]:
    """Yields the paths to try in order. The empty folder stands for the dynamic loader's own search."""
    chosen = _folders_of(root) if (root := os.environ.get("ROCM_PATH")) else []
    for folder in (*chosen, "", *_folders_of("/opt/rocm")):
        yield from (os.path.join(folder, _LIBRARY + suffix) for suffix in _SUFFIXES)


def _folders_of(root: str) -> list[str]:
    """Returns a ROCm installation's library folders. Newer ones have `core-VERSION`, the latest first."""
    cores = sorted(
        Path(root).glob("core-*/lib"), key=lambda lib: [*map(int, re.findall(r"\d+", lib.parent.name))]
    )
    return [os.path.join(root, "lib"), *map(str, reversed(cores))]
