"""The `Backend` for NVIDIA GPUs, which generates, joins and checks PTX."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.backends.nvidia.to_nvvm import ToNVVM
from norm_mlir.lowering.dump_and_insert.checks import check_arguments, check_block, check_facts
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.passes.base import Pass

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEADER = re.compile(r"^\s*\.(?:version|target|address_size)\s.*", re.MULTILINE)


class NVIDIA(Backend):
    passes: ClassVar[Mapping[str, Pass]] = {"gpu": ToGPU(), "nvvm": ToNVVM()}
    triple = "nvptx64-nvidia-cuda"
    assembly_ending, binary_ending, comment_mark = ".ptx", ".ptx", "//"
    library_sources = ("norm_driver.h", "norm_gpu.c", "norm_cuda.c")

    def binary(self, assembly: str, llvm_ir: str | None) -> bytes:
        return assembly.encode()  # The driver takes PTX.

    def join(self, assemblies: Sequence[str]) -> str:
        headers = [_HEADER.findall(text) for text in assemblies]
        newest = max(headers, key=lambda lines: list(map(int, re.findall(r"\d+", "".join(lines)))))
        return "\n".join([*newest, *(_HEADER.sub("", text) for text in assemblies)])

    def check_binary(self, binary: bytes, interface: Convention) -> None:
        """Checks the PTX's entry, target and arguments. The driver reports any other fault on loading."""
        text = _COMMENT.sub("", binary.decode())
        if not (entry := re.search(rf"\.entry\s+{interface.name}\s*\(([^)]*)\)([^{{]*)\{{", text)):
            raise NormError(f"it does not define {interface.name}")
        for chip in re.findall(r"\.target\s+(sm_\d+)", text):
            check_facts({"target": chip}, interface)
        if interface.attributes and "griddepcontrol.wait" not in text[entry.end() :].partition(".entry")[0]:
            raise NormError(f"its {interface.name} lacks the griddepcontrol.wait of a dependent launch")
        widths = re.findall(r"\.param\s[^,]*?\.[a-z](\d+)\b", entry[1])
        check_arguments([f"i{width}" for width in widths], interface, pointer="i64")
        bounds = {name: int(size) for name, size in re.findall(r"\.(reqntid|maxntid)\s+(\d+)", entry[2])}
        check_block(bounds.get("reqntid"), bounds.get("maxntid"), interface)
