"""The CUDA driver."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, ClassVar

from norm_mlir.lowering.abi import Geometry, LaunchAttribute
from norm_mlir.passes.targets import all_targets
from norm_mlir.runtime.devices.driver import Driver, DriverCall, Signatures

_MULTIPROCESSORS, _COMPUTE_MAJOR, _COMPUTE_MINOR = 16, 75, 76
_LOCAL_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 3, 8
_LAUNCH_ATTRIBUTES: Mapping[LaunchAttribute, int] = {"programmatic_dependent_launch": 6}
"""Each one's `CUlaunchAttributeID`. Its value is a flag, which is set."""

_SIGNATURES: Signatures = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuFuncGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
}


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", ctypes.c_int64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("count", c_uint),
    )


class CUDA(Driver):
    vendor = "nvidia"
    symbols: ClassVar[Mapping[str, str]] = {
        "device_count": "cuDeviceGetCount",
        "load_module": "cuModuleLoadData",
        "get_function": "cuModuleGetFunction",
        "launch": "cuLaunchKernel",
        "allocate": "cuMemAlloc_v2",
        "free": "cuMemFree_v2",
        "upload": "cuMemcpyHtoD_v2",
        "download": "cuMemcpyDtoH_v2",
    }

    def __init__(self) -> None:
        self._contexts: dict[int, int] = {}
        super().__init__(ctypes.CDLL("libcuda.so.1"), _SIGNATURES)

    def start(self) -> None:
        self.call("cuInit", 0)

    def load(self, binary: bytes, name: str, shared_bytes: int = 0) -> int:
        function = super().load(binary, name)
        if shared_bytes:  # A kernel has to opt in to more than 48 KiB, its static shared memory included.
            self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        return function

    def bind_launch(self, function: c_void_p, geometry: Geometry, parameters: Any) -> DriverCall:
        grid, block, shared_bytes, names = geometry
        if not names:
            return super().bind_launch(function, geometry, parameters)
        flags = [_LaunchAttribute(_LAUNCH_ATTRIBUTES[name], (1,)) for name in names]
        attributes = (_LaunchAttribute * len(flags))(*flags)
        config = _LaunchConfig(grid, block, shared_bytes, None, attributes, len(names))
        stream = c_void_p.from_buffer(config, _LaunchConfig.stream.offset)
        arguments = (ctypes.pointer(config), function, parameters, None)
        return DriverCall(self.library["cuLaunchKernelEx"], arguments, stream)

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return f"{(text.value or b'unknown error').decode()} ({status})"

    def current_device(self) -> int:
        return self.ask("cuCtxGetDevice", c_int) if self.ask("cuCtxGetCurrent", c_void_p) else 0

    def chip(self, device: int) -> str:
        # The driver compiles PTX for any later chip, so the newest target that is old enough serves.
        usable = [
            name for name, t in all_targets().items() if t.vendor == self.vendor and self.runs(name, device)
        ]
        return max(usable, key=_version, default=f"sm_{self._capability(device)}")

    def runs(self, target: str, device: int) -> bool:
        return _version(target) <= self._capability(device)

    def _capability(self, device: int) -> int:
        return 10 * self._attribute(_COMPUTE_MAJOR, device) + self._attribute(_COMPUTE_MINOR, device)

    def compute_units(self, device: int) -> int:
        return self._attribute(_MULTIPROCESSORS, device)

    def spilt_bytes(self, function: int) -> int:
        return self.ask("cuFuncGetAttribute", c_int, _LOCAL_SIZE_BYTES, function)

    def _attribute(self, key: int, device: int) -> int:
        return self.ask("cuDeviceGetAttribute", c_int, key, self.ask("cuDeviceGet", c_int, device))

    def enter(self, device: int) -> int | None:
        if device not in self._contexts:  # The primary context is the one that PyTorch uses.
            handle = self.ask("cuDeviceGet", c_int, device)
            self._contexts[device] = self.ask("cuDevicePrimaryCtxRetain", c_void_p, handle)
        previous = self.ask("cuCtxGetCurrent", c_void_p)
        if previous == self._contexts[device]:
            return None
        self.call("cuCtxSetCurrent", self._contexts[device])
        return previous

    def leave(self, previous: int) -> None:
        self.call("cuCtxSetCurrent", previous)


def _version(target: str) -> int:
    return int(target.removeprefix("sm_"))
