"""The registers that each AMDGCN instruction reads and writes, and the instructions that can run before it.

This works from the text and from the ISA's naming rules, so it also serves instructions that the simulator
cannot execute, such as spills.
"""

import functools
import re
from typing import NamedTuple

from norm_mlir.lowering.backends.amd.assembly import Instruction, Listing, parse_instruction

Registers = frozenset[str]
"""Whole 32-bit registers by name, such as `v3`, `s20` and `vcc_lo`."""

VCC, EXEC = frozenset(("vcc_lo", "vcc_hi")), frozenset(("exec_lo", "exec_hi"))

_REGISTER = re.compile(r"\b(?:(v|s|a|ttmp)(?:(\d+)|\[(\d{1,3})(?::(\d{1,3}))?\])|(vcc|exec)(_lo|_hi)?\b)")
_NO_RESULT = re.compile(
    r"\w+_store|ds_write|v_nop|s_(cmp|bitcmp|c?branch|set|wait|nop|barrier|sendmsg$|clause|delay|denorm|endpgm)"
)
_TWO_RESULTS = re.compile(r"v_\w+_co_|v_div_scale|v_mad_[iu]64|v_\w*swap")
_READS_RESULT = re.compile(r"v_\w*(mac_|swap|writelane|permlane)|s_(addk|mulk|cmov|bitset|fmac)")


class Effects(NamedTuple):
    instruction: Instruction
    operands: tuple[Registers, ...]
    reads: Registers
    writes: Registers


@functools.lru_cache(4096)
def _registers_in(operand: str) -> Registers:
    if not (match := _REGISTER.search(operand)):
        return frozenset()
    bank, single, first, last, named, half = match.groups()
    if named:
        return frozenset(named + each for each in ([half] if half else ["_lo", "_hi"]))
    return frozenset(f"{bank}{n}" for n in range(int(single or first), int(single or last or first) + 1))


def halves_of(pair: Instruction) -> list[Instruction]:
    """Splits a VOPD pair into its two instructions."""
    return [parse_instruction(pair.line, text.strip()) for text in pair.text.split("::")]


def effects_of(instruction: Instruction) -> Effects:
    if "::" in instruction.text:
        x, y, *_ = map(effects_of, halves_of(instruction))
        return Effects(instruction, (*x.operands, *y.operands), x.reads | y.reads, x.writes | y.writes)
    name, operands = instruction.mnemonic, tuple(map(_registers_in, instruction.operands))
    # The short encodings may leave VCC out.
    omits_vcc = name.startswith("v_cmp") and len(operands) == 2
    results = 0 if omits_vcc or _NO_RESULT.match(name) else 2 if _TWO_RESULTS.match(name) else 1
    writes = frozenset().union(*operands[:results])
    reads = frozenset().union(*operands[0 if _READS_RESULT.match(name) else results :])
    if name.startswith("v_cmpx") or "saveexec" in name:
        writes |= EXEC
    elif omits_vcc:
        writes |= VCC
    if name.startswith(("v_div_fmas", "s_cbranch_vcc")) or ("cndmask" in name and len(operands) == 3):
        reads |= VCC
    return Effects(instruction, operands, reads, writes)


def predecessors(listing: Listing) -> list[list[int]]:
    """Returns, for each instruction, the indices of those that can run just before it."""
    found: list[list[int]] = [[] for _ in range(len(listing.instructions) + 1)]
    for index, instruction in enumerate(listing.instructions):
        if instruction.mnemonic not in ("s_branch", "s_endpgm"):
            found[index + 1].append(index)
        if instruction.mnemonic.startswith(("s_branch", "s_cbranch")):
            for label in listing.labels.keys() & instruction.operands:
                found[listing.labels[label]].append(index)
    return found


def successors(earlier: list[list[int]]) -> list[list[int]]:
    """Inverts the result of `predecessors`."""
    found: list[list[int]] = [[] for _ in earlier]
    for index, befores in enumerate(earlier):
        for before in befores:
            found[before].append(index)
    return found
