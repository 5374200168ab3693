"""Instructions that move data between the lanes of a wave."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from norm_mlir._simulator.descriptor import bit_field
from norm_mlir._simulator.faults import unsupported
from norm_mlir._simulator.gang import Action, Gang
from norm_mlir._simulator.operands import AsmOperand, Decoder, Field, integer
from norm_mlir._simulator.values import UNWRITTEN, ZERO, Array, Value, moved, selected
from norm_mlir._simulator.waits import Pending, Queue

Shuffle = Callable[[Gang, Value], tuple[Value, Array | None]]
"""Maps a source operand to the value that each lane sees, and to the lanes that write a result."""

_OUT_OF_RANGE, _UNSPECIFIED = -1, -2

# The lane that lane i reads, given the control's argument n.
_DPP: dict[str, Callable[[int, list[int]], int]] = {
    "quad_perm": lambda i, n: i & ~3 | n[i & 3],
    "dpp8": lambda i, n: i & ~7 | n[i & 7],
    "row_shl": lambda i, n: i + n[0] if i % 16 + n[0] < 16 else _OUT_OF_RANGE,
    "row_shr": lambda i, n: i - n[0] if i % 16 >= n[0] else _OUT_OF_RANGE,
    "row_ror": lambda i, n: i & ~15 | (i - n[0]) % 16,
    "row_mirror": lambda i, n: i ^ 15,
    "row_half_mirror": lambda i, n: i ^ 7,
    "row_xmask": lambda i, n: i ^ n[0],
    "row_share": lambda i, n: i & ~15 | n[0],
    "row_newbcast": lambda i, n: i & ~15 | n[0],
    "row_bcast": lambda i, n: (i & ~n[0]) - 1 if i > n[0] else _UNSPECIFIED,
    "wave_shl": lambda i, n: i + 1 if i < 63 else _OUT_OF_RANGE,
    "wave_shr": lambda i, n: i - 1 if i > 0 else _OUT_OF_RANGE,
    "wave_rol": lambda i, n: (i + 1) % 64,
    "wave_ror": lambda i, n: (i - 1) % 64,
}


def _gather(gang: Gang, array: Array, sources: Array) -> Array:
    if array.shape[1] == 1:
        return array
    if len(sources) == 1:
        return np.asarray(array.take(sources[0], axis=1))
    return np.take_along_axis(gang.full(array), sources, axis=1)


def _fetch(
    gang: Gang, value: Value, sources: Array, fallback: Value | None, fetch_inactive: bool = False
) -> tuple[Value, Array | None]:
    """Reads `value` from lanes `sources`. A lane with no valid source gets `fallback`, or does not write."""
    valid, safe = sources != _OUT_OF_RANGE, np.maximum(sources, 0)
    fetched = moved(value, lambda array: _gather(gang, array, safe))
    if gang.active is not None and not fetch_inactive:
        valid = valid & _gather(gang, gang.active, safe)
    if valid.all():
        return fetched, gang.active
    if fallback is None:
        return fetched, valid if gang.active is None else valid & gang.active
    return selected(valid, fetched, moved(fallback, lambda bits: bits.astype(value[0].dtype))), gang.active


def decode_dpp(decoder: Decoder) -> Shuffle | None:
    control = next((name for name in decoder.modifiers if name in _DPP), None)
    if control is None:
        return None
    argument, lane = decoder.numbers(control), np.arange(decoder.descriptor.lanes)[None]
    sources = np.array([[_DPP[control](i, argument) for i in range(lane.size)]])
    rows, banks = decoder.number("row_mask", 15), decoder.number("bank_mask", 15)
    enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(bool)
    # The assembler sets the bit for `bound_ctrl:0` too.
    fallback = ZERO if decoder.flag("bound_ctrl") or control == "dpp8" else None
    fetch_inactive = bool(decoder.number("fi"))
    unspecified = sources == _UNSPECIFIED

    def shuffle(gang: Gang, value: Value) -> tuple[Value, Array | None]:
        fetched, lanes = _fetch(gang, value, sources, fallback, fetch_inactive)
        if unspecified.any():
            fetched = selected(
                unspecified, moved(UNWRITTEN, lambda bits: bits.astype(value[0].dtype)), fetched
            )
        if not enabled.all():
            lanes = enabled if lanes is None else lanes & enabled
        return fetched, lanes

    return shuffle


def _steered(value: Value, *selectors: Value) -> Value:
    """Marks `value` as undefined wherever one of the `selectors` that chose it is undefined."""
    for selector in selectors:
        if selector[1] is not None:
            value = selected(selector[1] != 0, UNWRITTEN, value)
    return value


def _read_first_lane(decoder: Decoder) -> Action:
    result, source = decoder.operands(2)
    read, write = decoder.reader(source), decoder.writer(result)

    def run(gang: Gang) -> None:
        # With every lane off this is lane 0, as on the chip.
        lane = ZERO[0] if gang.active is None else gang.active.argmax(axis=1, keepdims=True)
        write(gang, moved(read(gang), lambda array: _gather(gang, array, lane)), None)

    return run


def _read_lane(decoder: Decoder) -> Action:
    result, source, selector = decoder.operands(3)
    read, select, write = decoder.reader(source), decoder.reader(selector), decoder.writer(result)

    def run(gang: Gang) -> None:
        lane = select(gang)
        fetched = moved(read(gang), lambda array: _gather(gang, array, lane[0] % gang.lanes))
        write(gang, _steered(fetched, lane), None)

    return run


def _write_lane(decoder: Decoder) -> Action:
    result, source, selector = decoder.operands(3)
    read, select, write = decoder.reader(source), decoder.reader(selector), decoder.writer(result)

    def run(gang: Gang) -> None:
        lane = gang.defined(select(gang), "the lane to write") % gang.lanes
        write(gang, read(gang), lane == np.arange(gang.lanes))

    return run


def _permute_in_rows(decoder: Decoder, cross: int) -> Action:
    result, *operands = decoder.operands(4)
    readers, write = [decoder.reader(each) for each in operands], decoder.writer(result)
    fetch_inactive, bound_ctrl = decoder.numbers("op_sel")[:2]
    lane = np.arange(decoder.descriptor.lanes)

    def run(gang: Gang) -> None:
        value, low, high = (read(gang) for read in readers)
        sources = lane & ~15 ^ cross | np.where(lane & 8, high[0], low[0]) >> 4 * (lane & 7) & 15
        fetched, lanes = _fetch(gang, value, sources, ZERO if bound_ctrl else None, bool(fetch_inactive))
        write(gang, _steered(fetched, low, high), lanes)

    return run


def _swap_halves(decoder: Decoder) -> Action:
    result, source = decoder.operands(2)
    read, write = decoder.reader(source), decoder.writer(result)
    # A wave32 has no other half, and skips the instruction.
    if decoder.descriptor.lanes == 32:
        return lambda gang: None
    return lambda gang: write(gang, *_fetch(gang, read(gang), np.arange(64)[None] ^ 32, None, True))


def _swap_rows(decoder: Decoder, distance: int) -> Action:
    operands = decoder.operands(2)
    readers, writers = list(map(decoder.reader, operands)), list(map(decoder.writer, operands))
    fetch_inactive = bool(decoder.number("fi"))
    # The manual does not say what a lane that is off supplies.
    fallback = ZERO if decoder.flag("bound_ctrl") else UNWRITTEN
    lane = np.arange(64)[None]
    upper = lane & distance != 0

    def run(gang: Gang) -> None:
        old = [read(gang) for read in readers]
        for write, kept, other, takes in zip(writers, old, old[::-1], (upper, ~upper)):
            fetched, lanes = _fetch(gang, other, lane ^ distance, fallback, fetch_inactive)
            write(gang, selected(takes, fetched, kept), lanes)

    return run


def _swap_registers(decoder: Decoder, dtype: str) -> Action:
    operands = decoder.operands(2)
    readers = [decoder.reader(each, dtype) for each in operands]
    writers = [
        decoder.writer(each)
        if dtype == "u4"
        else decoder.field_writer(each, Field(16 * (each.half or 0), 16), None)
        for each in operands
    ]

    def run(gang: Gang) -> None:
        for write, value in zip(writers, [read(gang) for read in reversed(readers)]):
            write(gang, value, gang.active)

    return run


def _count_lower_lanes(decoder: Decoder, first_lane: int) -> Action:
    result, *operands = decoder.operands(3)
    (read_mask, read_addend), write = (decoder.reader(each) for each in operands), decoder.writer(result)
    count = (np.arange(decoder.descriptor.lanes)[None] - first_lane).clip(0, 32)
    lower = ((1 << count) - 1).astype(np.uint32)

    def run(gang: Gang) -> None:
        mask, addend = moved(read_mask(gang), lambda bits: bits & lower), read_addend(gang)
        write(gang, _steered((np.bitwise_count(mask[0]) + addend[0], None), mask, addend), gang.active)

    return run


def _swizzle_sources(offset: str, lane: Array) -> Array:
    """Returns the lane that each lane reads, given a number or the assembler's `swizzle(...)` macro."""
    mode, *arguments = re.sub(r'swizzle\(|[)"\s]', "", offset).split(",")
    keep, force, flip = 31, 0, 0
    if mode == "BITMASK_PERM":
        keep, force, flip = (
            sum(16 >> index for index, letter in enumerate(arguments[0]) if letter in letters)
            for letters in ("pi", "1", "i")
        )
    elif mode == "QUAD_PERM":
        return np.asarray(lane & ~3 | np.array([integer(each) for each in arguments])[lane & 3])
    elif mode in ("SWAP", "REVERSE"):
        flip = integer(arguments[0]) - (mode == "REVERSE")
    elif mode == "BROADCAST":
        keep, force = 32 - integer(arguments[0]), integer(arguments[1])
    elif arguments or (pattern := integer(mode)) >= 0xC000:
        raise unsupported(f"unknown swizzle '{offset}'")
    elif pattern & 0x8000:
        return np.asarray(lane & ~3 | pattern >> 2 * (lane & 3) & 3)
    else:
        keep, force, flip = (bit_field(pattern, low, 5) for low in (0, 5, 10))
    return np.asarray((lane & (keep | 32) | force) ^ flip)


