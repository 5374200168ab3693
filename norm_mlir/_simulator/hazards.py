"""The dependencies that CDNA does not interlock: other instructions, or `s_nop`, must lie in between.

These come from the manuals' table of software-inserted wait states, and are checked on every path.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from norm_mlir._simulator.descriptor import Chip
from norm_mlir._simulator.faults import FaultKind, SimulatorFault
from norm_mlir._simulator.registers import EXEC, VCC, VGPR, first_register, halves, register_name
from norm_mlir._simulator.step import Step

_SGPRS = halves(0, 0, 32 * EXEC)
_VGPRS = -1 << 2 * VGPR
_TRANSCENDENTAL = "v_(exp|log|rcp|rsq|sqrt)_"
_DPP = r"v_.*(_dpp| quad_perm| row_| wave_)"
# A carry or a select mask is forwarded, unlike an SGPR that is read as a number.
_NO_MASK = r"v_(?!cndmask|addc|subb|div_fmas)"


class _Hazard(NamedTuple):
    first: str
    second: str
    """Patterns for the start of the two instructions."""
    shared: Callable[[Step, Step], int]
    wait_states: int


def _through(registers: int) -> Callable[[Step, Step], int]:
    return lambda first, second: first.writes & second.reads & registers


def _overwrites_wide_store(first: Step, second: Step) -> int:
    return first.stores & second.writes if first.stores.bit_count() > 4 else 0


_EVERY_CDNA = [
    _Hazard("v_", _DPP, _through(_VGPRS), 2),
    _Hazard("v_", _DPP, lambda first, second: first.writes & halves(EXEC, 0, 64), 5),
    _Hazard("v_", "v_div_fmas", _through(halves(VCC, 0, 64)), 4),
    _Hazard("v_", r"v_readlane|v_writelane\S* \S+, [-\d]", _through(_SGPRS), 4),
    _Hazard("v_", "global_|buffer_", _through(_SGPRS), 5),
    _Hazard("global_store", "v_", _overwrites_wide_store, 1),
]
_SINCE_CDNA3 = [
    _Hazard("v_", _NO_MASK, _through(_SGPRS), 2),
    _Hazard("v_", "v_read(first)?lane", _through(_VGPRS), 1),
    _Hazard("v_", "v_permlane", _through(_VGPRS), 2),
    _Hazard(_TRANSCENDENTAL, f"(?!{_TRANSCENDENTAL})v_", _through(_VGPRS), 1),
    _Hazard("v_.*dst_sel:(BYTE_[123]|WORD_1)", "v_", _through(_VGPRS), 1),
    _Hazard("global_store", "v_", _overwrites_wide_store, 2),
]


def check_hazards(kernel: str, steps: list[Step], chip: Chip) -> None:
    if not chip.cdna:
        return
    predecessors: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.instruction.mnemonic not in ("s_branch", "s_endpgm"):
            predecessors[index + 1].append(index)
        if step.target is not None:
            predecessors[step.target].append(index)

    def recent(index: int, between: int, limit: int) -> Iterator[tuple[Step, int]]:
        for before in predecessors[index] if between < limit else ():
            yield steps[before], between
            yield from recent(before, between + steps[before].wait_states, limit)

    for hazard in _EVERY_CDNA + _SINCE_CDNA3 if chip.cdna >= 3 else _EVERY_CDNA:
        is_first, is_second = re.compile(hazard.first).match, re.compile(hazard.second).match
        for index, second in enumerate(steps):
            if not is_second(second.instruction.text):
                continue
            for first, between in recent(index, 0, hazard.wait_states):
                if (shared := hazard.shared(first, second)) and is_first(first.instruction.text):
                    detail = (
                        f"{register_name(first_register(shared))} needs {hazard.wait_states} wait states "
                        f"after line {first.instruction.line}, and has {between}; "
                        f"add s_nop {hazard.wait_states - between - 1}"
                    )
                    line, text = second.instruction.line, second.instruction.text
                    raise SimulatorFault(FaultKind.HAZARD, detail, kernel, line, text)
