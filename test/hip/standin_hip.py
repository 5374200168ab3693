"""The devices behind `standin_hip.c`, whose launches run in the simulator.

A child process reaches them too: give it `env=gpus.environment` and `pass_fds=[gpus.fd]`.
"""

import ctypes
import functools
import mmap
import os
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from norm_mlir import _simulator

_REQUEST = struct.Struct("<32s12Q")
_MAP_NORESERVE = 0x4000

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONFIGURATION, INVALID_DEVICE = 1, 2, 9, 101
NO_BINARY, INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS, CAPTURING = 209, 400, 500, 700, 900

_FORBIDDEN_IN_CAPTURE = {"hipMalloc", "hipFree", "hipMemcpyHtoD", "hipMemcpyDtoH", "hipStreamSynchronize"}

_load = functools.cache(_simulator.load)


def build(path, major):
    """Compiles the library with the layouts of HIP `major`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", f"-DHIP_MAJOR={major}"]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return path


class Failure(Exception):
    """Its argument is the status that the call returns."""


class Launch(NamedTuple):
    device: int
    stream: int
    code: _simulator.CodeObject
    name: str
    grid: tuple
    block: tuple
    arguments: bytes
    shared_bytes: int


class GPUs:
    """Serves calls inside a `with` block. A `hip` method takes the caller's current device first."""

    def __init__(self, *chips):
        self.chips = chips
        self.calls, self.launches, self.faults = [], [], []
        self.failures = {}
        """A status to return, by function name."""
        self.allocations = {}
        self._assembly, self._handles, self._captures = {}, [None], {}
        self._socket, self._client = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.fd = self._client.fileno()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._client.close()
        self._thread.join()
        self._socket.close()

    @property
    def environment(self):
        return {**os.environ, "STANDIN_HIP_FD": str(self.fd)}

    def register(self, binary, assembly):
        """The simulator needs the text of each binary that will be loaded."""
        self._assembly[binary] = assembly

    def allocate(self, device, size):
        """An address and its memory, whose pages cost nothing until they are touched."""
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.allocations[address] = device, memory
        return address, memory

    def stream(self, device):
        return self._new_handle(device, "stream")

    @contextmanager
    def capture(self, stream):
        """Collects the stream's launches without running them, as a global-mode capture does."""
        self._captures[stream] = graph = []
        try:
            yield graph
        finally:
            del self._captures[stream]

    def run(self, launch):
        regions = [
            _simulator.Region(f"{address:#x}", address, (len(memory),), (1,), 1, True)
            for address, (device, memory) in self.allocations.items()
            if device == launch.device
        ]
        self.launches.append(launch)
        launch.code.launch(
            launch.name, launch.grid, launch.block, launch.arguments, regions, dynamic_lds=launch.shared_bytes
        )

    def _serve(self):
        with self._socket.makefile("rb") as reader:
            while header := reader.read(_REQUEST.size):
                name, device, size, *words = _REQUEST.unpack(header)
                status, result = self._answer(name.rstrip(b"\0").decode(), device, reader.read(size), words)
                self._socket.sendall(struct.pack("<QQ", status, len(result)) + result)

    def _answer(self, name, device, payload, words):
        self.calls.append(name)
        if name != "hipGetErrorString" and self.faults:  # As on a GPU, a fault ruins every later call.
            return ILLEGAL_ADDRESS, b""
        if self._captures and name in _FORBIDDEN_IN_CAPTURE:
            return CAPTURING, b""
        if name in self.failures:
            return self.failures[name], b""
        try:
            return 0, getattr(self, name)(device, payload, *words) or b""
        except Failure as failure:
            return failure.args[0], b""
        except Exception as fault:  # The caller is waiting, so it must get an answer.
            self.faults.append(fault)
            return 0 if name == "hipModuleLaunchKernel" else ILLEGAL_ADDRESS, b""

    def _new_handle(self, device, thing):
        self._handles.append((device, thing))
        return len(self._handles) - 1 << 32  # Nothing survives a cut to 32 bits.

    def _resolve(self, device, handle):
        owner, thing = self._handles[handle >> 32] or (None, None)
        if owner != device:
            raise Failure(INVALID_HANDLE)
        return thing

    def _chip(self, device):
        if device >= len(self.chips):
            raise Failure(INVALID_DEVICE)
        return self.chips[device]

    def _memory(self, address, size):
        for start, (_, memory) in self.allocations.items():
            if start <= address <= start + len(memory) - size:
                return memoryview(memory)[address - start :][:size]
        raise Failure(INVALID_VALUE)

    def hipGetErrorString(self, device, payload, status, *_):
        return f"the stand-in's text for {status}\0".encode()

    def hipInit(self, device, payload, flags, *_):
        if flags:
            raise Failure(INVALID_VALUE)

    def hipGetDeviceCount(self, *_):
        return struct.pack("<i", len(self.chips))

    def hipSetDevice(self, device, payload, wanted, *_):
        self._chip(wanted)

    def hipGetDeviceProperties(self, device, payload, wanted, *_):
        return self._chip(wanted).encode() + b"\0"

    def hipMalloc(self, device, payload, size, *_):
        return struct.pack("<Q", self.allocate(device, size)[0])

    def hipFree(self, device, payload, address, *_):
        if address and not self.allocations.pop(address, None):
            raise Failure(INVALID_VALUE)

    def hipMemcpyHtoD(self, device, payload, address, *_):
        self._memory(address, len(payload))[:] = payload

    def hipMemcpyDtoH(self, device, payload, address, size, *_):
        return bytes(self._memory(address, size))

    def hipStreamCreate(self, device, *_):
        return struct.pack("<Q", self.stream(device))

    def hipStreamSynchronize(self, device, payload, stream, *_):
        if stream:
            self._resolve(device, stream)

    def hipModuleLoadData(self, device, binary, *_):
        code = _load(binary, self._assembly[binary])
        if any(kernel.chip != self._chip(device).split(":")[0] for kernel in code.kernels.values()):
            raise Failure(NO_BINARY)
        return struct.pack("<Q", self._new_handle(device, code))

    def hipModuleGetFunction(self, device, name, module, *_):
        code, name = self._resolve(device, module), name.decode()
        if name not in code.kernels:
            raise Failure(NOT_FOUND)
        arguments = [a for a in code.kernels[name].metadata[".args"] if "hidden" not in a[".value_kind"]]
        head = struct.pack("<QQ", self._new_handle(device, (code, name)), len(arguments))
        return head + b"".join(struct.pack("<QQ", a[".offset"], a[".size"]) for a in arguments)

    def hipModuleLaunchKernel(self, device, arguments, function, stream, *sizes):
        launch = Launch(
            device, stream, *self._resolve(device, function), sizes[:3], sizes[3:6], arguments, sizes[6]
        )
        if stream:
            self._resolve(device, stream)
        elif self._captures:
            raise Failure(CAPTURING)
        if not all(0 < count * size < 2**32 for count, size in zip(launch.grid, launch.block)):
            raise Failure(INVALID_CONFIGURATION)
        if stream in self._captures:
            self._captures[stream].append(launch)
        else:
            self.run(launch)
