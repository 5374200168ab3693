"""Runs LLVM's optimiser and back ends."""

import functools
from typing import Any

from llvmlite import binding as llvm

from norm_mlir.lowering import amdgcn
from norm_mlir.passes.targets import Target

_CODE_OBJECT_VERSION = 500
"""Version 5. LLVM's default, 6, is refused by older releases of ROCm."""


def target_machine(target: Target) -> Any:
    _initialise()
    # PTX 8.1 gave sm_89 its fp8 converts. For the other chips, LLVM's own choice of version has them.
    triple, chip, features = {
        "amd": (amdgcn.TRIPLE, target.name, ""),
        "nvidia": ("nvptx64-nvidia-cuda", target.name, "+ptx81" if target.name == "sm_89" else ""),
        "cpu": (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()),
    }[target.vendor]
    machine = llvm.Target.from_triple(triple)
    return machine.create_target_machine(cpu=chip, features=features, opt=3, reloc="pic", codemodel="small")


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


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


def assembly(text: str, target: Target) -> str:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        return str(target_machine(target).emit_assembly(module))


def object_file(text: str, target: Target) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        return bytes(target_machine(target).emit_object(module))
