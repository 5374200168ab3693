"""Reads the kernels of a linked AMD code object."""

import io
from dataclasses import dataclass
from typing import Any

import msgspec

from norm_mlir.dialect.errors import NormError

_NT_AMDGPU_METADATA = 32


@dataclass(frozen=True)
class KernelInfo:
    chip: str
    descriptor: bytes
    code: bytes
    metadata: dict[str, Any]
    """The kernel's entry in `amdhsa.kernels`, with keys such as `.args` and `.vgpr_count`."""


def read(binary: bytes) -> dict[str, KernelInfo]:
    """Returns the kernels of `binary`, by name."""
    from elftools.elf.elffile import ELFFile  # It is slow to import.

    try:
        return _kernels(ELFFile(io.BytesIO(binary)), binary)
    except Exception as error:  # On damaged bytes, pyelftools and msgspec raise errors of any class.
        raise NormError(f"not a linked AMD code object: {error}") from None


def _kernels(elf: Any, binary: bytes) -> dict[str, KernelInfo]:
    notes = [note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes()]
    packed = [note["n_descdata"] for note in notes if note["n_type"] == _NT_AMDGPU_METADATA]
    if not packed:
        raise ValueError("it has no AMDGPU metadata note")
    metadata = msgspec.msgpack.decode(packed[0])
    chip = metadata["amdhsa.target"].partition("--")[2].partition(":")[0]
    symbols = {symbol.name: symbol for symbol in elf.get_section_by_name(".dynsym").iter_symbols()}

    def contents(name: str) -> bytes:
        symbol = symbols[name]
        section = elf.get_section(symbol["st_shndx"])
        start = symbol["st_value"] - section["sh_addr"] + section["sh_offset"]
        return binary[start : start + symbol["st_size"]]  # `section.data()` allocates what the header claims.

    return {
        kernel[".name"]: KernelInfo(chip, contents(kernel[".symbol"]), contents(kernel[".name"]), kernel)
        for kernel in metadata["amdhsa.kernels"]
    }
