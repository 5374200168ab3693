"""How each kind of stage is made, taken from a user's file, and checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.reading import admit
from norm_mlir.dialect.rewriting import symbol_of, walk
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.backends import base, llvm_ir, toolchain
from norm_mlir.lowering.dump_and_insert import checks
from norm_mlir.lowering.kernel_module import kernel_modules
from norm_mlir.lowering.pipeline.compilation import Job, Stage
from norm_mlir.lowering.stamps import stamps, stamps_in
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.kernels import is_kernel, kernels, require_kernels
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import Schedule


@dataclass(frozen=True)
class OfPass(Stage):
    step: Pass

    def make(self, job: Job) -> None:
        self.step.run(job.module.operation)


class OfModule(OfPass):
    def take(self, job: Job, content: str) -> None:
        """In place, since the caller holds the module."""
        edited = parse(admit(content)[0])
        require_kernels(edited.operation)
        found = _signatures(edited)
        for name, signature in _signatures(job.module).items():
            if found.get(name) != signature:
                raise NormError(f"it must define @{name} with the arguments and results {signature}")
        for op in list(job.module.body.operations):
            op.operation.erase()
        for op in list(edited.body.operations):
            job.module.body.append(op)


def _signatures(module: ir.Module) -> dict[str, str]:
    return {symbol_of(op): str(op.type) for op in walk(module.operation, "func.func") if not is_kernel(op)}


class OfKernel(OfPass):
    def take(self, job: Job, content: str) -> None:
        job.module = parse(admit(content)[0])


class Scheduled(OfKernel):
    def make(self, job: Job) -> None:
        super().make(job)
        job.interfaces = _interfaces(job.module)

    def take(self, job: Job, content: str) -> None:
        super().take(job, content)
        job.interfaces = _interfaces(job.module)

    def check(self, job: Job, original: Interface) -> None:
        checks.check_interfaces(job.interfaces, original)


def _interfaces(module: ir.Module) -> tuple[Interface, ...]:
    name = ToVector.name
    return tuple(
        Interface.of(RowProgram(k, name), Schedule.of(k, name)) for k in kernels(module.operation, name)
    )


class Lowered(OfKernel):
    def check(self, job: Job, original: Interface) -> None:
        checks.check_lowered(job.module, job.interfaces[0])


class LLVM(Stage):
    def make(self, job: Job) -> str:
        found = kernel_modules(job.module.operation)
        if len(found) != 1:
            raise IRError.at(
                job.module.operation, f"one binary takes one module's kernels, but {len(found)} have some"
            )
        text = base.optimise(llvm_ir.translate(found[0]), job.target)
        return text + stamps(job.interfaces, "llvm")

    def check(self, job: Job, original: Interface) -> None:
        checks.check_llvm(job.products["llvm"], job.interfaces[0], job.target)


class Assembly(Stage):
    def make(self, job: Job) -> str:
        text = base.assembly(job.products["llvm"], job.target, trusted=not job.inserted)
        return text + stamps_in(job.products["llvm"], job.target.vendor)

    def check(self, job: Job, original: Interface) -> None:
        checks.check_assembly(job.products["asm"], job.interfaces[0])


class Binary(Stage):
    def make(self, job: Job) -> bytes:
        target, assembly = job.target, str(job.products["asm"])
        if target.vendor == "amd":
            return toolchain.assemble(assembly, target.name)
        if target.vendor == "nvidia":
            return assembly.encode()  # The driver takes PTX.
        if job.inserted:
            host = base.processor(target)
            return toolchain.object_file(assembly, host.triple, host.chip)
        return base.object_file(job.products["llvm"], target)

    def check(self, job: Job, original: Interface) -> None:
        checks.check_binary(job.products["binary"], job.interfaces[0], job.target)

    def join(self, job: Job, products: Sequence[bytes]) -> bytes:
        if len(set(products)) == 1:
            return products[0]
        if self.name in job.inserted:
            raise NormError("a binary can replace only a kernel that is compiled alone; insert its assembly")
        return self.make(job)
