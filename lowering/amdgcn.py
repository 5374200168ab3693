"""Assembles and links AMDGCN text into a code object."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from norm_mlir.dialect.errors import NormError

TRIPLE = "amdgcn-amd-amdhsa"


def assemble(text: str, chip: str) -> bytes:
    """The linked `.hsaco` of `text`.

    The code object is always built from the text, never beside it, so what people read and what the
    simulator runs is what ships. The ziglang package supplies LLVM's assembler and lld.
    """
    with tempfile.TemporaryDirectory(prefix="norm-mlir-") as folder:
        Path(folder, "kernel.s").write_text(text, encoding="utf-8")
        assembler = ["clang", "-cc1as", "-triple", TRIPLE, "-target-cpu", chip, "-filetype", "obj"]
        _run([*assembler, "kernel.s", "-o", "kernel.o"], folder, f"cannot assemble for {chip}")
        _run(["ld.lld", "-shared", "kernel.o", "-o", "kernel.hsaco"], folder, f"cannot link for {chip}")
        return Path(folder, "kernel.hsaco").read_bytes()


def _run(arguments: list[str], folder: str, failure: str) -> None:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise NormError(f"{failure}: the ziglang package is not installed")
    command = [str(Path(package.origin).with_name("zig")), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise NormError(f"{failure}:\n{done.stderr.strip()}")
