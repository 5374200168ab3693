"""Runs stages so that each is dumped, and any may be replaced by a user's file."""

from collections.abc import Callable, Sequence

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, to_bytecode
from norm_mlir.dialect.rewriting import symbol_of, walk
from norm_mlir.lowering import environment
from norm_mlir.lowering.backends.amd.codegen import warnings_for
from norm_mlir.lowering.dump_and_insert import dumps, edits, unmatched
from norm_mlir.lowering.dump_and_insert.dumps import Place
from norm_mlir.lowering.pipeline.compilation import Job, Stage, run
from norm_mlir.lowering.pipeline.stage_kinds import OfPass
from norm_mlir.passes.kernels import is_kernel, kernels
from norm_mlir.passes.targets import Target


def inspect_stages(job: Job, stages: list[Stage], of_kernel: list[Stage], wanted: set[str]) -> list[Stage]:
    """Dumps and inserts, kernel by kernel. Gives those of `stages` that the module has yet to go through."""
    left = [stage for stage in stages if stage in of_kernel]
    for stage in stages[: len(stages) - len(left)]:
        inspect_module(job, stage)
    if not left:
        return []
    found = kernels(job.module.operation, "norm-schedule")
    parts = [_inspect_kernel(kernel, job.target, of_kernel) for kernel in found]
    job.inserted.update(*(part.inserted for part in parts))
    prints_module = any(isinstance(stage, OfPass) and stage.name in wanted for stage in left)
    if not any(part.inserted for part in parts) and (len(parts) != 1 or prints_module):
        return left
    job.interfaces = tuple(interface for part in parts for interface in part.interfaces)
    for stage in left:
        job.seconds[stage.name] = sum(part.seconds[stage.name] for part in parts)
        if stage.name in wanted:
            job.products[stage.name] = stage.join(job, [part.products[stage.name] for part in parts])
    return []


def inspect_module(job: Job, stage: Stage) -> None:
    """Its place in a dump follows from the stage's input, so an edit sets aside the files that came after."""
    functions = sorted(walk(job.module.operation, "func.func"), key=is_kernel)
    name = symbol_of(functions[0]) if functions else "empty"
    place = Place.of(name, "module", str(job.module))
    _inspect(job, [stage], name, lambda: place)


def _inspect_kernel(kernel: ir.OpView, target: Target, stages: Sequence[Stage]) -> Job:
    """Its place in a dump follows from its scheduled form, whichever command or module it came from."""
    job, name = Job(parse(to_bytecode(kernel.operation)), target), symbol_of(kernel)
    unscheduled = str(job.module)
    _inspect(
        job, stages, name, lambda: Place.of(name, target.name, job.products.get("scheduled", unscheduled))
    )
    return job


def _inspect(job: Job, stages: Sequence[Stage], name: str, place: Callable[[], Place]) -> None:
    """Takes `job` through `stages` as usual, and then again from the stage that the user replaces, if any.

    The first run shows which files of a copied dump were edited, and what an edit has to fit.
    """
    endings = {stage.name: stage.ending for stage in stages if stage.ending}
    names = [stage.name for stage in stages]

    def dump(where: Place) -> None:
        made = {ending: job.products[stage] for stage, ending in endings.items() if stage in job.products}
        dumps.write(where, made, inserted=bool(job.inserted))

    try:
        run(job, stages, keep=names)
    except Exception:  # The stages that worked explain the one that did not.
        if environment.inspection().keys() == {environment.DUMP_DIR}:
            dump(place())
        raise
    where = place()
    made = {stage: (ending, job.products[stage]) for stage, ending in endings.items()}
    if edit := edits.choose(name, where, made, job.target if job.interfaces else None):
        with edit.blamed():
            run(job, stages[names.index(edit.stage) :], keep=names, edit=edit)
        if edit.stage == "asm" and job.target.vendor == "amd":
            for warning in warnings_for(str(edit.content), job.target.name, str(edit.file)):
                unmatched.tell(warning)
    dump(where)
