"""Decodes the matrix instructions: MFMA, WMMA, and the LDS read that transposes an operand for them.

An MFMA or a WMMA computes D = A B + C once for each wave, and each matrix is spread over the wave's lanes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from norm_mlir._simulator import floats
from norm_mlir._simulator.accesses import Lanes
from norm_mlir._simulator.faults import FaultKind, trap_where, unsupported
from norm_mlir._simulator.gang import Action, Gang
from norm_mlir._simulator.operands import AsmOperand, Decoder, Reader, Writer
from norm_mlir._simulator.registers import VGPR
from norm_mlir._simulator.values import Array, Value, if_any, moved, raw, undefined_bits
from norm_mlir._simulator.waits import Pending, Queue

_SIDE = 16
"""The rows and the columns of C and D."""

_PRODUCT = re.compile(r"v_(?:mfma|wmma)_f32_16x16x(16|32)_?(b?f16)(?:_1k)?")

_Place = Callable[[Array, Array], tuple[Array, Array]]
"""Maps an element's two indices to its lane, and to its position among the elements that the lane holds."""


@dataclass(frozen=True)
class Layout:
    """Where an instruction keeps each element of its matrices."""

    lanes: int
    depth: int
    """K, the number of products in each sum."""
    factor: _Place
    """The place of A[i, k], which is also that of B[k, i]."""
    accumulator: _Place
    """The place of C[i, j] and of D[i, j]."""
    copies: int = 1
    """How many times the wave holds A and B. Each copy is 16 lanes above the last."""

    @property
    def factor_registers(self) -> int:
        return _SIDE * self.depth * self.copies // (2 * self.lanes)

    @property
    def accumulator_registers(self) -> int:
        return _SIDE * _SIDE // self.lanes


