"""Runs LLVM's optimiser and back ends."""

import functools
import os
import subprocess
import sys
from typing import Any

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import llvm_child, toolchain
from norm_mlir.lowering.backends.amd.codegen import checked_assembly
from norm_mlir.lowering.backends.llvm_child import Job, Processor
from norm_mlir.passes.targets import Target

_CODE_OBJECT_VERSION = 500
"""Version 5. LLVM's default, 6, is refused by older releases of ROCm."""


@functools.cache
def processor(target: Target) -> Processor:
    if target.vendor == "cpu":
        features = llvm.get_host_cpu_features().flatten()
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    triple = toolchain.TRIPLE if target.vendor == "amd" else "nvptx64-nvidia-cuda"
    return Processor(triple, target.name, target.llvm_features)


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
    def generate(features: str) -> str:
        return run(llvm_child.assembly, text.encode(), target, trusted, features).decode()

    return checked_assembly(generate, target.name) if target.vendor == "amd" else generate("")


def object_file(text: str, target: Target) -> bytes:
    return llvm_child.object_file(text.encode(), processor(target))


def run(job: Job, data: bytes, target: Target, trusted: bool, features: str = "") -> bytes:
    """What is not `trusted` goes to a child process, whose end is then only an error."""
    chosen = processor(target)._replace(features=(processor(target).features + features).lstrip(","))
    if trusted:
        return job(data, chosen)
    command = [sys.executable, "-P", llvm_child.__file__, job.__name__, *chosen]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    done = subprocess.run(command, input=data, capture_output=True, env=variables)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise NormError(reason or f"LLVM crashed on it, with status {done.returncode}")
    return done.stdout
