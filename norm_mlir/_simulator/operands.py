"""Turns the operands of one instruction into functions that read and write a gang's registers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from norm_mlir._simulator.descriptor import Descriptor
from norm_mlir._simulator.faults import FaultKind, Trap, unsupported
from norm_mlir._simulator.gang import Action, Gang
from norm_mlir._simulator.registers import NAMED, NULL, TTMP, VGPR, halves
from norm_mlir._simulator.values import (
    UNSIGNED,
    Array,
    Value,
    combined,
    lanes_to_mask,
    mask_to_lanes,
    moved,
    raw,
    uniform,
)
from norm_mlir._simulator.waits import Queue
from norm_mlir.lowering.backends.amd.assembly import Instruction

Reader = Callable[[Gang], Value]
Writer = Callable[[Gang, Value, Array | None], None]
"""Writes a value to the given lanes, or to all for None. A scalar register ignores the lanes."""

_REGISTER = re.compile(r"(v|s|a|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])(?:\.([lh]))?")
_FLOAT = re.compile(r"-?\d+\.\d*(e[-+]?\d+)?")
_WRAPPERS = [
    (re.compile(r"-([^\d].*)|neg\((.*)\)"), "negate"),
    (re.compile(r"\|(.*)\||abs\((.*)\)"), "absolute"),
    (re.compile(r"sext\((.*)\)"), "sign_extend"),
]
_INLINE_INTEGERS = range(-16, 65)


@dataclass(frozen=True)
class AsmOperand:
    """An instruction's operand: `count` registers from `register` on, or else a constant."""

    register: int | None = None
    count: int = 1
    constant: int | float = 0
    half: int | None = None
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    def dword(self, index: int) -> "AsmOperand":
        return replace(self, register=self.first + index, count=1)

    @property
    def first(self) -> int:
        if self.register is None:
            raise unsupported(f"expected a register, but found {self.constant}")
        return self.register


class Field(NamedTuple):
    """A bit field of a dword."""

    low: int
    width: int


