"""Assembles and links AMDGCN text into a code object."""

import importlib.util
import subprocess
from pathlib import Path

from norm_mlir.dialect.errors import NormError

TRIPLE = "amdgcn-amd-amdhsa"


def assemble(text: str, chip: str) -> bytes:
    """The linked `.hsaco` of `text`.

    The code object is always built from the text, never beside it, so what people read and what the
    simulator runs is what ships. The ziglang package supplies LLVM's assembler and lld.
    """
    linker = ["ld.lld", "-shared", "--no-undefined", "/dev/stdin"]
    return _run(linker, object_file(text, TRIPLE, chip), f"cannot link for {chip}")


def object_file(text: str, triple: str, chip: str) -> bytes:
    """Assembles for any processor, which llvmlite cannot."""
    assembler = ["clang", "-cc1as", "-triple", triple, "-target-cpu", chip, "-filetype", "obj", "-"]
    return _run(assembler, text.encode(errors="replace"), f"cannot assemble for {chip}")


def _run(arguments: list[str], data: bytes, failure: str) -> bytes:
    """Through pipes, so that a full disk is no obstacle and a killed process leaves no files."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise NormError(f"{failure}: the ziglang package is not installed")
    command = [str(Path(package.origin).with_name("zig")), *arguments, "-o", "-"]
    done = subprocess.run(command, input=data, capture_output=True)
    if done.returncode:
        raise NormError(f"{failure}:\n{done.stderr.decode(errors='replace').strip()}")
    return done.stdout
