"""The base class of the back ends, with the LLVM steps that they share."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import ClassVar

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.backends import llvm_child
from norm_mlir.lowering.backends.llvm_child import Processor, Task
from norm_mlir.passes.base import Pass
from norm_mlir.passes.targets import Target


class Backend:
    """One vendor's path from --norm-to-vector to a binary. Its heuristics are in `target.heuristics`."""

    passes: ClassVar[Mapping[str, Pass]]
    """The last passes in order, each under the name of the stage that it leaves."""
    triple: ClassVar[str]
    assembly_ending: ClassVar[str]
    binary_ending: ClassVar[str]
    comment_mark: ClassVar[str]
    insertions: ClassVar[Mapping[str, str]] = {}
    """Maps a stage to the environment variable that names a file to use in its place."""
    library_sources: ClassVar[tuple[str, ...]]
    """The files through which the C library launches this vendor's kernels."""
    can_simulate: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def processor(self) -> Processor:
        return Processor(self.triple, self.target.name, self.target.llvm_features)

    def optimise(self, text: str) -> str:
        """Runs LLVM's optimiser on LLVM IR."""
        machine = self.processor.machine()
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            # The schedule has already chosen vectors and unrolling.
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
            builder = llvm.create_pass_builder(machine, options)
            builder.getModulePassManager().run(module, builder)
            return str(module)

    def assembly(self, text: str, trusted: bool = True) -> str:
        """Compiles LLVM IR, which is `trusted` unless it comes from a user's file."""
        return run_llvm(llvm_child.assembly, text.encode(), self.processor, trusted).decode()

    def binary(self, assembly: str, llvm_ir: str | None) -> bytes:
        """Returns what the runtime loads. `llvm_ir` is what `assembly` came from, if no file was inserted."""
        raise NotImplementedError

    def join(self, assemblies: Sequence[str]) -> str:
        """Joins the assembly of kernels that were compiled one by one. Each numbers its labels from 0."""
        return "".join(re.sub(r"(?<![\w.])\.L(?=\w)", f".L{n}_", text) for n, text in enumerate(assemblies))

    def spilt_bytes(self, binary: bytes, name: str) -> int:
        """Returns the bytes that a thread of the kernel spills, as far as the binary says."""
        return 0

    def check_assembly(self, assembly: str, interface: Convention) -> None:
        """Raises if a user's assembly is for another chip. `check_binary` sees to the rest."""

    def warnings(self, assembly: str, file: str) -> list[str]:
        """Describes what may go wrong in a user's assembly, which is run as it stands."""
        return []

    def check_binary(self, binary: bytes, interface: Convention) -> None:
        """Raises unless a binary made from a user's file can be launched through `interface`."""
        raise NotImplementedError


def run_llvm(task: Task, data: bytes, processor: Processor, trusted: bool) -> bytes:
    """Runs one of `llvm_child`'s tasks. What is not `trusted` goes to a child, in case LLVM aborts."""
    if trusted:
        return task(data, processor)
    command = [sys.executable, "-P", llvm_child.__file__, task.__name__, *processor]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    done = subprocess.run(command, input=data, capture_output=True, env=variables)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise NormError(reason or f"LLVM crashed on it, with status {done.returncode}")
    return done.stdout
