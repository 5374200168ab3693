"""Whether a kernel keeps values in memory for want of registers."""

from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.devices.cuda import CUDA
from norm_mlir.runtime.devices.gpu import GPUExecutable
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.machine import Machine


def refuse_spills(executable: Executable, machine: Machine, device: int = 0) -> None:
    """An NVIDIA kernel must have run on `device`."""
    spilt = 0
    if machine.target.vendor == "amd":
        # It needs pyelftools, which other machines can do without.
        from norm_mlir.lowering.backends.amd import code_object

        kernel = code_object.read(executable.binary)[executable.interface.name]
        spilt = kernel.metadata[".private_segment_fixed_size"]
    elif isinstance(executable, GPUExecutable) and isinstance(driver := machine.driver, CUDA):
        with driver.on(device):
            spilt = driver.spilt_bytes(executable.handle(device))
    if spilt:
        raise NormError(f"it spills {spilt} bytes a thread")
