"""One decoded instruction."""

from dataclasses import dataclass

from norm_mlir._simulator.gang import Action
from norm_mlir._simulator.syntax import Instruction
from norm_mlir._simulator.waits import Queue


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    run: Action
    reads: int
    writes: int
    stores: int
    """The registers among `reads` that go to global memory."""
    overwrites: Queue | None
    writes_exec: bool
    wait_states: int
    ends_block: bool
    target: int | None
    """The index of the instruction that it may branch to."""
