"""Decodes branches, waits, barriers, and the instructions that change nothing that is modelled."""

import re

import numpy as np

from norm_mlir._simulator.descriptor import bit_field
from norm_mlir._simulator.faults import FaultKind, Trap, unsupported
from norm_mlir._simulator.gang import Action, Gang, State
from norm_mlir._simulator.operands import AsmOperand, Decoder, integer
from norm_mlir._simulator.registers import EXEC, SCC, VCC
from norm_mlir._simulator.values import nonzero
from norm_mlir._simulator.waits import Pending, Queue

# Scheduling hints, cache control, and waits for what no register depends on.
_NO_EFFECT = {
    *("s_nop", "v_nop", "s_sleep", "s_setprio", "s_clause", "s_delay_alu"),
    *("s_set_inst_prefetch_distance", "s_inst_prefetch", "s_waitcnt_depctr", "s_wait_alu"),
    *("s_waitcnt_vscnt", "s_waitcnt_expcnt", "s_wait_storecnt", "s_wait_expcnt"),
    *("s_wait_samplecnt", "s_wait_bvhcnt", "s_dcache_inv", "global_wb", "global_wbinv"),
    *("buffer_gl0_inv", "buffer_gl1_inv", "buffer_inv", "buffer_invl2"),
    *("buffer_wbinvl1", "buffer_wbinvl1_vol"),
}
# Cache control that takes a place in the count of loads.
_COUNTED = {"global_inv", "buffer_wbl2"}

_BRANCHES = {
    "s_cbranch_scc0": (SCC, False),
    "s_cbranch_scc1": (SCC, True),
    "s_cbranch_vccz": (VCC, False),
    "s_cbranch_vccnz": (VCC, True),
    "s_cbranch_execz": (EXEC, False),
    "s_cbranch_execnz": (EXEC, True),
}
_COUNTERS = {
    "vmcnt": [Queue.VECTOR],
    "lgkmcnt": [Queue.LDS, Queue.SCALAR],
    "loadcnt": [Queue.VECTOR],
    "dscnt": [Queue.LDS],
    "kmcnt": [Queue.SCALAR],
    "storecnt": [],
    "expcnt": [],
}


def decode_control(decoder: Decoder) -> Action | None:
    name, text = decoder.instruction.mnemonic, decoder.instruction.text
    if name in _NO_EFFECT or text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)":
        decoder.modifiers.clear()
        return lambda gang: None
    if name in _COUNTED:
        decoder.modifiers.clear()
        return lambda gang: gang.issue(Queue.VECTOR, Pending(line=0))
    if re.fullmatch(r"s_waitcnt(_\w+cnt)?|s_wait_(\w+cnt|idle)", name):
        return _wait(decoder)
    if name == "s_branch" or name in _BRANCHES:
        return _branch(decoder)
    if name in ("s_denorm_mode", "s_setreg_imm32_b32"):
        return _set_denormals(decoder)
    if name in ("s_barrier_signal", "s_barrier_wait") and decoder.texts(1) != ("-1",):
        raise unsupported("only the workgroup's barrier, -1, is modelled")
    actions = {
        "s_barrier": _barrier,
        "s_barrier_signal": _signal,
        "s_barrier_wait": _arrive,
        "s_endpgm": _end,
    }
    decoder.ends_block = name in actions
    return actions.get(name)


def _wait_counts(decoder: Decoder) -> dict[str, int]:
    name, _, arguments = decoder.instruction.text.partition(" ")
    if named := re.findall(r"(\w+cnt)(?:_sat)?\(([^)]*)\)", arguments):
        return {counter: integer(count) for counter, count in named}
    counters = re.findall(r"[a-z]+cnt", name.removeprefix("s_waitcnt"))
    word = arguments.removeprefix("null, ")
    if len(counters) == 2:
        return {counters[0]: bit_field(integer(word), 8, 6), counters[1]: bit_field(integer(word), 0, 6)}
    if name == "s_wait_idle":
        return dict.fromkeys(_COUNTERS, 0)
    if counters:
        return {counters[0]: integer(word)}
    packed = integer(word)
    if decoder.chip.generation < 11:
        others = bit_field(packed, 8, 4 if decoder.chip.cdna else 6)
        return {"vmcnt": bit_field(packed, 14, 2) << 4 | packed & 15, "lgkmcnt": others}
    return {"vmcnt": bit_field(packed, 10, 6), "lgkmcnt": bit_field(packed, 4, 6)}


def _wait(decoder: Decoder) -> Action:
    counts = _wait_counts(decoder)
    decoder.modifiers.clear()
    limits = [(queue, count) for counter, count in counts.items() for queue in _COUNTERS[counter]]

    def run(gang: Gang) -> None:
        for queue, count in limits:
            gang.waits = gang.waits.wait(queue, count)

    return run


def _branch(decoder: Decoder) -> Action:
    decoder.ends_block, (decoder.target,) = True, decoder.texts(1)
    if decoder.instruction.mnemonic == "s_branch":
        return lambda gang: np.ones((1, 1), bool)
    register, if_set = _BRANCHES[decoder.instruction.mnemonic]
    read = decoder.reader(
        AsmOperand(register), "u4" if register == SCC else f"u{decoder.descriptor.lanes // 8}"
    )
    return lambda gang: np.asarray(gang.defined(nonzero(read(gang)), "the branch") == if_set)


def _set_denormals(decoder: Decoder) -> Action:
    """Decodes a write of the denormal mode, which LLVM changes around an f32 division."""
    *register, value = decoder.instruction.operands
    match = re.fullmatch(r"hwreg\(HW_REG_(?:WAVE_)?MODE, ?([46]), ?2\)", register[0]) if register else None
    if register and not match:
        raise unsupported(f"only the denormal fields of MODE can be set, and not {register[0]}")
    low, mask = (int(match[1]) - 4, 0b11) if match else (0, 0b1111)
    bits = (integer(value) & mask) << low

    def run(gang: Gang) -> None:
        gang.denormals = gang.denormals & ~(mask << low) | bits

    return run


def _check_not_signalled(gang: Gang) -> None:
    if gang.clock.signalled > gang.clock.passed:
        raise Trap(FaultKind.BARRIER, "this wave has signalled the barrier and has not waited for it")


def _signal(gang: Gang) -> None:
    _check_not_signalled(gang)
    gang.waits.check_barrier()
    gang.clock = gang.clock._replace(signalled=gang.clock.signalled + 1)


def _arrive(gang: Gang) -> None:
    if gang.clock.signalled == gang.clock.passed:
        raise Trap(FaultKind.BARRIER, "this wave waits for a barrier that it has not signalled")
    gang.state = State.AT_BARRIER


def _barrier(gang: Gang) -> None:
    _signal(gang)
    _arrive(gang)


def _end(gang: Gang) -> None:
    _check_not_signalled(gang)
    gang.state = State.ENDED
