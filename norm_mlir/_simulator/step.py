"""One decoded instruction."""

from dataclasses import dataclass

from norm_mlir._simulator.gang import Action
from norm_mlir._simulator.waits import Queue
from norm_mlir.lowering.backends.amd.assembly import Instruction


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    run: Action
    reads: int
    writes: int
    overwrites: Queue | None
    writes_exec: bool
    ends_block: bool
    target: int | None
    """The index of the instruction that it may branch to."""
