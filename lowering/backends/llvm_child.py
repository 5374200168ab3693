"""LLVM tasks that take and return bytes, so that they can run in a child process.

LLVM's fatal errors end the process, so a task on a user's file runs this file as a script. It imports nothing
of ours, and so starts in a tenth of a second.
"""

import functools
import json
import re
import resource
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding as llvm

_ELF_IDENTITY = slice(16, 20)
"""The bytes of an ELF header that give the file's type and its processor."""


class Processor(NamedTuple):
    triple: str
    chip: str
    features: str

    def machine(self) -> Any:
        _initialise()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.chip, features=self.features, opt=3, reloc="pic", codemodel="small"
        )


Task = Callable[[bytes, Processor], bytes]


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def assembly(text: bytes, processor: Processor) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text.decode(), context) as module:
        return str(processor.machine().emit_assembly(module)).encode()


def object_file(text: bytes, processor: Processor) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text.decode(), context) as module:
        return bytes(processor.machine().emit_object(module))


def signatures(text: bytes, processor: Processor) -> bytes:
    """Verifies LLVM IR, and gives the argument types of each function that it defines, as JSON."""
    module = llvm.parse_assembly(text.decode())
    module.verify()
    chips = re.findall(r'"target-cpu"="([^"]+)"', str(module))
    for found, wanted in ((module.triple, processor.triple), *((chip, processor.chip) for chip in chips)):
        if found != wanted:
            raise RuntimeError(f"it is for {found or 'no target triple'}, not {wanted}")
    defined = (function for function in module.functions if not function.is_declaration)
    return json.dumps({f.name: [str(argument.type) for argument in f.arguments] for f in defined}).encode()


def link(code: bytes, name: str, processor: Processor) -> tuple[int, object]:
    """Loads a host object file, and returns the address of `name` and an owner that keeps the code loaded.

    JITLink puts all sections, and the GOT, in one block that 32-bit offsets can span. MCJIT aborts the
    process if its sections land too far apart or, with llvmlite's memory manager, if the GOT does not fit.
    """
    jit = llvm.create_lljit_compiler(processor.machine(), use_jit_link=True)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
    library = builder.link(jit, "kernel")
    return library[name], library


def load(name_and_object: bytes, processor: Processor) -> bytes:
    """Loads a host object file as the runtime will, and looks for the function named on the first line."""
    name, _, code = name_and_object.partition(b"\n")
    if code[_ELF_IDENTITY] != object_file(b"", processor)[_ELF_IDENTITY]:
        raise RuntimeError(f"it is not an object file for {processor.triple}")
    try:
        link(code, name.decode(), processor)
    except RuntimeError as error:
        if str(error) == f"Symbols not found: [ {name.decode()} ]":
            raise RuntimeError(f"it does not define {name.decode()} as a global symbol") from None
        raise
    return b""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        sys.stdout.buffer.write(globals()[sys.argv[1]](sys.stdin.buffer.read(), Processor(*sys.argv[2:])))
    except RuntimeError as error:
        sys.exit(str(error))
