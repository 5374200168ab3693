"""Runs the waves of a launch: a batch of workgroups at a time, in as few gangs as their branches allow."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from norm_mlir._simulator.dispatch import Dispatch
from norm_mlir._simulator.faults import FaultKind, SimulatorFault, Trap
from norm_mlir._simulator.gang import Gang, State
from norm_mlir._simulator.operands import Decoder
from norm_mlir._simulator.program import Code
from norm_mlir._simulator.registers import EXEC, halves, register_name

# Enough to hide NumPy's cost for each call, and few enough for the registers in use to stay in cache.
_LANES_IN_A_BATCH = 16384
_EXEC_HALVES = halves(EXEC, 0, 64)


@dataclass(frozen=True)
class Counts:
    """Totals over every wave. `Counts()` is zero, so `sum(many, Counts())` works."""

    mnemonics: Mapping[str, int] = field(default_factory=dict)
    """Wave instructions executed, by mnemonic without `_e32` or `_e64`."""
    read_by_region: Mapping[str, int] = field(default_factory=dict)
    written_by_region: Mapping[str, int] = field(default_factory=dict)
    barriers: int = 0
    """How many times a workgroup passed a barrier."""
    waves: int = 0
    workgroups: int = 0

    @property
    def instructions(self) -> int:
        return sum(self.mnemonics.values())

    @property
    def bytes_read(self) -> int:
        return sum(self.read_by_region.values())

    @property
    def bytes_written(self) -> int:
        return sum(self.written_by_region.values())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            Counter(self.mnemonics) + Counter(other.mnemonics),
            Counter(self.read_by_region) + Counter(other.read_by_region),
            Counter(self.written_by_region) + Counter(other.written_by_region),
            self.barriers + other.barriers,
            self.waves + other.waves,
            self.workgroups + other.workgroups,
        )


class Scheduler:
    def __init__(self, dispatch: Dispatch, code: Code, instruction_limit: int) -> None:
        self._dispatch, self._limit = dispatch, instruction_limit
        self._blocks, self._entry = code.blocks, code.entry
        self._visits = [0] * len(code.blocks)
        self._barriers = 0
        self._batch = range(0)

    def run(self) -> Counts:
        dispatch = self._dispatch
        size = _LANES_IN_A_BATCH // (dispatch.waves_per_workgroup * dispatch.descriptor.lanes)
        with np.errstate(all="ignore"):
            if self._entry:
                self._run_first_entry()
            for first in range(0, dispatch.workgroups, size):
                self._batch = range(first, min(first + size, dispatch.workgroups))
                running = [dispatch.start(self._batch)]
                running[0].block = self._entry
                while running:
                    running = self._release(self._run_to_barrier(running))
        mnemonics: Counter[str] = Counter()
        for block, visits in zip(self._blocks, self._visits):
            mnemonics += {name: count * visits for name, count in block.mnemonics.items()}
        waves = dispatch.workgroups * dispatch.waves_per_workgroup
        memory = dispatch.memory
        return Counts(mnemonics, memory.read, memory.written, self._barriers, waves, dispatch.workgroups)

    def _run_first_entry(self) -> None:
        """Runs the code for firmware that does not preload arguments, up to the entry for firmware that does.

        A wave must arrive there in the state that preloading gives, and then all that follows is the same.
        """
        self._batch = range(1)
        expected, gang = self._dispatch.start(self._batch), self._dispatch.start(self._batch, preloaded=False)
        while gang.block < self._entry and gang.state is State.RUNNING:
            last = self._blocks[gang.block].steps[-1]
            gang, *_ = self._run_block(gang)
        self._visits = [0] * len(self._blocks)
        try:
            if gang.block != self._entry or gang.state is not State.RUNNING or last.target is None:
                raise Trap(FaultKind.ENTRIES, "the first entry must branch to the second")
            gang.waits.check(gang.waits.busy, 0, None)
            for register, (wanted, unset) in enumerate(expected.registers):
                found, undefined = gang.registers[register]
                if unset is None and (undefined is not None or (found != wanted).any()):
                    detail = f"{register_name(register)} does not hold what a preloaded wave starts with"
                    raise Trap(FaultKind.ENTRIES, detail)
        except Trap as trap:
            raise self._fault(trap, gang, last) from None

    def _run_to_barrier(self, running: list[Gang]) -> list[Gang]:
        """Runs every gang until it ends or waits, and returns those that wait."""
        waiting = []
        while running:
            # The gang that is furthest behind goes first, so that it catches up with the others.
            gang = min(running, key=lambda each: each.block)
            running.remove(gang)
            for other in [each for each in running if gang.can_join(each)]:
                gang.join(other)
                running.remove(other)
            for successor in self._run_block(gang):
                if successor.state is State.AT_BARRIER:
                    waiting.append(successor)
                elif successor.state is State.RUNNING:
                    running.append(successor)
        return waiting

    def _run_block(self, gang: Gang) -> list[Gang]:
        block = self._blocks[gang.block]
        self._visits[gang.block] += len(gang.waves)
        gang.executed += len(block.steps)
        try:
            for step in block.steps:
                if gang.waits.busy & (step.reads | step.writes):
                    gang.waits.check(step.reads, step.writes, step.overwrites)
                taken = step.run(gang)
                if step.writes & _EXEC_HALVES:
                    gang.refresh_active()
            if gang.executed > self._limit:
                detail = f"it has executed more than {self._limit} instructions, so this loop may never end"
                raise Trap(FaultKind.RUNAWAY, detail)
        except Trap as trap:
            raise self._fault(trap, gang, step) from None
        gang.block += 1
        successors = [gang]
        if taken is not None and block.target is not None and taken.any():
            successors = [gang] if taken.all() else [gang.subset(taken[:, 0]), gang.subset(~taken[:, 0])]
            successors[0].block = block.target
        for each in successors:
            if each.block == len(self._blocks) and each.state is not State.ENDED:
                raise self._fault(Trap(FaultKind.RUNAWAY, "it runs past the end of the kernel"), each, step)
        return successors

    def _release(self, waiting: list[Gang]) -> list[Gang]:
        """Opens the barrier of each workgroup that waits, all of whose waves must have come to it."""
        arrived = np.zeros((len(self._batch), self._dispatch.waves_per_workgroup), bool)
        for gang in waiting:
            arrived.flat[gang.waves] = True
        complete = np.asarray(arrived.all(axis=1))
        for gang in waiting:
            workgroups = gang.waves // arrived.shape[1]
            if not complete[workgroups].all():
                row = int(complete[workgroups].argmin())
                detail = f"wave {arrived[workgroups[row]].argmin()} ended without reaching this barrier"
                step = self._blocks[gang.block - 1].steps[-1]
                raise self._fault(Trap(FaultKind.BARRIER, detail, row), gang, step)
            gang.state, gang.clock = State.RUNNING, gang.clock._replace(passed=gang.clock.signalled)
        self._barriers += int(complete.sum())
        return waiting

    def _fault(self, trap: Trap, gang: Gang, step: Decoder) -> SimulatorFault:
        dispatch, instruction = self._dispatch, step.instruction
        index, wave = divmod(int(gang.waves[trap.row]), dispatch.waves_per_workgroup)
        place = (dispatch.workgroup_id(self._batch[index]), wave, trap.lane)
        return SimulatorFault(
            trap.kind, trap.detail, dispatch.name, instruction.line, instruction.text, *place
        )
