"""The table of stages from norm ops to a binary, and the one loop over it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.lowering import amdgcn, codegen, llvm_ir
from norm_mlir.lowering.interface import Interface
from norm_mlir.lowering.kernel_module import kernel_modules
from norm_mlir.lowering.manifest import manifest
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.lowering.to_llvm import ToLLVM
from norm_mlir.lowering.to_nvvm import ToNVVM
from norm_mlir.lowering.to_rocdl import ToROCDL
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import kernels
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import AttachSchedule, ScheduleOptions
from norm_mlir.passes.schedule_config import Schedule
from norm_mlir.passes.split_sums import SplitSums
from norm_mlir.passes.targets import Target, find_target

_LAST_PASSES: dict[str, dict[str, Pass]] = {
    "amd": {"gpu": ToGPU(), "rocdl": ToROCDL()},
    "nvidia": {"gpu": ToGPU(), "nvvm": ToNVVM()},
    "cpu": {"llvm-dialect": ToLLVM()},
}


def mlir_stages(options: ScheduleOptions) -> dict[str, Pass]:
    """The passes in order, each under the name of the stage that it leaves."""
    return {
        "fused": Fuse(),
        "decomposed": Decompose(),
        "split": SplitSums(),
        "merged": MergeReductions(),
        "scheduled": AttachSchedule(options.target, options.alignment, options.row_length, options.tuning),
        "vector": ToVector(),
        **_LAST_PASSES[find_target(options.target).vendor],
    }


@dataclass(frozen=True)
class Lower(ScheduleOptions, Pass):
    """Run every pass from --norm-fuse to the target's LLVM dialect."""

    name = "norm-lower"

    def rewrite(self, op: ir.OpView) -> None:
        for step in mlir_stages(self).values():
            step.run(op)


_Products = dict[str, Any]

_CODE_STAGES: dict[str, Callable[[_Products, Target], str | bytes]] = {
    "llvm": lambda made, target: codegen.optimise(llvm_ir.translate(_kernel_module(made["module"])), target),
    "asm": lambda made, target: codegen.assembly(made["llvm"], target),
    "binary": lambda made, target: _BINARIES[target.vendor](made, target),
}

_BINARIES: dict[str, Callable[[_Products, Target], bytes]] = {
    "amd": lambda made, target: amdgcn.assemble(made["asm"], target.name),
    "nvidia": lambda made, _: str(made["asm"]).encode(),  # The driver takes PTX.
    "cpu": lambda made, target: codegen.object_file(made["llvm"], target),
}


@dataclass(frozen=True)
class Build:
    products: dict[str, Any]
    """The text or bytes of the last stage, and of each stage from `llvm` up to it."""
    interfaces: tuple[Interface, ...]


def build(module: ir.Module, options: ScheduleOptions, until: str = "binary") -> Build:
    """Takes the kernels of `module` as far as the stage `until`. The module is used up."""
    target, passes = find_target(options.target), mlir_stages(options)
    stages = [*passes, *_CODE_STAGES]
    if until == "manifest":
        interfaces = build(module, options, "scheduled").interfaces
        return Build({until: manifest(target.name, interfaces)}, interfaces)
    if until not in stages:
        raise NormError(f"for {target.name}, {unknown('stage', until, [*stages, 'manifest'])}")
    made: _Products = {"module": module}
    interfaces = ()
    with session():
        for stage in stages[: stages.index(until) + 1]:
            if stage in passes:
                passes[stage].run(module.operation)
            else:
                made[stage] = _CODE_STAGES[stage](made, target)
            if stage == "scheduled":
                interfaces = _interfaces(module)
        if until in passes:
            made[until] = str(module)
    del made["module"]
    return Build(made, interfaces)


def _interfaces(module: ir.Module) -> tuple[Interface, ...]:
    name = ToVector.name
    return tuple(
        Interface.of(RowProgram(k, name), Schedule.of(k, name)) for k in kernels(module.operation, name)
    )


def _kernel_module(module: ir.Module) -> ir.OpView:
    found = kernel_modules(module.operation)
    if len(found) != 1:
        raise IRError.at(
            module.operation, f"one binary takes one module's kernels, but {len(found)} have some"
        )
    return found[0]
