"""Joins the code of kernels that were compiled one by one, as they are when one of them is replaced."""

import re
from collections.abc import Sequence

import yaml
from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.stamps import stamps_in
from norm_mlir.passes.targets import Target

_METADATA = re.compile(r"^\s*\.amdgpu_metadata\b(.*?)^\s*\.end_amdgpu_metadata\b", re.DOTALL | re.MULTILINE)
_PTX_HEADER = re.compile(r"^\s*\.(?:version|target|address_size)\s.*", re.MULTILINE)


def join(stage: str, texts: Sequence[str], target: Target) -> str:
    texts = list(dict.fromkeys(texts))  # One file may have replaced several kernels.
    if len(texts) == 1:
        return texts[0]
    if stage == "llvm":
        return _link(texts)
    if stage != "asm":
        return "// -----\n".join(texts)
    if target.vendor == "nvidia":
        headers = [_PTX_HEADER.findall(text) for text in texts]
        newest = max(headers, key=lambda lines: list(map(int, re.findall(r"\d+", "".join(lines)))))
        return "\n".join([*newest, *(_PTX_HEADER.sub("", text) for text in texts)])
    # Each text numbers its local labels from 0.
    code = "".join(re.sub(r"(?<![\w.])\.L(?=\w)", f".L{n}_", text) for n, text in enumerate(texts))
    return _with_one_note(code) if target.vendor == "amd" else code


def _link(texts: Sequence[str]) -> str:
    with llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
        try:
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(text, context))
        except RuntimeError as error:
            raise NormError(f"cannot link the inserted LLVM IR with the other kernels: {error}") from None
        return str(module) + stamps_in("".join(texts), "llvm")


def _with_one_note(code: str) -> str:
    notes = [yaml.safe_load(note.expandtabs()) for note in _METADATA.findall(code)]
    merged = notes[0] | {"amdhsa.kernels": [kernel for note in notes for kernel in note["amdhsa.kernels"]]}
    note = yaml.safe_dump(merged, explicit_start=True, explicit_end=True)
    return f"{_METADATA.sub('', code)}\t.amdgpu_metadata\n{note}\t.end_amdgpu_metadata\n"
