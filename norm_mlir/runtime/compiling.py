"""Compiles and loads a kernel, and shares the result among the programs that have the same one."""

import functools
from collections.abc import Hashable

from norm_mlir.dialect.context import parse, session
from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.machine import Machine


@functools.lru_cache(maxsize=512)
def load_kernel(
    bytecode: bytes, machine: Machine, options: ScheduleOptions, sharing_key: Hashable
) -> Executable:
    with session():
        return machine.load(build(parse(bytecode), options, outlined=True, cached=True))


def compile_kernel(
    bytecode: bytes, machine: Machine, length: int, alignment: int, tuning: Tuning
) -> Executable:
    options = ScheduleOptions(machine.target.name, alignment, length, tuning)
    # While dumping or inserting, programs share nothing, so a new one dumps again and reads the latest
    # edit. Each has its own bytecode object, whose id the remembered entry keeps from being used again.
    settings = environment.inspection()
    return load_kernel(bytecode, machine, options, (id(bytecode), *settings.items()) if settings else None)