def _mfma(depth: int) -> Layout:
    run = depth // 4
    return Layout(64, depth, lambda i, k: (k // run * 16 + i, k % run), lambda i, j: (i // 4 * 16 + j, i % 4))


LAYOUTS = {
    (9, 16): _mfma(16),
    (9, 32): _mfma(32),
    (11, 16): Layout(32, 16, lambda i, k: (i, k), lambda i, j: (i % 2 * 16 + j, i // 2), copies=2),
    (12, 16): Layout(
        32,
        16,
        lambda i, k: (k // 4 % 2 * 16 + i, k // 8 * 4 + k % 4),
        lambda i, j: (i // 8 * 16 + j, i % 8),
    ),
}
"""The layout for each generation of chip and each K."""


@cache
def _positions(layout: Layout) -> tuple[Array, Array, Array]:
    """Returns three tables of indices into a wave's registers, taken as one flat array.

    They are the 16-bit half that holds each A[i, k], the dword that holds each C[i, j], and the inverse of
    that: the element of D for each register and lane.
    """
    lane, item = layout.factor(*np.indices((_SIDE, layout.depth)))
    halves = (item // 2 * layout.lanes + lane) * 2 + item % 2
    lane, item = layout.accumulator(*np.indices((_SIDE, _SIDE)))
    dwords = item * layout.lanes + lane
    return halves, dwords, np.argsort(dwords, axis=None).reshape(-1, layout.lanes)


@cache
def _numbers(element: str, flushes: bool) -> Array:
    """Returns the float64 value of each 16-bit pattern. Looking one up is faster than NumPy's conversion."""
    dtype = np.float16 if element == "f16" else ml_dtypes.bfloat16
    patterns = np.arange(1 << 16, dtype=np.uint16)
    if flushes:
        exponent = 0x7C00 if element == "f16" else 0x7F80
        patterns = np.where(patterns & exponent, patterns, patterns & 0x8000)
    with np.errstate(invalid="ignore"):
        return patterns.view(dtype).astype(np.float64)


def decode_matrix(decoder: Decoder) -> Action | None:
    if decoder.instruction.mnemonic == "ds_read_b64_tr_b16":
        return _transposing_read(decoder)
    match = _PRODUCT.fullmatch(decoder.instruction.mnemonic)
    # gfx908's MFMA has other wait states, which the hazard check does not know.
    if match is None or decoder.chip.cdna == 1:
        return None
    layout = LAYOUTS[decoder.chip.generation, int(match[1])]
    if layout.lanes != decoder.descriptor.lanes:
        raise unsupported(f"this instruction is modelled only for waves of {layout.lanes} lanes")
    return _product(decoder, layout, match[2])


def _product(decoder: Decoder, layout: Layout, element: str) -> Action:
    d, a, b, c = decoder.operands(4)
    read_a, read_b = (_tuple_reader(decoder, each, layout.factor_registers) for each in (a, b))
    read_c = _tuple_reader(decoder, c, layout.accumulator_registers, may_be_constant=True)
    writers = _tuple_writers(decoder, d, layout.accumulator_registers)
    flushes = decoder.chip.cdna == 2
    numbers, (_, dwords, elements) = _numbers(element, flushes), _positions(layout)

    def to_matrix(registers: Array) -> Array:
        return np.asarray(registers.take(dwords, axis=1))

    def run(gang: Gang) -> None:
        _require_every_lane(gang, "a matrix instruction would read and overwrite it all the same")
        rows, undefined_rows = _factor(read_a(gang), layout, "A")
        columns, undefined_columns = _factor(read_b(gang), layout, "B")
        bits, undefined = moved(read_c(gang), to_matrix)
        addend = floats.flushed(bits.view(np.float32)) if flushes else bits.view(np.float32)
        total = (numbers.take(rows) @ numbers.take(columns).mT + addend).astype(np.float32)
        spoilt = np.zeros((1, _SIDE, _SIDE), bool) if undefined is None else undefined != 0
        if undefined_rows is not None:
            spoilt = spoilt | undefined_rows[:, :, None]
        if undefined_columns is not None:
            spoilt = spoilt | undefined_columns[:, None, :]
        result = raw(floats.flushed(total) if flushes else total), _mask(spoilt)
        _write_tuple(gang, writers, moved(result, lambda d: d.reshape(len(d), -1).take(elements, axis=1)))

    return run


def _factor(registers: Value, layout: Layout, name: str) -> Value:
    """Returns the bits of A, or of B transposed, and whether each row has an undefined bit."""
    halves, (bits, undefined) = _positions(layout)[0], registers
    if layout.copies > 1:
        # The axes are wave, register, copy and lane.
        copies, masks = moved(registers, lambda array: array.reshape(len(array), -1, layout.copies, _SIDE))
        differences = copies ^ copies[:, :, :1]
        if masks is not None:
            either = np.bitwise_or.reduce(masks, axis=2, keepdims=True)
            differences, undefined = differences & ~either, (masks | either).reshape(len(masks), -1)
        if differences.any():
            detail = f"its part of {name} must equal that of the lane {_SIDE} below it"
            trap_where(differences.any(axis=1).reshape(-1, layout.lanes), FaultKind.MATRIX, detail)
    rows, masks = moved((bits, undefined), lambda array: array.view(np.uint16).take(halves, axis=1))
    return rows, None if masks is None else np.asarray(masks.any(axis=2))


def _mask(spoilt: Array) -> Array | None:
    return -spoilt.astype(np.uint32) if spoilt.any() else None


def _transposing_read(decoder: Decoder) -> Action:
    """Decodes `ds_read_b64_tr_b16`.

    Each lane reads four 16-bit elements at its own address. In each group of 16 lanes these make a matrix of
    4 rows and 16 columns, with four lanes to a row. Lane n of the group gets column n.
    """
    result, address = decoder.operands(2)
    read_address, offset = decoder.reader(address), decoder.number("offset")
    writers = _tuple_writers(decoder, result, 2)
    pending, decoder.overwrites = Pending(decoder.instruction.line, decoder.writes), Queue.LDS

    def transposed(data: Array) -> Array:
        columns = np.ascontiguousarray(data.view(np.uint16).reshape(-1, 4, _SIDE).mT)
        return np.ascontiguousarray(columns.view(np.uint32).reshape(-1, decoder.descriptor.lanes, 2).mT)

    def run(gang: Gang) -> None:
        _require_every_lane(gang, "a transposing read needs every lane on")
        addresses = (gang.defined(read_address(gang), "the address").astype(np.int64) + offset) & 0xFFFFFFFF
        detail = "the address of a transposing read must be a multiple of 8"
        trap_where(addresses % 8 != 0, FaultKind.MISALIGNED, detail)
        with Lanes(gang, None) as lanes:
            waves = lanes.flatten(gang.waves[:, None])
            loaded = gang.lds.load(waves, lanes.flatten(addresses), 8, gang.clock)
        _write_tuple(gang, writers, moved(loaded, transposed))
        gang.issue(Queue.LDS, pending)

    return run


def _require_every_lane(gang: Gang, reason: str) -> None:
    if gang.active is not None:
        trap_where(~gang.active, FaultKind.MATRIX, f"this lane is off, and {reason}")


def _dwords(operand: AsmOperand, count: int) -> list[AsmOperand]:
    if operand.first < VGPR or operand != AsmOperand(operand.first, count):
        raise unsupported(f"expected {count} vector registers with no modifier")
    return [operand.dword(index) for index in range(count)]


def _tuple_reader(decoder: Decoder, operand: AsmOperand, count: int, may_be_constant: bool = False) -> Reader:
    """Returns a reader of `count` registers. A wave's row holds every lane of one, then of the next."""
    is_constant = may_be_constant and operand == AsmOperand(constant=operand.constant)
    readers = [
        decoder.reader(each) for each in ([operand] * count if is_constant else _dwords(operand, count))
    ]

    def side_by_side(arrays: list[Array]) -> Array:
        joined = np.empty((max(map(len, arrays)), count, decoder.descriptor.lanes), np.uint32)
        for index, array in enumerate(arrays):
            joined[:, index] = array
        return joined.reshape(len(joined), -1)

    def read(gang: Gang) -> Value:
        values = [each(gang) for each in readers]
        bits = side_by_side([bits for bits, _ in values])
        if all(undefined is None for _, undefined in values):
            return bits, None
        return bits, side_by_side(list(map(undefined_bits, values)))

    return read


def _tuple_writers(decoder: Decoder, operand: AsmOperand, count: int) -> list[Writer]:
    return [decoder.writer(each) for each in _dwords(operand, count)]


def _write_tuple(gang: Gang, writers: list[Writer], value: Value) -> None:
    """Writes every lane from `value`, whose axes are wave, register and lane."""
    bits, undefined = value
    for index, write in enumerate(writers):
        write(gang, (bits[:, index], None if undefined is None else if_any(undefined[:, index])), None)
