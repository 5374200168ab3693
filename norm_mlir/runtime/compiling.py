"""From a kernel's IR to code that is loaded and ready to launch."""

import functools

from norm_mlir.dialect.context import parse, session
from norm_mlir.lowering.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.tuning import Tuning
from norm_mlir.runtime.devices import Machine
from norm_mlir.runtime.executable import Executable


@functools.lru_cache(maxsize=512)
def compile_kernel(
    bytecode: bytes, machine: Machine, length: int, alignment: int, tuning: Tuning
) -> Executable:
    options = ScheduleOptions(machine.target.name, alignment, length, tuning)
    with session():
        return machine.load(build(parse(bytecode), options))
