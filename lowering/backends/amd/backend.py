"""The `Backend` for AMD GPUs, which generates, checks and links AMDGCN code."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import yaml

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import environment
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.backends import llvm_child, toolchain
from norm_mlir.lowering.backends.amd import code_object
from norm_mlir.lowering.backends.amd.hazards import checked_assembly, find_hazards
from norm_mlir.lowering.backends.amd.to_rocdl import ToROCDL
from norm_mlir.lowering.backends.base import Backend, run_llvm
from norm_mlir.lowering.dump_and_insert.checks import check_arguments, check_block, check_facts
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.passes.base import Pass

_CODE_OBJECT_VERSION = 500
"""Selects code object version 5. Older releases of ROCm refuse LLVM's default, 6."""
_METADATA = re.compile(r"^\s*\.amdgpu_metadata\b(.*?)^\s*\.end_amdgpu_metadata\b", re.DOTALL | re.MULTILINE)


class AMD(Backend):
    passes: ClassVar[Mapping[str, Pass]] = {"gpu": ToGPU(), "rocdl": ToROCDL()}
    triple = toolchain.TRIPLE
    assembly_ending, binary_ending, comment_mark = ".amdgcn", ".hsaco", ";"
    insertions = environment.INSERT
    library_sources = ("norm_driver.h", "norm_gpu.c", "norm_hip.c")
    can_simulate = True

    def optimise(self, text: str) -> str:
        # Named metadata may be given twice, and then the lists join.
        flag = f'!{{i32 1, !"amdhsa_code_object_version", i32 {_CODE_OBJECT_VERSION}}}'
        return super().optimise(f"{text}\n!llvm.module.flags = !{{!999999}}\n!999999 = {flag}\n")

    def assembly(self, text: str, trusted: bool = True) -> str:
        def generate(without: list[str]) -> str:
            features = filter(None, [self.target.llvm_features, *(f"-{feature}" for feature in without)])
            processor = self.processor._replace(features=",".join(features))
            return run_llvm(llvm_child.assembly, text.encode(), processor, trusted).decode()

        return checked_assembly(generate, self.target.name)

    def binary(self, assembly: str, llvm_ir: str | None) -> bytes:
        return toolchain.assemble(assembly, self.target.name)

    def join(self, assemblies: Sequence[str]) -> str:
        """Joins the kernels' assembly, and merges their metadata into the one note that a code object has."""
        code = super().join(assemblies)
        notes = [yaml.safe_load(note.expandtabs()) for note in _METADATA.findall(code)]
        merged = notes[0] | {
            "amdhsa.kernels": [kernel for note in notes for kernel in note["amdhsa.kernels"]]
        }
        note = yaml.safe_dump(merged, explicit_start=True, explicit_end=True)
        return f"{_METADATA.sub('', code)}\t.amdgpu_metadata\n{note}\t.end_amdgpu_metadata\n"

    def spilt_bytes(self, binary: bytes, name: str) -> int:
        return int(code_object.read(binary)[name].metadata[".private_segment_fixed_size"])

    def check_assembly(self, assembly: str, interface: Convention) -> None:
        for chip in re.findall(r'^\s*\.amdgcn_target\s+"[^"]*--(\w+)', assembly, re.MULTILINE):
            check_facts({"target": chip}, interface)

    def warnings(self, assembly: str, file: str) -> list[str]:
        chip = self.target.name
        try:
            found = [(hazard.instruction, hazard.detail) for hazard in find_hazards(assembly, chip)]
        except NormError as error:
            return [f"{file}: warning: it may have hazards: {error}"]
        return [f"{file}:{at.line}: warning: hazard on {chip} at '{at.text}': {why}" for at, why in found]

    def check_binary(self, binary: bytes, interface: Convention) -> None:
        lanes = self.target.wave
        if (kernel := code_object.read(binary).get(interface.name)) is None:
            raise NormError(f"its metadata does not list {interface.name}")
        check_facts({"target": kernel.chip}, interface)
        metadata = kernel.metadata
        if (wave := metadata.get(".wavefront_size", lanes)) != lanes:
            raise NormError(f"its {interface.name} has waves of {wave} lanes, not {lanes}")
        passed = [
            entry for entry in metadata.get(".args", ()) if not entry[".value_kind"].startswith("hidden")
        ]
        types = ["ptr" if a[".value_kind"] == "global_buffer" else f"i{8 * a['.size']}" for a in passed]
        check_arguments(types, interface)
        exactly = metadata.get(".reqd_workgroup_size", [None])[0]
        check_block(exactly, metadata.get(".max_flat_workgroup_size"), interface)
