"""Runs LLVM's optimiser and back ends."""

import functools
import os
import subprocess
import sys
from typing import Any

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import amdgcn, llvm_jobs
from norm_mlir.lowering.llvm_jobs import Job, Processor
from norm_mlir.passes.targets import Target

_CODE_OBJECT_VERSION = 500
"""Version 5. LLVM's default, 6, is refused by older releases of ROCm."""


@functools.cache
def processor(target: Target) -> Processor:
    if target.vendor == "cpu":
        features = llvm.get_host_cpu_features().flatten()
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if target.vendor == "amd":
        return Processor(amdgcn.TRIPLE, target.name, "")
    # PTX 8.1 gave sm_89 its fp8 converts. For the other chips, LLVM's own choice of version has them.
    return Processor("nvptx64-nvidia-cuda", target.name, "+ptx81" if target.name == "sm_89" else "")


def target_machine(target: Target) -> Any:
    return processor(target).machine()


def optimise(text: str, target: Target) -> str:
    machine = target_machine(target)
    if target.vendor == "amd":
        text = _with_code_object_version(text)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The schedule has already chosen vectors and unrolling.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return str(module)


def _with_code_object_version(text: str) -> str:
    """Named metadata may be given twice, and then the lists join."""
    flag = f'!{{i32 1, !"amdhsa_code_object_version", i32 {_CODE_OBJECT_VERSION}}}'
    return f"{text}\n!llvm.module.flags = !{{!999999}}\n!999999 = {flag}\n"


def assembly(text: str, target: Target, trusted: bool = True) -> str:
    return run(llvm_jobs.assembly, text.encode(), target, trusted).decode()


def object_file(text: str, target: Target) -> bytes:
    return llvm_jobs.object_file(text.encode(), processor(target))


def run(job: Job, data: bytes, target: Target, trusted: bool) -> bytes:
    """What is not `trusted` goes to a child process, whose end is then only an error."""
    if trusted:
        return job(data, processor(target))
    command = [sys.executable, "-P", llvm_jobs.__file__, job.__name__, *processor(target)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    done = subprocess.run(command, input=data, capture_output=True, env=variables)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise NormError(reason or f"LLVM crashed on it, with status {done.returncode}")
    return done.stdout