def _through_lds(decoder: Decoder, result: AsmOperand, fetch: Callable[[Gang], Value]) -> Action:
    """Makes the action of a permute that uses no LDS memory, but whose result arrives as a load's does."""
    write = decoder.writer(result)
    pending, decoder.overwrites = Pending(decoder.instruction.line, decoder.writes), Queue.LDS

    def run(gang: Gang) -> None:
        write(gang, fetch(gang), gang.active)
        gang.issue(Queue.LDS, pending)

    return run


def _swizzle(decoder: Decoder) -> Action:
    result, source = decoder.operands(2)
    read = decoder.reader(source)
    lane = np.arange(decoder.descriptor.lanes)[None]
    sources = _swizzle_sources(decoder.modifiers.pop("offset", "0"), lane)
    return _through_lds(decoder, result, lambda gang: _fetch(gang, read(gang), sources, ZERO)[0])


def _backward_permute(decoder: Decoder) -> Action:
    result, address, source = decoder.operands(3)
    read_address, read, offset = decoder.reader(address), decoder.reader(source), decoder.number("offset")
    # On gfx10 and gfx11 each half of a wave64 permutes within itself.
    span = 32 if decoder.chip.generation in (10, 11) else decoder.descriptor.lanes
    base = np.arange(decoder.descriptor.lanes) // span * span

    def fetch(gang: Gang) -> Value:
        address = read_address(gang)
        return _steered(_fetch(gang, read(gang), base + (address[0] + offset) // 4 % span, ZERO)[0], address)

    return _through_lds(decoder, result, fetch)


_INSTRUCTIONS: dict[str, Callable[[Decoder], Action]] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_b32": partial(_permute_in_rows, cross=0),
    "v_permlanex16_b32": partial(_permute_in_rows, cross=16),
    "v_permlane64_b32": _swap_halves,
    "v_permlane16_swap_b32": partial(_swap_rows, distance=16),
    "v_permlane32_swap_b32": partial(_swap_rows, distance=32),
    "v_swap_b32": partial(_swap_registers, dtype="u4"),
    "v_swap_b16": partial(_swap_registers, dtype="u2"),
    "v_mbcnt_lo_u32_b32": partial(_count_lower_lanes, first_lane=0),
    "v_mbcnt_hi_u32_b32": partial(_count_lower_lanes, first_lane=32),
    "ds_swizzle_b32": _swizzle,
    "ds_bpermute_b32": _backward_permute,
}


def decode_lanes(decoder: Decoder) -> Action | None:
    decode = _INSTRUCTIONS.get(decoder.instruction.mnemonic)
    return decode(decoder) if decode else None
