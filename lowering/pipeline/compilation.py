"""The state of a compilation, the loop that runs its stages, and each kind of stage."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import binding as llvm

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import symbol_of, walk
from norm_mlir.dialect.untrusted_ir import admit
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.backends import llvm_child, llvm_ir
from norm_mlir.lowering.backends.base import Backend, run_llvm
from norm_mlir.lowering.dump_and_insert import checks
from norm_mlir.lowering.dump_and_insert.edits import Edit
from norm_mlir.lowering.kernel_module import kernel_modules
from norm_mlir.lowering.kinds import kind_of
from norm_mlir.passes.base import Pass
from norm_mlir.passes.kernels import is_kernel, kernels, require_kernels


@dataclass
class Compilation:
    module: ir.Module
    backend: Backend
    interfaces: tuple[Convention, ...] = ()
    products: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    inserted: set[str] = field(default_factory=set)
    """The stages that came from a user's file. Nothing made from those is trusted, or cached."""


@dataclass(frozen=True)
class Stage:
    name: str
    ending: str
    """The ending of its file in a dump. It is empty if an earlier file has the same contents."""

    def make(self, job: Compilation) -> str | bytes | None:
        """Returns the stage's product. A pass returns None, and changes the module in place."""
        raise NotImplementedError

    def take(self, job: Compilation, content: Any) -> None:
        """Prepares the compilation to go on from a user's version of this stage."""

    def check(self, job: Compilation, original: Convention) -> None:
        """Raises unless what came of an insertion can be called as `original` was."""

    def join(self, job: Compilation, products: Sequence[Any]) -> str | bytes:
        """Joins the distinct products of kernels that were compiled one by one."""
        return "// -----\n".join(products)


def run(job: Compilation, stages: Sequence[Stage], keep: Collection[str], edit: Edit | None = None) -> None:
    """Runs `stages` in order. MLIR is slow to print, so a pass's text is kept only if it is among `keep`."""
    original = job.interfaces
    for stage in stages:
        start = time.perf_counter()
        if edit and edit.stage == stage.name:
            job.inserted.add(stage.name)
            stage.take(job, edit.content)
            job.products[stage.name] = edit.content
        elif (product := stage.make(job)) is not None:
            job.products[stage.name] = product
        elif stage.name in keep:
            job.products[stage.name] = str(job.module)
        for interface in original if edit else ():
            stage.check(job, interface)
        job.seconds[stage.name] = time.perf_counter() - start


@dataclass(frozen=True)
class OfPass(Stage):
    step: Pass

    def make(self, job: Compilation) -> None:
        self.step.run(job.module.operation)


class OfModule(OfPass):
    def take(self, job: Compilation, content: str) -> None:
        """Replaces the module's contents in place, since the caller holds the module."""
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
    def take(self, job: Compilation, content: str) -> None:
        job.module = parse(admit(content)[0])


class Scheduled(OfKernel):
    def make(self, job: Compilation) -> None:
        super().make(job)
        job.interfaces = _interfaces(job.module)

    def take(self, job: Compilation, content: str) -> None:
        super().take(job, content)
        job.interfaces = _interfaces(job.module)

    def check(self, job: Compilation, original: Convention) -> None:
        checks.check_interfaces(job.interfaces, original)


def _interfaces(module: ir.Module) -> tuple[Convention, ...]:
    return tuple(kind_of(kernel).interface(kernel) for kernel in kernels(module.operation, "norm-to-vector"))


class Lowered(OfKernel):
    def check(self, job: Compilation, original: Convention) -> None:
        checks.check_lowered(job.module, job.interfaces[0])


class LLVM(Stage):
    def make(self, job: Compilation) -> str:
        found = kernel_modules(job.module.operation)
        if len(found) != 1:
            raise IRError.at(
                job.module.operation, f"one binary takes one module's kernels, but {len(found)} have some"
            )
        return job.backend.optimise(llvm_ir.translate(found[0])) + checks.comments_for(job.interfaces)

    def check(self, job: Compilation, original: Convention) -> None:
        text, interface = job.products["llvm"], job.interfaces[0]
        functions = json.loads(run_llvm(llvm_child.signatures, text.encode(), job.backend.processor, False))
        if interface.name not in functions:
            raise NormError(f"it does not define {interface.name}")
        checks.check_arguments(
            [each.partition(" addrspace")[0] for each in functions[interface.name]], interface
        )
        checks.check_comment(text, interface)

    def join(self, job: Compilation, products: Sequence[str]) -> str:
        with llvm.create_context() as context, llvm.parse_assembly(products[0], context) as module:
            try:
                for text in products[1:]:
                    module.link_in(llvm.parse_assembly(text, context))
            except RuntimeError as error:
                raise NormError(f"cannot link the inserted LLVM IR with the other kernels: {error}") from None
            return str(module) + checks.comments_in("".join(products), ";")


class Assembly(Stage):
    def make(self, job: Compilation) -> str:
        text = job.products["llvm"]
        comments = checks.comments_in(text, job.backend.comment_mark)
        return job.backend.assembly(text, not job.inserted) + comments

    def check(self, job: Compilation, original: Convention) -> None:
        job.backend.check_assembly(job.products["asm"], job.interfaces[0])
        checks.check_comment(job.products["asm"], job.interfaces[0])

    def join(self, job: Compilation, products: Sequence[str]) -> str:
        return job.backend.join(products)


class Binary(Stage):
    def make(self, job: Compilation) -> bytes:
        return job.backend.binary(job.products["asm"], None if job.inserted else job.products["llvm"])

    def check(self, job: Compilation, original: Convention) -> None:
        job.backend.check_binary(job.products["binary"], job.interfaces[0])

    def join(self, job: Compilation, products: Sequence[bytes]) -> bytes:
        if self.name in job.inserted:
            raise NormError("a binary can replace only a kernel that is compiled alone; insert its assembly")
        return self.make(job)
