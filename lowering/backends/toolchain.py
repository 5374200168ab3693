"""Runs LLVM's assembler and linker, which the ziglang package supplies and llvmlite lacks."""

import contextlib
import resource
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

from norm_mlir.dialect.errors import NormError

TRIPLE = "amdgcn-amd-amdhsa"

_BASE_SECONDS, _BYTES_PER_SECOND = 2, 20_000
"""A generous limit on CPU time, since LLVM's assembler never ends on some malformed text."""


def assemble(text: str, chip: str) -> bytes:
    """Assembles and links `text` into an `.hsaco` code object.

    The code object is always built from the text, never beside it, so what people read and what the
    simulator runs is what ships.
    """
    linker = ["ld.lld", "-shared", "--no-undefined", "/dev/stdin"]
    return _run(linker, object_file(text, TRIPLE, chip), f"cannot link for {chip}")


def object_file(text: str, triple: str, chip: str) -> bytes:
    """Assembles for any processor, which llvmlite cannot."""
    assembler = ["clang", "-cc1as", "-triple", triple, "-target-cpu", chip, "-filetype", "obj", "-"]
    return _run(assembler, text.encode(errors="replace"), f"cannot assemble for {chip}")


def _run(arguments: list[str], data: bytes, failure: str) -> bytes:
    """Runs a Zig tool through pipes, so that it needs no disk space and leaves no files if killed."""
    import ziglang

    command = [str(Path(ziglang.__file__).with_name("zig")), *arguments, "-o", "-"]
    seconds = _BASE_SECONDS + len(data) // _BYTES_PER_SECOND
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        with contextlib.suppress(OSError):
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (seconds, seconds))
        output, errors = process.communicate(data)
    if process.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()
        if process.returncode == -signal.SIGKILL:
            lines.append(f"it was killed, as it is after {seconds} s of CPU time; is a /* comment left open?")
        raise NormError("\n".join([f"{failure}:", *lines]))
    return output
