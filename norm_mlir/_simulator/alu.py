"""Decodes arithmetic instructions: finds the row in a table, and binds its slots to operands.

A packed instruction and a VOPD pair are both two rows, whose sources are all read before either writes.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from norm_mlir._simulator import floats, integers
from norm_mlir._simulator.faults import unsupported
from norm_mlir._simulator.gang import Action, Gang
from norm_mlir._simulator.lanes import Shuffle, decode_dpp
from norm_mlir._simulator.operands import AsmOperand, Decoder, Field, Reader, Writer
from norm_mlir._simulator.operation import Operation, Slot, Spread, define
from norm_mlir._simulator.registers import NAMED, SCC, VGPR
from norm_mlir._simulator.scalar_table import SCALAR
from norm_mlir._simulator.values import ZERO, Array, Value, moved, nonzero, raw
from norm_mlir._simulator.vector_table import vector_table
from norm_mlir.lowering.backends.amd.dataflow import halves_of

_SDWA_FIELDS = {
    **{f"BYTE_{index}": Field(8 * index, 8) for index in range(4)},
    **{f"WORD_{index}": Field(16 * index, 16) for index in range(2)},
    "DWORD": Field(0, 32),
}
_KEEP_ALL_DENORMALS = 0b1111
_SATURATING = re.compile(r"v_(add|sub|subrev)(_nc)?_[iu](16|32)")
# On CDNA these keep the other half of their destination, and the older 16-bit instructions clear it.
_KEEPS_OTHER_HALF = re.compile(r"v_(fma_|mad_[iu]16|m\w\w3_|minimum|maximum|(add|sub)_i16|bitop3|\w+_pk_)")


@dataclass(frozen=True)
class _Part:
    operation: Operation
    readers: list[Reader]
    writers: list[Writer]
    per_lane: bool
    shuffle: Shuffle | None = None

    def compute(self, gang: Gang) -> tuple[list[Value], Array | None]:
        """Returns the results, and the lanes to write them to."""
        sources = [read(gang) for read in self.readers]
        lanes = gang.active if self.per_lane else None
        if self.shuffle:
            sources[0], lanes = self.shuffle(gang, sources[0])
        if lanes is not None:
            # Lanes that are off often hold nothing yet. Leaving them out saves tracking them.
            sources = [
                (bits, mask if mask is not None and np.logical_and(mask, lanes).any() else None)
                for bits, mask in sources
            ]
        if gang.denormals == _KEEP_ALL_DENORMALS:
            return self.operation.apply(sources), lanes
        results = self.operation.apply(_flushed(sources, self.operation.sources, gang.denormals))
        return _flushed(results, self.operation.results, gang.denormals >> 1), lanes


def _flushed(values: list[Value], slots: tuple[Slot, ...], mode: int) -> list[Value]:
    keeps = {"f32": mode & 1, "f16": mode & 4}
    return [
        value if keeps.get(slot.type, True) else (raw(floats.flushed(value[0].view(slot.dtype))), value[1])
        for value, slot in zip(values, slots)
    ]


def decode_alu(decoder: Decoder) -> Action | None:
    name = re.sub("_dpp$|_sdwa$", "", decoder.instruction.mnemonic)
    if name.startswith("v_dual_"):
        parts = _dual(decoder)
    elif name.startswith("v_fma_mix"):
        parts = _mixed(decoder, name)
    elif name.startswith("v_pk_"):
        parts = _packed(decoder, name)
    elif name in ("v_cvt_pk_f32_fp8", "v_cvt_pk_f32_bf8"):
        parts = _widened_pair(decoder, name)
    else:
        parts = _plain(decoder, name)
    if not parts:
        return None

    def run(gang: Gang) -> None:
        for part, (results, lanes) in [(part, part.compute(gang)) for part in parts]:
            for write, result in zip(part.writers, results):
                write(gang, result, lanes)
            if part.operation.tests_result:
                gang.registers[SCC] = moved(nonzero(results[-1]), lambda bit: bit.astype(np.uint32))

    return run


def _find(decoder: Decoder, name: str) -> Operation | None:
    if match := re.fullmatch(r"v_bitop3_b(16|32)", name):
        t = f"u{match[1]}"
        return define(f"{t} = {t} {t} {t}", integers.truth_table(decoder.number("bitop3")), Spread.BITWISE)
    if re.fullmatch(r"s_\w+_f(16|32)(_[iu]32)?", name) and name not in SCALAR:
        name = "v" + name[1:]
    operation = SCALAR.get(name) or vector_table(decoder.descriptor.ieee, decoder.chip.fnuz).get(name)
    return _clamped(decoder, name, operation) if operation and decoder.flag("clamp") else operation


def _clamped(decoder: Decoder, name: str, operation: Operation) -> Operation:
    compute, dtype = operation.compute, np.dtype(operation.results[0].dtype)
    if _SATURATING.fullmatch(name):
        limits = np.iinfo(dtype)
        return replace(
            operation,
            compute=lambda a, b: compute(a.astype(np.int64), b.astype(np.int64)).clip(limits.min, limits.max),
            spread=Spread.ALL,
        )
    if dtype.kind != "f" or len(operation.results) > 1:
        raise unsupported("unknown modifier 'clamp' for this instruction")
    at_least = np.fmax if decoder.descriptor.clamp_nan_to_zero else np.maximum
    return replace(operation, compute=lambda *sources: np.minimum(at_least(compute(*sources), 0), 1))


def _plain(decoder: Decoder, name: str) -> list[_Part]:
    writes_exec = name.startswith("v_cmpx_")
    byte = decoder.number("byte_sel") if re.fullmatch("v_cvt_f32_(fp|bf)8", name) else 0
    if match := re.fullmatch(r"(v_cvt_f32_ubyte)(\d)", name):
        name, byte = match[1], int(match[2])
    operation = _find(decoder, name.replace("v_cmpx_", "v_cmp_"))
    if operation is None:
        return []
    if writes_exec and not decoder.chip.cdna:
        operation = replace(operation, results=(operation.results[0]._replace(place="exec"),))
    results, sources = _bind(decoder, operation)
    slots = (*operation.sources, *operation.results)
    spelt = sum(slot.place is None and slot.type != "mask" for slot in operation.sources)
    op_sel = decoder.numbers("op_sel") if any(slot.width in (8, 16) for slot in slots) else [0] * 4
    readers = []
    for index, (slot, operand) in enumerate(zip(operation.sources, sources)):
        if slot.width <= 16 and op_sel[spelt if slot.place == "dst" else index]:
            operand = replace(operand, half=1)
        field = _SDWA_FIELDS.get(decoder.modifiers.pop(f"src{index}_sel", ""))
        readers.append(_reader(decoder, slot, operand, _byte_of(field, byte) if byte else field))
    # A byte is chosen by the last two bits of op_sel, and a half by the last one.
    position = op_sel[2] + 2 * op_sel[3] if operation.results[0].width == 8 else op_sel[spelt]
    writers = [_writer(decoder, name, *each, position) for each in zip(operation.results, results)]
    if writes_exec and decoder.chip.cdna:
        compare = operation.compute  # CDNA writes the mask to EXEC as well as to its destination.
        writers.append(decoder.mask_writer(AsmOperand(*NAMED["exec"])))
        operation = replace(operation, results=operation.results * 2, compute=lambda *x: (compare(*x),) * 2)
    return [_Part(operation, readers, writers, not name.startswith(("s_", "v_s_")), decode_dpp(decoder))]


def _byte_of(field: Field | None, byte: int) -> Field:
    """Returns where an instruction finds its own `byte` of a source, after SDWA has selected `field`."""
    low, width = field or _SDWA_FIELDS["DWORD"]
    if 8 * byte >= width:
        raise unsupported(f"byte {byte} of a selection of {width} bits is not modelled")
    return Field(low + 8 * byte, 8)


def _bind(decoder: Decoder, operation: Operation) -> tuple[list[AsmOperand], list[AsmOperand]]:
    """Returns the operand of each result and of each source."""
    slots = (*operation.results, *operation.sources)
    explicit = [slot for slot in slots if slot.place is None]
    # The short encodings can only name VCC as a mask, and may leave it out.
    omits_vcc = len(decoder.instruction.operands) < len(explicit)
    count = sum(not (omits_vcc and slot.type == "mask") for slot in explicit)
    given = iter(decoder.operands(count))
    bound: list[AsmOperand] = []
    for slot in slots:
        place = slot.place or ("vcc" if omits_vcc and slot.type == "mask" else None)
        bound.append(
            next(given) if place is None else bound[0] if place == "dst" else AsmOperand(*NAMED[place])
        )
    return bound[: len(operation.results)], bound[len(operation.results) :]


def _reader(decoder: Decoder, slot: Slot, operand: AsmOperand, field: Field | None) -> Reader:
    if slot.type == "mask":
        return decoder.mask_reader(operand)
    if slot.type == "bit":
        read = decoder.reader(operand)
        return lambda gang: nonzero(read(gang))
    if slot.width == 24 and (field is None or field.width > 24):
        operand, field = replace(operand, sign_extend=slot.type == "i24"), Field(0, 24)
    return decoder.reader(operand, slot.dtype, field)


def _writer(decoder: Decoder, name: str, slot: Slot, operand: AsmOperand, position: int) -> Writer:
    if slot.type == "mask":
        return decoder.mask_writer(operand)
    if slot.type == "bit":
        write = decoder.writer(operand)
        return lambda gang, value, lanes: write(gang, moved(value, lambda bit: bit.astype(np.uint32)), lanes)
    if "dst_sel" in decoder.modifiers or "dst_unused" in decoder.modifiers:
        field = _SDWA_FIELDS[decoder.modifiers.pop("dst_sel", "DWORD")]
        unused = decoder.modifiers.pop("dst_unused", "UNUSED_PRESERVE")
        rest = None if unused == "UNUSED_PRESERVE" else ZERO
        return decoder.field_writer(operand, field, rest, signed=unused == "UNUSED_SEXT")
    if slot.width >= 32:
        return decoder.writer(operand, slot.width)
    clears = operand.first < VGPR or (decoder.chip.cdna and not _KEEPS_OTHER_HALF.match(name))
    field = Field(slot.width * (operand.half or position), slot.width)
    return decoder.field_writer(operand, field, ZERO if clears else None)


def _dual(decoder: Decoder) -> list[_Part]:
    pair, parts = decoder.instruction, []
    decoder.modifiers.clear()
    for instruction in halves_of(pair):
        decoder.instruction = instruction
        decoder.modifiers.update(decoder.instruction.modifiers)
        half = _plain(decoder, decoder.instruction.mnemonic.replace("_dual", ""))
        if not half:
            raise unsupported(f"unknown instruction '{decoder.instruction.mnemonic}'")
        parts += half
    decoder.instruction = pair
    return parts


def _packed(decoder: Decoder, name: str) -> list[_Part]:
    operation = _find(decoder, name.replace("_pk_", "_"))
    if operation is None or any(slot.place for slot in operation.sources):
        return []
    width = operation.results[0].width
    selects = decoder.numbers("op_sel"), decoder.numbers("op_sel_hi", 1)
    negates = decoder.numbers("neg_lo"), decoder.numbers("neg_hi")
    moves = name == "v_pk_mov_b32"
    result, *sources = decoder.operands(3 if moves else 1 + len(operation.sources))
    parts = []
    for half in (0, 1):
        # A packed move takes each half from its own source.
        chosen = [(half, selects[0][half])] if moves else list(enumerate(selects[half][: len(sources)]))
        readers = [
            _element(decoder, slot, replace(sources[index], negate=bool(negates[half][index])), select)
            for slot, (index, select) in zip(operation.sources, chosen)
        ]
        if width == 32:
            writer = decoder.writer(result.dword(half))
        else:
            writer = decoder.field_writer(result, Field(16 * half, 16), None)
        parts.append(_Part(operation, readers, [writer], per_lane=True))
    return parts


def _element(decoder: Decoder, slot: Slot, operand: AsmOperand, index: int) -> Reader:
    if slot.width == 16:
        return decoder.reader(operand, slot.dtype, Field(16 * index, 16))
    if operand.register is not None:
        return decoder.reader(operand.dword(index), slot.dtype)
    if index and operand.constant:
        raise unsupported("the high dword of a packed constant is not modelled; clear its op_sel_hi bit")
    return decoder.reader(operand, slot.dtype)


def _widened_pair(decoder: Decoder, name: str) -> list[_Part]:
    """Decodes the conversion of both bytes in one half of a register, each to an f32 of its own."""
    operation = vector_table(decoder.descriptor.ieee, decoder.chip.fnuz)[name.replace("_pk_", "_")]
    result, source = decoder.operands(2)
    if decoder.chip.cdna:
        select = decoder.modifiers.pop("src0_sel", "DWORD")
        if select.startswith("BYTE"):
            raise unsupported(f"src0_sel must choose a word, and not {select}")
        half = int(select == "WORD_1")
    else:
        half = decoder.numbers("op_sel")[0]
    readers = [decoder.reader(source, "u1", Field(16 * half + 8 * byte, 8)) for byte in (0, 1)]
    return [
        _Part(operation, [read], [decoder.writer(result.dword(index))], per_lane=True)
        for index, read in enumerate(readers)
    ]


def _mixed(decoder: Decoder, name: str) -> list[_Part]:
    half = {"v_fma_mix_f32": None, "v_fma_mixlo_f16": 0, "v_fma_mixhi_f16": 1}[name]
    selects, is_f16 = decoder.numbers("op_sel"), decoder.numbers("op_sel_hi")
    result, *sources = decoder.operands(4)
    types = ["f16" if narrow else "f32" for narrow in is_f16[:3]]
    # The sum is rounded to f32 first, also on its way to f16.
    signature = f"{'f32' if half is None else 'f16'} = {' '.join(types)}"
    operation = define(signature, lambda *sources: floats.fma(*sources).astype(np.float32))
    if decoder.flag("clamp"):
        operation = _clamped(decoder, name, operation)
    readers = [
        decoder.reader(operand, slot.dtype, Field(16 * select, 16) if slot.width == 16 else None)
        for slot, operand, select in zip(operation.sources, sources, selects)
    ]
    write = (
        decoder.writer(result) if half is None else decoder.field_writer(result, Field(16 * half, 16), None)
    )
    return [_Part(operation, readers, [write], per_lane=True)]
