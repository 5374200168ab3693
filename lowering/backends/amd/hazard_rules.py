"""The table of instruction sequences for which AMD's chips silently give wrong results.

The rules come from the manuals' tables of wait states, and from what LLVM has fixed since the release that
we use. `docs/amd-hazards.md` gives the source of each. Where the sources differ, the stricter one is here.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from norm_mlir.lowering.backends.amd.assembly import Instruction
from norm_mlir.lowering.backends.amd.dataflow import EXEC, VCC, Effects, Registers, effects_of, halves_of

Select = Callable[[Effects], Registers]
Clash = tuple[Select, Select]
"""Picks registers of a first and of a second instruction. The two clash if they have one in common."""

_CDNA, _CDNA3, _RDNA3, _RDNA3_0 = "gfx9", "gfx9[45]", "gfx11", "gfx110"

_EVERY_VGPR = frozenset(f"{bank}{number}" for bank in "va" for number in range(256))
"""The names of all vector registers, accumulation registers included."""

_TRANSCENDENTAL = "v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
_DPP = r"v_.*(_dpp| quad_perm| row_| wave_| dpp8)"
_VECTOR_MEMORY = "global_|buffer_|flat_|scratch_"
_STORE = f"({_VECTOR_MEMORY})store"
_SCALAR_OFFSET = r"buffer_store.*\], (s\d|ttmp\d|m0|vcc_)"
_PARTIAL_WRITE = (
    r"v_.*dst_sel:(BYTE|WORD)|v_fma_mix(lo|hi)|v_cvt_scalef32_\w*fp4_|v_(?!pk_|fma_mix).*op_sel:\[[\d,]*,1\]"
)
_TO_FP8 = "v_cvt_pk_[fb][pf]8_f32"
_VALU_DRAINED = r"s_waitcnt_depctr (0xfff\b|.*va_vdst\(0\))"
_DRAIN_VALU = "s_waitcnt_depctr 0xfff"

# "v_" matches the matrix instructions too. That is meant: every rule for a VALU instruction holds for them.
_ANY_MFMA, _WMMA = "v_s?mfma", "v_s?wmma"
_PLAIN_VALU = f"(?!{_ANY_MFMA})v_"
_MFMA = r"v_mfma_f32_16x16x(16|32)_?b?f16"
"""The MFMAs whose duration the rules know. The wait states after any other are left to LLVM."""
_VECTOR_ACCESS = f"{_VECTOR_MEMORY}|ds_"
_NARROWS_EXEC = r"v_cmpx|s_and\w*_saveexec|s_(and|xor)\w* exec"
_RESTORES_EXEC = r"s_(or|mov)_b\d+ exec"


@dataclass(frozen=True)
class Dependence:
    """Two instructions that the chip does not keep in order by itself.

    `chips` is a pattern for the start of a chip's name, and the other patterns for that of an instruction.
    """

    chips: str
    first: str
    second: str
    clash: Clash
    unless: Callable[[Effects, Effects], bool] = field(default=lambda first, second: False, kw_only=True)
    """Whether the chip does keep this particular pair in order."""


@dataclass(frozen=True)
class WaitStates(Dependence):
    """A dependence that needs `count` instructions between the two. `s_nop N` counts as N + 1."""

    count: int


@dataclass(frozen=True)
class Separator(Dependence):
    """A dependence that needs a particular kind of instruction between the two."""

    ended_by: str
    repair: str
    """An instruction that `ended_by` matches, or nothing if adding one would change the program."""
    rewrite: Callable[[Instruction], list[str] | None] = lambda _: None
    """Returns instructions that do the work of the second without the hazard, if there are any."""
    valu_limit: int | None = None
    """More VALU instructions than this between them serve as well."""
    is_memory_wait: bool = False
    """Whether this is about a wait counter, which the simulator follows exactly as it runs."""
    advice: str = ""
    """What is wrong and what to do, if there is no repair. `{}` stands for the line of the first."""


@dataclass(frozen=True)
class Forbidden:
    """An instruction that gives wrong results by itself."""

    chips: str
    pattern: str
    reason: str
    feature: str = ""
    """An LLVM target feature without which it is never selected."""
    only_if: Callable[[Effects], bool] = lambda _: True
    """A condition on its registers, which a pattern cannot state."""


def _vgprs_written(effects: Effects) -> Registers:
    return effects.writes & _EVERY_VGPR


def _sgprs_written(effects: Effects) -> Registers:
    return effects.writes - _EVERY_VGPR - EXEC


def _wide_data(store: Effects) -> Registers:
    """Returns the data registers of a store of more than 8 bytes, which the chip reads late."""
    position = 0 if store.instruction.mnemonic.startswith("buffer") else 1
    data = frozenset().union(*store.operands[position : position + 1])
    return data if len(data) > 2 else frozenset()


def _unguarded_sources(pair: Effects) -> Registers:
    """Returns a VOPD pair's VGPRs that share a source slot and a parity. Only one may be waited for."""
    halves = map(effects_of, halves_of(pair.instruction))
    # The literal of `fmamk` is written between its two slots.
    sources = [half.operands[1 :: 1 + ("fmamk" in half.instruction.mnemonic)] for half in halves]
    slots = (frozenset().union(*slot) & _EVERY_VGPR for slot in zip(*sources))
    return frozenset().union(*(both for both in slots if len(both) > len({int(r[1:]) % 2 for r in both})))


