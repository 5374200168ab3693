"""Decodes loads and stores: global, buffer, scalar and LDS."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from norm_mlir._simulator.faults import AccessTrap, FaultKind, Trap, trap_where
from norm_mlir._simulator.gang import Action, Gang
from norm_mlir._simulator.operands import AsmOperand, Decoder, Field, Reader, Writer
from norm_mlir._simulator.values import UNWRITTEN, Array, Value, if_any, moved, undefined_bits
from norm_mlir._simulator.waits import Pending, Queue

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
_CACHE_HINTS = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope")

_Pieces = Callable[[Gang], list[tuple[Array, Array | None]]]
"""Returns the addresses and the active lanes of each equal piece in which an access is made."""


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


def decode_access(decoder: Decoder) -> Action | None:
    pattern = r"(global|buffer|s|ds)_(load|store|read|write)(2|_2addr)?(st64|_stride64)?_(\w+)"
    match = re.fullmatch(pattern, decoder.instruction.mnemonic)
    transfer = Transfer.parse(match[5]) if match else None
    if match is None or transfer is None:
        return None
    space, store = match[1], match[2] in ("store", "write")
    if space == "ds":
        return _lds(decoder, transfer, store, bool(match[3]), 64 if match[4] else 1)
    for hint in _CACHE_HINTS:
        decoder.flag(hint)
    if space == "s":
        return None if store else _scalar_load(decoder, transfer)
    if space == "global":
        first, second, base = decoder.texts(3)
        data, address = (second, first) if store else (first, second)
        pieces = _global_pieces(decoder, address, base)
    else:
        data, address, resource, offset = decoder.texts(4)
        pieces = _buffer_pieces(decoder, transfer, address, resource, offset)
    return (_store if store else _load)(decoder, transfer, decoder.operand(data), pieces)


def _address(gang: Gang, read: Reader, lanes: Array | None) -> Array:
    return gang.defined(read(gang), "the address", lanes).astype(np.int64)


def _global_pieces(decoder: Decoder, address: str, base: str) -> _Pieces:
    offset = decoder.number("offset")
    readers = [decoder.reader(decoder.operand(address), "u8" if base == "off" else "u4")]
    if base != "off":
        readers.append(decoder.reader(decoder.operand(base), "u8"))
    start = np.array([[offset]])
    return lambda gang: [(sum((_address(gang, read, gang.active) for read in readers), start), gang.active)]


def _buffer_pieces(decoder: Decoder, transfer: Transfer, address: str, resource: str, scalar: str) -> _Pieces:
    """Decodes the addressing of a raw buffer, whose range check looks at each dword by itself.

    CDNA's manuals check only where a dword starts, and leave out the scalar offset. AMD's own emulator checks
    as RDNA does. An access on which the two disagree is a fault.
    """
    cdna, start, size = decoder.chip.cdna, decoder.number("offset"), min(transfer.size, 4)
    read_offset = decoder.reader(decoder.operand(address) if decoder.flag("offen") else AsmOperand())
    readers = [decoder.reader(decoder.operand(resource).dword(index)) for index in range(4)]
    readers.append(decoder.reader(decoder.operand(scalar)))

    def pieces(gang: Gang) -> list[tuple[Array, Array | None]]:
        on = np.ones((1, gang.lanes), bool) if gang.active is None else gang.active
        low, high, records, flags, scalar_offset = (_address(gang, read, on) for read in readers)
        strided = (high >> 16 != 0) | (flags >> 23 & 1 != 0)
        trap_where(strided & on, FaultKind.UNSUPPORTED, "only raw buffers, with no stride, are modelled")
        first = (_address(gang, read_offset, on) + start) & 0xFFFFFFFF
        found: list[tuple[Array, Array | None]] = []
        for offset in (first + step for step in range(0, transfer.size, size)):
            exact = scalar_offset + offset + size <= records
            if cdna:
                inside, detail = exact, "AMD's sources disagree on whether this is inside its buffer"
                trap_where(on & (exact != (offset < records)), FaultKind.OUT_OF_BOUNDS, detail)
            else:
                # OOB_SELECT 0 compares with the stride, 1 and 2 only refuse an empty buffer, and 3 is exact.
                select = flags >> 28 & 3
                inside = np.where(select == 3, exact, (select != 0) & (records != 0))
            addresses = (high << 32 | low) + scalar_offset + offset
            if cdna and size == 4:
                detail = "CDNA ignores the low two bits of a buffer address"
                trap_where(on & inside & (addresses & 3 != 0), FaultKind.MISALIGNED, detail)
            found.append((addresses, on & inside))
        return found

    return pieces


def _load(decoder: Decoder, transfer: Transfer, result: AsmOperand, pieces: _Pieces) -> Action:
    writers = transfer.writers(decoder, result)
    pending = Pending(decoder.instruction.line, decoder.writes)
    # gfx12 counts its loads in order, but may write their registers in any order.
    decoder.overwrites = Queue.VECTOR if decoder.chip.generation < 12 else None

    def run(gang: Gang) -> None:
        values, found = [], pieces(gang)
        for addresses, on in found:
            with Lanes(gang, on) as lanes:
                data = gang.memory.load(lanes.flatten(addresses), transfer.size // len(found))
                values += lanes.from_bytes(transfer, data)
        for write, value in zip(writers, values):
            write(gang, value, gang.active)
        gang.issue(Queue.VECTOR, pending)

    return run


def _store(decoder: Decoder, transfer: Transfer, source: AsmOperand, pieces: _Pieces) -> Action:
    readers, counts_with_loads = transfer.readers(decoder, source), decoder.chip.cdna

    def run(gang: Gang) -> None:
        found = pieces(gang)
        share = len(readers) // len(found)
        for index, (addresses, on) in enumerate(found):
            mine = readers[index * share : (index + 1) * share]
            columns = [gang.defined(read(gang), "the stored value", on) for read in mine]
            with Lanes(gang, on) as lanes:
                gang.memory.store(lanes.flatten(addresses), lanes.to_bytes(columns))
        if counts_with_loads:
            gang.issue(Queue.VECTOR, Pending(line=0))

    return run


def _scalar_load(decoder: Decoder, transfer: Transfer) -> Action:
    result, base, *offsets = decoder.operands(2 if len(decoder.instruction.operands) == 2 else 3)
    readers = [decoder.reader(base, "u8")]
    readers += [decoder.reader(each) for each in offsets if each.register is not None]
    start = np.array([[decoder.number("offset") + sum(int(each.constant) for each in offsets)]])
    writers, size = transfer.writers(decoder, result), transfer.size
    pending = Pending(decoder.instruction.line, decoder.writes)

    def run(gang: Gang) -> None:
        addresses = sum((_address(gang, read, None) for read in readers), start)
        detail = f"a scalar load ignores the low bits of an address that is not a multiple of {min(size, 4)}"
        trap_where(addresses % min(size, 4) != 0, FaultKind.MISALIGNED, detail)
        distinct, rows, inverse, waves = np.unique_all(addresses[:, 0])
        data, undefined = np.zeros((len(distinct), size), np.uint8), np.zeros((len(distinct), size), np.uint8)
        for index, address in enumerate(distinct.tolist()):
            try:
                found = gang.memory.load_scalar(
                    address, size, int(waves[index]) * len(gang.waves) // len(addresses)
                )
            except AccessTrap as trap:
                raise Trap(trap.kind, trap.detail, int(rows[index])) from None
            data[index, : len(found)], undefined[index, len(found) :] = np.frombuffer(found, np.uint8), 0xFF
        columns, masks = transfer.dwords(data[inverse]), transfer.dwords(undefined[inverse])
        for write, bits, mask in zip(writers, columns, masks):
            write(gang, (bits[:, None], if_any(mask[:, None])), None)
        gang.issue(Queue.SCALAR, pending)

    return run


def _lds(decoder: Decoder, transfer: Transfer, store: bool, paired: bool, stride: int) -> Action:
    if paired:
        offsets = [decoder.number(f"offset{index}") * transfer.size * stride for index in (0, 1)]
    else:
        offsets = [decoder.number("offset")]
    if store:
        address, *sources = decoder.operands(1 + len(offsets))
        readers = [transfer.readers(decoder, source) for source in sources]
    else:
        result, address = decoder.operands(2)
        results = [result.dword(index * transfer.size // 4) for index in range(len(offsets))]
        writers = [transfer.writers(decoder, each) for each in results]
        decoder.overwrites = Queue.LDS
    read_address, pending = decoder.reader(address), Pending(decoder.instruction.line, decoder.writes, store)

    def run(gang: Gang) -> None:
        with Lanes(gang, gang.active) as lanes:
            waves = lanes.flatten(gang.waves[:, None])
            base = lanes.flatten(_address(gang, read_address, gang.active))
            for index, offset in enumerate(offsets):
                addresses = (base + offset) & 0xFFFFFFFF
                if store:
                    values = [read(gang) for read in readers[index]]
                    data = lanes.to_bytes([bits for bits, _ in values])
                    undefined = lanes.to_bytes([undefined_bits(value) for value in values])
                    gang.lds.store(waves, addresses, data, undefined, gang.clock)
                else:
                    loaded = gang.lds.load(waves, addresses, transfer.size, gang.clock)
                    for write, value in zip(writers[index], lanes.from_bytes(transfer, *loaded)):
                        write(gang, value, gang.active)
        gang.issue(Queue.LDS, pending)

    return run
