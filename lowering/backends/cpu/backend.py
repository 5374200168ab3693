"""The `Backend` for this machine's CPU, which generates and checks object files."""

import ctypes
import io
from collections.abc import Mapping
from typing import Any, ClassVar

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Interface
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
        # A call of memset needs a GOT. llvmlite's loader has room for one only in an object with writable
        # data, and otherwise aborts the process, so every object gets a byte of it.
        if llvm_ir is None:
            return toolchain.object_file(f"{assembly}\n.data\n.byte 1\n", HOST.triple, HOST.chip)
        padded = f"{llvm_ir}\n@.got_room = private global i8 1\n"
        return llvm_child.object_file(padded.encode(), HOST)  # This spares starting the assembler.

    def check_binary(self, binary: bytes, interface: Interface) -> None:
        from elftools.elf.elffile import ELFFile  # It is slow to import.

        run_llvm(llvm_child.load, f"{interface.name}\n".encode() + binary, HOST, trusted=False)
        # LLVM's loader says nothing of a symbol that it cannot find, and the kernel would then crash.
        elf: Any = ELFFile(io.BytesIO(binary))
        for symbol in (each for table in elf.iter_sections("SHT_SYMTAB") for each in table.iter_symbols()):
            is_needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol.name not in ("", "_GLOBAL_OFFSET_TABLE_")
            if is_needed and not hasattr(ctypes.CDLL(None), symbol.name):
                raise NormError(f"it uses {symbol.name}, which is defined nowhere")
