"""The table of stages from norm ops to a binary, and `build`, which takes a module through it."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.types import ELEMENTS
from norm_mlir.lowering import environment
from norm_mlir.lowering.abi import Convention, Interface, JointInterface
from norm_mlir.lowering.backends import backend_of
from norm_mlir.lowering.dump_and_insert.run import inspect_module, inspect_stages
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.manifest import manifest
from norm_mlir.lowering.pipeline import cache
from norm_mlir.lowering.pipeline.compilation import (
    LLVM,
    Assembly,
    Binary,
    Compilation,
    Lowered,
    OfKernel,
    OfModule,
    OfPass,
    Scheduled,
    Stage,
    run,
)
from norm_mlir.lowering.tiles.interface import AttentionInterface, LinearInterface, MergeInterface
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.split_sums import SplitSums
from norm_mlir.passes.targets import DEFAULT, find_target

_MODULE_STAGES: tuple[Stage, ...] = (
    OfModule("fused", ".1-fused.mlir", Fuse()),
    OfModule("decomposed", ".2-decomposed.mlir", Decompose()),
    OfModule("split", ".3-split.mlir", SplitSums()),
)
"""The stages that decide what a module's kernels are. They depend on no option."""


def _kernel_stages(options: ScheduleOptions) -> tuple[Stage, ...]:
    """Returns the stages that take each kernel by itself."""
    backend = backend_of(find_target(options.target))
    schedule = AttachSchedule(
        options.target,
        options.alignment,
        options.row_length,
        options.tuning,
        options.tile_rows,
        options.splits,
    )
    assembly, binary = backend.assembly_ending, backend.binary_ending
    return (
        OfKernel("merged", ".4-merged.mlir", MergeReductions()),
        Scheduled("scheduled", ".5-scheduled.mlir", schedule),
        Lowered("vector", ".6-vector.mlir", ToVector()),
        *(
            Lowered(name, f".{n}-{name}.mlir", step)
            for n, (name, step) in enumerate(backend.passes.items(), 7)
        ),
        LLVM("llvm", ".llir"),
        Assembly("asm", assembly),
        Binary("binary", "" if binary == assembly else binary),
    )


def all_stages(options: ScheduleOptions) -> tuple[Stage, ...]:
    return _MODULE_STAGES + _kernel_stages(options)


def mlir_stages(options: ScheduleOptions) -> dict[str, Pass]:
    """Returns the passes in order, each under the name of the stage that it leaves."""
    return {stage.name: stage.step for stage in all_stages(options) if isinstance(stage, OfPass)}


class Lower(ScheduleOptions, Pass):
    """Run every pass from --norm-fuse to the target's LLVM dialect."""

    name = "norm-lower"

    def rewrite(self, op: ir.OpView) -> None:
        for step in mlir_stages(self).values():
            step.run(op)


@dataclass(frozen=True)
class Build:
    products: dict[str, Any]
    """The text or bytes of the last stage, of each stage from `llvm` up to it, and of any that were kept."""
    interfaces: tuple[Convention, ...]
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """The time that each stage took. On a cache hit, the only entry is `cache`."""


_CONVENTIONS: dict[str, Any] = {
    each.__name__: each
    for each in (Interface, JointInterface, AttentionInterface, LinearInterface, MergeInterface)
}


def _encode(built: Build) -> bytes:
    interfaces = [(type(each).__name__, each) for each in built.interfaces]
    return msgspec.msgpack.encode((built.products, interfaces), enc_hook=str)


def _decode(data: bytes) -> Build:
    products, named = msgspec.msgpack.decode(data)
    found = (
        msgspec.convert(each, _CONVENTIONS[n], dec_hook=lambda _, name: ELEMENTS[name]) for n, each in named
    )
    return Build(products, tuple(found))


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
    target, wanted, of_kernel = find_target(options.target), {until, *keep}, _kernel_stages(options)
    stages: Sequence[Stage] = of_kernel if outlined else _MODULE_STAGES + of_kernel
    names = [stage.name for stage in stages]
    for name in sorted(wanted - {*names, "manifest"}):
        raise NormError(f"for {target.name}, {unknown('stage', name, [*names, 'manifest'])}")
    stages = stages[: 1 + max(names.index("scheduled" if name == "manifest" else name) for name in wanted)]
    wanted |= {stage.name for stage in stages if not isinstance(stage, OfPass)}
    with session():
        start, inspecting = time.perf_counter(), environment.inspection()
        key = _key(module, options, wanted) if cached else None
        if key and not inspecting and (data := cache.load(key)):
            return replace(_decode(data), seconds={"cache": time.perf_counter() - start})
        job = Compilation(module, backend_of(target))
        if inspecting:
            stages = inspect_stages(job, stages, of_kernel, wanted)
        run(job, stages, wanted)
    if "manifest" in wanted:
        job.products["manifest"] = manifest(target.name, job.interfaces)
    built = Build({name: job.products[name] for name in sorted(wanted)}, job.interfaces, job.seconds)
    if key and not job.inserted:
        cache.store(key, _encode(built))
    return built


def outline(module: ir.Module, stage: str) -> None:
    """Runs one of the stages before `merged` in place, for a caller that then builds kernel by kernel."""
    (found,) = (candidate for candidate in _MODULE_STAGES if candidate.name == stage)
    with session():
        job = Compilation(module, backend_of(find_target(DEFAULT)))
        if environment.inspection():
            inspect_module(job, found)
        else:
            run(job, [found], keep=())


def _key(module: ir.Module, options: ScheduleOptions, wanted: set[str]) -> str:
    """Returns the cache key. It has the generic form, with every attribute, but no locations."""
    text = module.operation.get_asm(print_generic_op_form=True, assume_verified=True)
    target = find_target(options.target)
    return cache.key(text, repr(options), repr(target), *backend_of(target).processor, *sorted(wanted))