def integer(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise unsupported(f"'{text}' is not a register or a plain number") from None


class Decoder:
    """Decodes one instruction, and notes which registers and modifiers it has used."""

    run: Action

    def __init__(self, instruction: Instruction, descriptor: Descriptor) -> None:
        self.instruction, self.descriptor, self.chip = instruction, descriptor, descriptor.chip
        self.modifiers = dict(instruction.modifiers)
        self.reads = self.writes = 0
        self.overwrites: Queue | None = None
        """The queue whose earlier loads this one is sure to follow."""
        self.ends_block = False
        self.target: str | None = None
        """The label that it may branch to."""

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return integer(self.modifiers.pop(name, str(default)))

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """Consumes a list modifier such as `op_sel:[0,1]`, and pads it to four entries or more."""
        given = self.modifiers.pop(name, "").strip("[]")
        return [integer(each) for each in given.split(",") if each] + [default] * 4

    def texts(self, count: int) -> tuple[str, ...]:
        if len(self.instruction.operands) != count:
            raise unsupported(f"expected {count} operands, separated by commas")
        return self.instruction.operands

    def operands(self, count: int) -> list[AsmOperand]:
        return [self.operand(text) for text in self.texts(count)]

    def operand(self, text: str) -> AsmOperand:
        for pattern, flag in _WRAPPERS:
            if match := pattern.fullmatch(text):
                inner = self.operand(match[1] or match[2])
                return AsmOperand(**{**vars(inner), flag: True})
        if text in NAMED:
            return AsmOperand(*NAMED[text])
        if not (match := _REGISTER.fullmatch(text)):
            return AsmOperand(constant=float(text) if _FLOAT.fullmatch(text) else integer(text))
        bank, single, first, last, half = match.groups()
        start = {"s": 0, "ttmp": TTMP, "v": VGPR, "a": VGPR + self.descriptor.first_agpr}[bank]
        register, count = start + int(single or first), int(last) - int(first) + 1 if last else 1
        vgprs = self.descriptor.first_agpr if self.chip.cdna == 1 and bank == "v" else self.descriptor.vgprs
        if register + count > VGPR + vgprs:
            detail = f"the descriptor allocates {vgprs} vector registers, and not {text}"
            raise Trap(FaultKind.OUT_OF_BOUNDS, f"{detail}; raise .amdhsa_next_free_vgpr")
        return AsmOperand(register, count, half="lh".index(half) if half else None)

    def reader(self, operand: AsmOperand, dtype: str = "u4", field: Field | None = None) -> Reader:
        """Returns a reader of `field` of `operand`, by default its low bits, as the raw bits of `dtype`."""
        width = 8 * np.dtype(dtype).itemsize
        if field is None and width < 32:
            field = Field(16 * (operand.half or 0), width)
        read = self._whole(operand, dtype, field)
        if field is not None:
            read = _mapped(read, _extraction(field, width, operand.sign_extend))
        sign = 1 << width - 1
        if operand.absolute:
            read = _mapped(read, lambda bits: bits & sign - 1)

        def read_negated(gang: Gang) -> Value:
            bits, undefined = read(gang)
            return bits ^ sign, undefined

        return read_negated if operand.negate else read

    def _whole(self, operand: AsmOperand, dtype: str, field: Field | None) -> Reader:
        register, wide = operand.register, np.dtype(dtype).itemsize == 8
        if register is None or register == NULL:
            value = _constant(operand.constant, dtype), None
            return lambda gang: value
        if wide:
            self.reads |= halves(register, 0, 64)
            return lambda gang: gang.read_wide(register)
        self.reads |= halves(register, *(field or ()))
        return lambda gang: gang.registers[register]

    def mask_reader(self, operand: AsmOperand) -> Reader:
        return _mapped(self.reader(operand, f"u{self.descriptor.lanes // 8}"), mask_to_lanes)

    def writer(self, operand: AsmOperand, width: int = 32) -> Writer:
        register = operand.first
        if register == NULL:
            return lambda gang, value, lanes: None
        if width == 64:
            low, high = self.writer(operand.dword(0)), self.writer(operand.dword(1))

            def write_both(gang: Gang, value: Value, lanes: Array | None) -> None:
                low(gang, moved(value, lambda bits: bits.astype(np.uint32)), lanes)
                high(gang, moved(value, lambda bits: (bits >> 32).astype(np.uint32)), lanes)

            return write_both
        self.writes |= halves(register)
        if register < VGPR:
            return lambda gang, value, lanes: gang.write_lanes(register, value, None)
        return lambda gang, value, lanes: gang.write_lanes(register, value, lanes)

    def field_writer(
        self, operand: AsmOperand, field: Field, rest: Value | None, signed: bool = False
    ) -> Writer:
        """Returns a writer of `field`. The other bits come from `rest`, or are kept if that is None."""
        register, others = operand.first, 0xFFFFFFFF ^ ((1 << field.width) - 1) << field.low
        self.writes |= halves(register, *field) if rest is None else halves(register)
        widen = _extraction(Field(0, field.width), 32, signed)

        def insert(new: Array, old: Array) -> Array:
            bits: Array = widen(new.astype(np.uint32)) << field.low | old & others
            return bits

        def write(gang: Gang, value: Value, lanes: Array | None) -> None:
            merged = combined(value, rest or gang.registers[register], insert)
            gang.write_lanes(register, merged, lanes if register >= VGPR else None)

        return write

    def mask_writer(self, operand: AsmOperand) -> Writer:
        """Returns a writer of a lane mask, with a zero bit for each lane that is off."""
        write = self.writer(operand, self.descriptor.lanes)

        def write_mask(gang: Gang, value: Value, lanes: Array | None) -> None:
            on = np.ones((1, gang.lanes), bool) if lanes is None else lanes
            write(gang, moved(value, lambda bits: lanes_to_mask(bits & on)), None)

        return write_mask


def _constant(number: int | float, dtype: str) -> Array:
    wide = np.dtype(dtype).itemsize == 8
    if isinstance(number, float):
        bits = raw(np.array([[number]], "f8" if wide else "f2" if dtype == "f2" else "f4"))
        return bits if wide else bits.astype(np.uint32)
    if not wide:
        return uniform(number)
    inline = (number + 2**63) % 2**64 - 2**63 in _INLINE_INTEGERS
    # A literal has 32 bits, and only a signed operand extends its sign.
    literal = uniform(number).view("i4" if dtype == "i8" else "u4").astype(np.uint64)
    return uniform(number, 64) if inline else literal


def _extraction(field: Field, width: int, signed: bool) -> Callable[[Array], Array]:
    """Returns a function that takes `field` out of a dword, extended or cut to `width` bits."""
    dtype, above = UNSIGNED[width], 32 - field.low - field.width
    if field.width >= width:
        return lambda bits: (bits >> field.low if field.low else bits).astype(dtype)
    shifted = np.int32 if signed else np.uint32
    return lambda bits: ((bits << above).view(shifted) >> 32 - field.width).astype(dtype)


def _mapped(read: Reader, move: Callable[[Array], Array]) -> Reader:
    return lambda gang: moved(read(gang), move)
