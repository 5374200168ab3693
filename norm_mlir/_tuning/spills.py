"""Whether a kernel keeps values in memory for want of registers."""

from ctypes import c_int

from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.devices import Machine
from norm_mlir.runtime.driver import GPUExecutable
from norm_mlir.runtime.executable import Executable

_CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3


def refuse_spills(executable: Executable, machine: Machine, device: int = 0) -> None:
    """An NVIDIA kernel must have run on `device`: the driver allocates its registers as it loads it."""
    spilt = 0
    if machine.target.vendor == "amd":
        from norm_mlir.lowering import (
            code_object,
        )  # It needs pyelftools, which other machines can do without.

        kernel = code_object.read(executable.binary)[executable.interface.name]
        spilt = kernel.metadata[".private_segment_fixed_size"]
    elif isinstance(executable, GPUExecutable):
        handle, driver = executable.handle(device), machine.driver
        with driver.on(device):
            spilt = driver.ask("cuFuncGetAttribute", c_int, _CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, handle)
    if spilt:
        raise NormError(f"it spills {spilt} bytes a thread")
