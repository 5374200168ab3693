"""Whether a kernel keeps values in memory for want of registers."""

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import backend_of
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.machine import Machine


def refuse_spills(executable: Executable, machine: Machine, device: int = 0) -> None:
    """Raises if the kernel spills, which the binary says for one vendor and the driver for another."""
    spilt = backend_of(machine.target).spilt_bytes(executable.binary, executable.interface.name)
    if spilt := spilt or executable.spilt_bytes(device):
        raise NormError(f"it spills {spilt} bytes a thread")
