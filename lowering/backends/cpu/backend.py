"""The `Backend` for this machine's CPU, which generates and checks object files."""

import io
from collections.abc import Mapping
from typing import Any, ClassVar

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.backends import llvm_child, toolchain
from norm_mlir.lowering.backends.base import Backend, run_llvm
from norm_mlir.lowering.backends.cpu.to_llvm import ToLLVM
from norm_mlir.lowering.backends.llvm_child import Processor
from norm_mlir.passes.base import Pass

HOST = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


class CPU(Backend):
    passes: ClassVar[Mapping[str, Pass]] = {"llvm-dialect": ToLLVM()}
    assembly_ending, binary_ending, comment_mark = ".s", ".o", "#"
    library_sources = ("norm_cpu.c",)

    @property
    def processor(self) -> Processor:
        return HOST

    def binary(self, assembly: str, llvm_ir: str | None) -> bytes:
        if llvm_ir is None:
            return toolchain.object_file(assembly, HOST.triple, HOST.chip)
        return llvm_child.object_file(llvm_ir.encode(), HOST)  # This spares starting the assembler.

    def check_binary(self, binary: bytes, interface: Convention) -> None:
        from elftools.elf.constants import SH_FLAGS
        from elftools.elf.elffile import ELFFile  # It is slow to import.

        run_llvm(llvm_child.load, f"{interface.name}\n".encode() + binary, HOST, trusted=False)
        # LLVM's loader accepts thread-local variables, but gives them no storage.
        elf: Any = ELFFile(io.BytesIO(binary))
        for section in elf.iter_sections():
            if section["sh_flags"] & SH_FLAGS.SHF_TLS:
                raise NormError(f"it has thread-local data in {section.name}, which a kernel cannot use")