def _factors(product: Effects) -> Registers:
    """Returns the registers of a matrix instruction's A and B."""
    return frozenset().union(*product.operands[1:3])


def _addend(product: Effects) -> Registers:
    """Returns the registers of a matrix instruction's C."""
    return frozenset().union(*product.operands[3:4])


def _same_accumulator(first: Effects, second: Effects) -> bool:
    return first.writes == _addend(second)


def _same_chain(first: Effects, second: Effects) -> bool:
    return _same_accumulator(first, second) and first.instruction.mnemonic == second.instruction.mnemonic


def _overwrites_a_source(product: Effects) -> bool:
    """Returns whether D overlaps A or B, or overlaps C without being C."""
    shifted = frozenset() if _same_accumulator(product, product) else _addend(product)
    return bool(product.writes & (_factors(product) | shifted))


_reads, _writes = operator.attrgetter("reads"), operator.attrgetter("writes")

_VGPR_READ: Clash = _vgprs_written, _reads
_SGPR_READ: Clash = _sgprs_written, _reads
_VGPR_TOUCHED: Clash = _vgprs_written, lambda second: second.reads | second.writes
_LANE_SELECTED: Clash = _sgprs_written, lambda second: frozenset().union(*second.operands[2:])
_EXEC_WRITTEN: Clash = _writes, lambda _: EXEC
_DATA_OVERWRITTEN: Clash = _wide_data, _writes
_FACTOR_READ: Clash = _writes, _factors
_ADDEND_READ: Clash = _writes, _addend
_ADDEND_OVERWRITTEN: Clash = _addend, _writes
_ALWAYS: Clash = (lambda _: EXEC, lambda _: EXEC)


def _unpaired(pair: Instruction) -> list[str] | None:
    """Issues a VOPD pair as two instructions, in an order in which each still reads the old values."""
    for first, second in itertools.permutations(map(effects_of, halves_of(pair))):
        if not first.writes & second.reads:
            texts = (half.instruction.text.replace("v_dual_", "v_") for half in (first, second))
            return [text + ", vcc_lo" * text.startswith("v_cndmask") for text in texts]
    return None


def _mfma_rules(
    chip: str,
    forwards: Callable[[Effects, Effects], bool],
    *,
    addend: int,
    result: int,
    valu_overwrite: int,
    load_overwrite: int,
) -> tuple[WaitStates, ...]:
    """Returns one chip's wait states before and after an MFMA.

    They are those before its result is used as a C that the chip does not forward, before any other use of
    its result, and before a VALU instruction or a load overwrites its C.
    """
    return (
        WaitStates(chip, _PLAIN_VALU, _ANY_MFMA, _VGPR_READ, 2),
        WaitStates(chip, "v_dot", _ANY_MFMA, _VGPR_TOUCHED, 3),
        WaitStates(chip, _PLAIN_VALU, _ANY_MFMA, _EXEC_WRITTEN, 4),
        WaitStates(chip, _MFMA, _ANY_MFMA, _ADDEND_READ, addend, unless=forwards),
        WaitStates(chip, _MFMA, _ANY_MFMA, _FACTOR_READ, result),
        WaitStates(chip, _MFMA, f"{_PLAIN_VALU}|{_VECTOR_ACCESS}", _VGPR_TOUCHED, result),
        WaitStates(chip, _MFMA, _PLAIN_VALU, _ADDEND_OVERWRITTEN, valu_overwrite),
        WaitStates(chip, _MFMA, _VECTOR_ACCESS, _ADDEND_OVERWRITTEN, load_overwrite),
    )


