"""Runs stages so that each is dumped, and any may be replaced by a user's file."""

from collections.abc import Callable, Sequence

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, to_bytecode
from norm_mlir.dialect.rewriting import symbol_of, walk
from norm_mlir.lowering import environment
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.dump_and_insert import dumps, edits, unmatched
from norm_mlir.lowering.dump_and_insert.dumps import DumpFolder
from norm_mlir.lowering.pipeline.compilation import Compilation, OfPass, Stage, run
from norm_mlir.passes.kernels import is_kernel, kernels


def inspect_stages(
    job: Compilation, stages: Sequence[Stage], of_kernel: Sequence[Stage], wanted: set[str]
) -> list[Stage]:
    """Runs `stages` with dumps and insertions, and returns those that the module has yet to go through."""
    left = [stage for stage in stages if stage in of_kernel]
    for stage in stages[: len(stages) - len(left)]:
        inspect_module(job, stage)
    if not left:
        return []
    found = kernels(job.module.operation, "norm-schedule")
    parts = [_inspect_kernel(kernel, job.backend, of_kernel) for kernel in found]
    job.inserted.update(*(part.inserted for part in parts))
    prints_module = any(isinstance(stage, OfPass) and stage.name in wanted for stage in left)
    if not any(part.inserted for part in parts) and (len(parts) != 1 or prints_module):
        return left
    job.interfaces = tuple(interface for part in parts for interface in part.interfaces)
    for stage in left:
        job.seconds[stage.name] = sum(part.seconds[stage.name] for part in parts)
        if stage.name in wanted:
            # One file may have replaced several kernels.
            distinct = list(dict.fromkeys(part.products[stage.name] for part in parts))
            job.products[stage.name] = stage.join(job, distinct) if distinct[1:] else distinct[0]
    return []


def inspect_module(job: Compilation, stage: Stage) -> None:
    """Runs a stage of the whole module. Its folder is named after its input, so an edit hides later files."""
    functions = sorted(walk(job.module.operation, "func.func"), key=is_kernel)
    name = symbol_of(functions[0]) if functions else "empty"
    place = DumpFolder.of(name, "module", str(job.module))
    _inspect(job, [stage], name, lambda: place)


def _inspect_kernel(kernel: ir.OpView, backend: Backend, stages: Sequence[Stage]) -> Compilation:
    """Compiles one kernel. Its folder is named after its scheduled form, wherever the kernel came from."""
    job, name = Compilation(parse(to_bytecode(kernel.operation)), backend), symbol_of(kernel)
    unscheduled, chip = str(job.module), backend.target.name
    _inspect(job, stages, name, lambda: DumpFolder.of(name, chip, job.products.get("scheduled", unscheduled)))
    return job


def _inspect(job: Compilation, stages: Sequence[Stage], name: str, place: Callable[[], DumpFolder]) -> None:
    """Runs `stages` as usual, and then again from the stage that the user replaces, if any.

    The first run shows which files of a copied dump were edited, and what an edit has to fit.
    """
    endings = {stage.name: stage.ending for stage in stages if stage.ending}
    names = [stage.name for stage in stages]

    def dump(where: DumpFolder) -> None:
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
    if edit := edits.choose(name, where, made, job.backend if job.interfaces else None):
        with edit.blamed():
            run(job, stages[names.index(edit.stage) :], keep=names, edit=edit)
        for warning in job.backend.warnings(str(edit.content), str(edit.file)) if edit.stage == "asm" else ():
            unmatched.tell(warning)
    dump(where)
