"""Parses the size and type of a load or store from its mnemonic, and maps its bytes to registers."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from norm_mlir._simulator.faults import AccessTrap, Trap
from norm_mlir._simulator.gang import Gang
from norm_mlir._simulator.operands import AsmOperand, Decoder, Field, Reader, Writer
from norm_mlir._simulator.values import UNWRITTEN, Array, Value, if_any, moved

_CDNA_NAMES = {
    "byte": "b8",
    "ubyte": "u8",
    "sbyte": "i8",
    "short": "b16",
    "ushort": "u16",
    "sshort": "i16",
    "dword": "b32",
    **{f"dwordx{count}": f"b{32 * count}" for count in (2, 3, 4, 8, 16)},
}


@dataclass(frozen=True)
class Transfer:
    size: int
    signed: bool
    half: int | None
    """The half of the register that a d16 form uses."""

    @staticmethod
    def parse(suffix: str) -> "Transfer | None":
        words = suffix.split("_")
        name = "_".join(word for word in words if word not in ("d16", "hi"))
        if not (match := re.fullmatch(r"([bui])(\d+)", _CDNA_NAMES.get(name, name))):
            return None
        return Transfer(int(match[2]) // 8, match[1] == "i", int("hi" in words) if "d16" in words else None)

    def dwords(self, data: Array) -> Array:
        """Converts rows of bytes to contiguous columns of dwords."""
        items = data.view(f"{'i' if self.signed else 'u'}{min(self.size, 4)}")
        return np.ascontiguousarray(items.T).astype(np.uint32, copy=False)

    def writers(self, decoder: Decoder, result: AsmOperand) -> list[Writer]:
        if self.half is None:
            return [decoder.writer(result.dword(index)) for index in range(-(-self.size // 4))]
        # CDNA clears the other half when ECC is on, and keeps it when ECC is off.
        rest = UNWRITTEN if decoder.chip.cdna else None
        return [decoder.field_writer(result, Field(16 * self.half, 16), rest)]

    def readers(self, decoder: Decoder, source: AsmOperand) -> list[Reader]:
        if self.size >= 4:
            return [decoder.reader(source.dword(index)) for index in range(self.size // 4)]
        return [decoder.reader(source, f"u{self.size}", Field(16 * (self.half or 0), 8 * self.size))]


class Lanes(AbstractContextManager["Lanes"]):
    """The lanes that take part in an access, as a flat list."""

    def __init__(self, gang: Gang, on: Array | None) -> None:
        self._gang, self._on = gang, None if on is None else gang.full(on)

    def flatten(self, array: Array) -> Array:
        full = self._gang.full(array)
        return full.ravel() if self._on is None else full[self._on]

    def spread(self, flat: Array) -> Array:
        """Undoes `flatten`, with zero in the lanes that do not take part."""
        if self._on is None:
            return flat.reshape(-1, self._gang.lanes)
        full = np.zeros(self._on.shape, flat.dtype)
        full[self._on] = flat
        return full

    def to_bytes(self, columns: list[Array]) -> Array:
        return np.stack([self.flatten(column) for column in columns], axis=1).view(np.uint8)

    def from_bytes(self, transfer: Transfer, data: Array, undefined: Array | None = None) -> list[Value]:
        columns = transfer.dwords(data)
        masks = [None] * len(columns) if undefined is None else map(if_any, transfer.dwords(undefined))
        return [moved(value, self.spread) for value in zip(columns, masks)]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Gives a fault in the flat list its wave and lane."""
        if isinstance(error, AccessTrap):
            index = error.index if self._on is None else int(np.flatnonzero(self._on)[error.index])
            raise Trap(error.kind, error.detail, *divmod(index, self._gang.lanes))
