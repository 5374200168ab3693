"""The memory instructions that a wave has issued and not yet waited for.

Data moves when an instruction is issued. This records what the hardware would not yet have promised.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import NamedTuple

from norm_mlir._simulator.faults import FaultKind, Trap
from norm_mlir._simulator.registers import first_register, register_name


class Queue(IntEnum):
    """Instructions that finish in order, except for scalar loads.

    RDNA counts vector stores apart. No register depends on one, so they join no queue there.
    """

    VECTOR = 0
    LDS = 1
    SCALAR = 2


# The widest counter has six bits, and a wave stalls rather than overflow it.
_DEPTH = 63


class Pending(NamedTuple):
    line: int
    registers: int = 0
    stores_to_lds: bool = False


@dataclass(frozen=True)
class Waits:
    queues: tuple[tuple[Pending, ...], ...] = ((), (), ())
    busy: int = 0
    """Every register that a pending instruction will write."""

    def issue(self, queue: Queue, pending: Pending) -> "Waits":
        entries = (*self.queues[queue], pending)
        return self._with(queue, entries if queue is Queue.SCALAR else entries[-_DEPTH:])

    def wait(self, queue: Queue, count: int) -> "Waits":
        """Returns the state once at most `count` instructions of `queue` are outstanding."""
        if len(self.queues[queue]) <= count or (count and queue is Queue.SCALAR):
            return self
        return self._with(queue, self.queues[queue][-count:] if count else ())

    def check(self, reads: int, writes: int, overwrites: Queue | None) -> None:
        """Traps on a pending register. A load may overwrite one that precedes it in queue `overwrites`."""
        for queue, entries in enumerate(self.queues):
            for pending in entries:
                if clash := pending.registers & (reads if queue == overwrites else reads | writes):
                    name = register_name(first_register(clash))
                    verb = "read" if clash & reads else "overwritten"
                    detail = f"{name} is {verb} while the load of line {pending.line} may still write it"
                    raise Trap(FaultKind.MISSING_WAIT, detail)

    def check_barrier(self) -> None:
        for pending in self.queues[Queue.LDS]:
            if pending.stores_to_lds:
                detail = f"the LDS store of line {pending.line} may land after this barrier"
                raise Trap(FaultKind.MISSING_WAIT, detail)

    def _with(self, queue: Queue, entries: tuple[Pending, ...]) -> "Waits":
        # Forgetting what nothing depends on lets waves that took different paths run together again.
        while entries and not (entries[0].registers or entries[0].stores_to_lds):
            entries = entries[1:]
        queues = (*self.queues[:queue], entries, *self.queues[queue + 1 :])
        return Waits(queues, reduce(or_, (pending.registers for each in queues for pending in each), 0))