DEPENDENCES: tuple[WaitStates | Separator, ...] = (
    *_mfma_rules("gfx90a", _same_accumulator, addend=8, result=11, valu_overwrite=11, load_overwrite=7),
    *_mfma_rules("gfx942", _same_chain, addend=5, result=7, valu_overwrite=3, load_overwrite=3),
    *_mfma_rules("gfx950", _same_chain, addend=6, result=8, valu_overwrite=3, load_overwrite=3),
    Separator("gfx1[12]", _WMMA, _WMMA, _FACTOR_READ, ended_by="v_", repair="v_nop"),
    Separator(
        "gfx",
        _NARROWS_EXEC,
        rf"{_ANY_MFMA}|{_WMMA}|ds_read_\w+_tr_",
        _ALWAYS,
        _RESTORES_EXEC,
        repair="",
        advice="it needs every lane on, and line {} may switch some off; "
        "branch on a scalar, or keep it out of the branch",
    ),
    WaitStates(_CDNA, "v_", _DPP, _VGPR_READ, 2),
    WaitStates(_CDNA, "v_", _DPP, _EXEC_WRITTEN, 5),
    WaitStates(_CDNA, "v_", "v_div_fmas", (_writes, lambda _: VCC), 4),
    WaitStates(_CDNA, "v_", "v_(read|write)lane", _LANE_SELECTED, 4),
    WaitStates(_CDNA, "v_", _VECTOR_MEMORY, _SGPR_READ, 5),
    WaitStates(_CDNA, f"(?!{_SCALAR_OFFSET}){_STORE}", "v_", _DATA_OVERWRITTEN, 1),
    WaitStates(_CDNA3, f"(?!{_SCALAR_OFFSET}){_STORE}", "v_", _DATA_OVERWRITTEN, 2),
    WaitStates(_CDNA3, _SCALAR_OFFSET, "v_", _DATA_OVERWRITTEN, 1),
    WaitStates(_CDNA3, "v_", "v_", _SGPR_READ, 2),
    WaitStates(_CDNA3, "v_", "v_read(first)?lane", _VGPR_READ, 1),
    WaitStates(_CDNA3, "v_", "v_(read|readfirst|write)lane", _EXEC_WRITTEN, 4),
    WaitStates(_CDNA3, "v_", "v_permlane", _VGPR_READ, 2),
    WaitStates(_CDNA3, _TRANSCENDENTAL, f"(?!{_TRANSCENDENTAL})v_", _VGPR_READ, 1),
    WaitStates(_CDNA3, _PARTIAL_WRITE, "v_", _VGPR_TOUCHED, 1),
    WaitStates(_CDNA3, _TO_FP8, _TO_FP8, (_writes, _writes), 1),
    WaitStates("gfx908", "v_", "v_accvgpr_write", _VGPR_READ, 2),
    WaitStates("gfx908", "v_", "v_accvgpr_write", _EXEC_WRITTEN, 4),
    WaitStates("gfx908", "v_accvgpr_write", "v_accvgpr_read", _VGPR_READ, 3),
    Separator(
        _RDNA3_0,
        _TRANSCENDENTAL,
        "v_",
        _VGPR_READ,
        ended_by=f"{_VALU_DRAINED}|{_VECTOR_ACCESS}",
        repair=_DRAIN_VALU,
        valu_limit=5,
    ),
    Separator(
        _RDNA3, "v_", "v_dual_", (_writes, _unguarded_sources), _VALU_DRAINED, _DRAIN_VALU, rewrite=_unpaired
    ),
    Separator("gfx1[12]", "v_cmp", "v_permlane", _EXEC_WRITTEN, "v_(?!nop)", repair="v_mov_b32_e32 v0, v0"),
    *(
        Separator(chips, "ds_(write|store)", barrier, _ALWAYS, done, wait, is_memory_wait=True)
        for chips, barrier, done, wait in (
            ("gfx(9|1[01])", "s_barrier", r"s_waitcnt (.*lgkmcnt\(0\)|0$)", "s_waitcnt lgkmcnt(0)"),
            ("gfx12", "s_barrier_signal", r"s_wait_\w*dscnt (0|0x(0|\w*00))$", "s_wait_dscnt 0x0"),
        )
    ),
)

FORBIDDEN = (
    Forbidden(
        "gfx950",
        r"v_pk_(add|mul)_f32 .*op_sel:\[0,1|v_pk_fma_f32 .*op_sel:\[\d,(1|\d,1)",
        "packed f32 arithmetic with this op_sel can lose its low half",
        feature="packed-fp32-ops",
    ),
    Forbidden(
        "gfx", rf"(?=v_subb?rev\w*_[iu]\d){_DPP}", "DPP moves the second source of a reversed subtraction"
    ),
    Forbidden("gfx(9|10)", rf"(?=v_[la]sh[lr]rev){_DPP}", "DPP moves the second source of a reversed shift"),
    Forbidden(
        "gfx1[12]",
        "v_wmma",
        "its result overwrites a source that it still reads",
        only_if=_overwrites_a_source,
    ),
)
