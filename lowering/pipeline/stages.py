"""The table of stages from norm ops to a binary, and `build`, which takes a module through it."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.lowering import environment, records
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.backends import base
from norm_mlir.lowering.backends.amd.to_rocdl import ToROCDL
from norm_mlir.lowering.backends.cpu.to_llvm import ToLLVM
from norm_mlir.lowering.backends.nvidia.to_nvvm import ToNVVM
from norm_mlir.lowering.dump_and_insert.run import inspect_module, inspect_stages
from norm_mlir.lowering.manifest import manifest
from norm_mlir.lowering.pipeline import cache
from norm_mlir.lowering.pipeline.compilation import Job, Stage, run
from norm_mlir.lowering.pipeline.stage_kinds import (
    LLVM,
    Assembly,
    Binary,
    Lowered,
    OfKernel,
    OfModule,
    OfPass,
    Scheduled,
)
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.schedule import AttachSchedule, ScheduleOptions
from norm_mlir.passes.split_sums import SplitSums
from norm_mlir.passes.targets import find_target

_ENDINGS = {"amd": (".amdgcn", ".hsaco"), "nvidia": (".ptx", ""), "cpu": (".s", ".o")}
"""Of assembly and binaries in a dump."""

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


def _table(options: ScheduleOptions) -> tuple[list[Stage], list[Stage]]:
    """The stages that decide what a module's kernels are, and those that take each kernel by itself."""
    passes = mlir_stages(options)
    first, scheduled = list(passes).index("merged"), list(passes).index("scheduled")
    kinds = [OfModule] * first + [OfKernel] * (scheduled - first) + [Scheduled] + [Lowered] * len(passes)
    assembly, binary = _ENDINGS[find_target(options.target).vendor]
    stages: list[Stage] = [
        *(
            kind(name, f".{number}-{name}.mlir", step)
            for number, (kind, (name, step)) in enumerate(zip(kinds, passes.items()), 1)
        ),
        LLVM("llvm", ".llir"),
        Assembly("asm", assembly),
        Binary("binary", binary),
    ]
    return stages[:first], stages[first:]


@dataclass(frozen=True)
class Build:
    products: dict[str, Any]
    """The text or bytes of the last stage, of each stage from `llvm` up to it, and of any that were kept."""
    interfaces: tuple[Interface, ...]
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """What each stage took; on a cache hit, only `cache`."""


def build(
    module: ir.Module,
    options: ScheduleOptions,
    until: str = "binary",
    *,
    keep: Collection[str] = (),
    outlined: bool = False,
    cached: bool = False,
) -> Build:
    """Takes the kernels of `module` as far as the stage `until`, or a later one in `keep`.

    The module is used up. An `outlined` one starts at the stage `merged`. With `cached`, the disk cache is
    read and filled.
    """
    target, wanted, (of_module, of_kernel) = find_target(options.target), {until, *keep}, _table(options)
    stages = of_kernel if outlined else of_module + of_kernel
    names = [stage.name for stage in stages]
    for name in sorted(wanted - {*names, "manifest"}):
        raise NormError(f"for {target.name}, {unknown('stage', name, [*names, 'manifest'])}")
    stages = stages[: 1 + max(names.index("scheduled" if name == "manifest" else name) for name in wanted)]
    wanted |= {stage.name for stage in stages if not isinstance(stage, OfPass)}
    with session():
        start, inspecting = time.perf_counter(), environment.inspection()
        key = _key(module, options, wanted) if cached else None
        if key and not inspecting and (data := cache.load(key)):
            hit: Build = records.from_data(Build, data)
            return replace(hit, seconds={"cache": time.perf_counter() - start})
        job = Job(module, target)
        if inspecting:
            stages = inspect_stages(job, stages, of_kernel, wanted)
        run(job, stages, wanted)
    if "manifest" in wanted:
        job.products["manifest"] = manifest(target.name, job.interfaces)
    built = Build({name: job.products[name] for name in sorted(wanted)}, job.interfaces, job.seconds)
    if key and not job.inserted:
        cache.store(key, records.to_data(built))
    return built


def outline(module: ir.Module, stage: str) -> None:
    """Runs one of the stages before `merged` in place, for a caller that then builds kernel by kernel."""
    options = ScheduleOptions()  # These stages depend on none.
    (found,) = (candidate for candidate in _table(options)[0] if candidate.name == stage)
    with session():
        job = Job(module, find_target(options.target))
        if environment.inspection():
            inspect_module(job, found)
        else:
            run(job, [found], keep=())


def _key(module: ir.Module, options: ScheduleOptions, wanted: set[str]) -> str:
    """The generic form spells out every attribute. Locations are left out, as they reach no product."""
    text = module.operation.get_asm(print_generic_op_form=True, assume_verified=True)
    target = find_target(options.target)
    return cache.key(text, repr(options), repr(target), *base.processor(target), *sorted(wanted))
