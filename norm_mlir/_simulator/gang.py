"""Defines `Gang`, a group of waves at the same instruction that one NumPy operation executes together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from norm_mlir._simulator.faults import FaultKind, trap_where
from norm_mlir._simulator.lds import BarrierClock, Lds
from norm_mlir._simulator.memory import Memory
from norm_mlir._simulator.registers import EXEC
from norm_mlir._simulator.values import Array, Value, combined, mask_to_lanes, moved, selected
from norm_mlir._simulator.waits import Pending, Queue, Waits


class State(Enum):
    RUNNING = auto()
    AT_BARRIER = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Gang:
    memory: Memory
    lds: Lds
    lanes: int
    waves: Array
    """Each wave's index in the batch. The waves may belong to several workgroups."""
    registers: list[Value]
    denormals: int
    active: Array | None = None
    """EXEC as booleans, or None when every lane is on."""
    block: int = 0
    executed: int = 0
    state: State = State.RUNNING
    waits: Waits = field(default_factory=Waits)
    clock: BarrierClock = field(default_factory=BarrierClock)

    def full(self, array: Array) -> Array:
        """Broadcasts `array` to have an entry for every lane of every wave."""
        shape = (len(self.waves), self.lanes)
        return array if array.shape == shape else np.broadcast_to(array, shape)

    def read_wide(self, register: int) -> Value:
        low, high = self.registers[register : register + 2]
        return combined(low, high, lambda low, high: high.astype(np.uint64) << 32 | low)

    def write_lanes(self, register: int, value: Value, lanes: Array | None) -> None:
        self.registers[register] = (
            value if lanes is None else selected(lanes, value, self.registers[register])
        )

    def issue(self, queue: Queue, pending: Pending) -> None:
        self.waits = self.waits.issue(queue, pending)

    def refresh_active(self) -> None:
        bits, undefined = self.registers[EXEC] if self.lanes == 32 else self.read_wide(EXEC)
        if undefined is not None:
            trap_where(mask_to_lanes(undefined), FaultKind.UNDEFINED, never_written("EXEC"))
        active = mask_to_lanes(bits)
        self.active = None if active.all() else active

    def defined(self, value: Value, what: str, lanes: Array | None = None) -> Array:
        """Returns the bits of `value`, and traps if any is undefined in `lanes`."""
        bits, undefined = value
        if undefined is not None:
            faulty = undefined != 0 if lanes is None else (undefined != 0) & lanes
            trap_where(faulty, FaultKind.UNDEFINED, never_written(what))
        return bits

    def subset(self, rows: Array) -> "Gang":
        def take(array: Array) -> Array:
            return array if len(array) == 1 else array[rows]

        gang = replace(self, waves=self.waves[rows], registers=[moved(each, take) for each in self.registers])
        gang.refresh_active()
        return gang

    def can_join(self, other: "Gang") -> bool:
        mine, theirs = ((gang.block, gang.clock, gang.denormals, gang.waits) for gang in (self, other))
        return mine == theirs

    def join(self, other: "Gang") -> None:
        count = len(self.waves)

        def stack(mine: Array, theirs: Array) -> Array:
            if mine is theirs and len(mine) == 1:
                return mine
            both = np.empty((count + len(other.waves), max(mine.shape[1], theirs.shape[1])), mine.dtype)
            both[:count], both[count:] = mine, theirs
            return both

        self.registers = [combined(*pair, stack) for pair in zip(self.registers, other.registers)]
        self.waves = np.concatenate([self.waves, other.waves])
        self.executed = max(self.executed, other.executed)
        self.refresh_active()


Action = Callable[[Gang], Array | None]
"""Executes an instruction. A branch returns whether each wave takes it."""


def never_written(what: str) -> str:
    return f"{what} depends on a register or an LDS byte that was never written"
