"""The kinds of fault that the simulator reports, and the exceptions that carry them."""

from enum import StrEnum

import numpy as np

from norm_mlir._simulator.values import Array
from norm_mlir.dialect.errors import NormError


class FaultKind(StrEnum):
    OUT_OF_BOUNDS = "out-of-bounds access"
    READ_ONLY = "store to a read-only tensor"
    MISALIGNED = "misaligned access"
    MATRIX = "misused matrix instruction"
    UNDEFINED = "undefined value"
    MISSING_WAIT = "missing wait"
    HAZARD = "hazard"
    ENTRIES = "unequal entries"
    LDS_RACE = "LDS race"
    BARRIER = "missed barrier"
    RUNAWAY = "runaway wave"
    UNSUPPORTED = "unsupported instruction"


class SimulatorFault(NormError):
    """A fault in a kernel. Those found while decoding have no workgroup or wave, and scalar ones no lane."""

    def __init__(
        self,
        kind: FaultKind,
        detail: str,
        kernel: str,
        line: int,
        instruction: str,
        workgroup: tuple[int, ...] | None = None,
        wave: int | None = None,
        lane: int | None = None,
    ) -> None:
        places = {"kernel": kernel, "workgroup": workgroup, "wave": wave, "lane": lane}
        where = ", ".join(f"{name} {place}" for name, place in places.items() if place is not None)
        super().__init__(f"{kind} in {where}: {detail}\n  line {line}: {instruction}")
        self.kind, self.detail, self.kernel = kind, detail, kernel
        self.line, self.instruction = line, instruction
        self.workgroup, self.wave, self.lane = workgroup, wave, lane

    def __reduce__(self) -> tuple[type["SimulatorFault"], tuple[object, ...]]:
        place = (self.kernel, self.line, self.instruction, self.workgroup, self.wave, self.lane)
        return SimulatorFault, (self.kind, self.detail, *place)


class Trap(Exception):
    """A fault raised while executing, which the scheduler turns into a located `SimulatorFault`.

    `row` is the wave's position in its gang.
    """

    def __init__(self, kind: FaultKind, detail: str, row: int = 0, lane: int | None = None) -> None:
        super().__init__(detail)
        self.kind, self.detail, self.row, self.lane = kind, detail, row, lane


class AccessTrap(Exception):
    """A fault in entry `index` of a flat list of accesses. The caller converts that to a wave and lane."""

    def __init__(self, kind: FaultKind, detail: str, index: int) -> None:
        super().__init__(detail)
        self.kind, self.detail, self.index = kind, detail, index


def trap_where(faulty: Array, kind: FaultKind, detail: str) -> None:
    """Traps at the first true entry of `faulty`, which has one for each lane or one for each wave."""
    if faulty.any():
        row, lane = np.argwhere(faulty)[0].tolist()
        raise Trap(kind, detail, row, lane if faulty.shape[1] > 1 else None)


def unsupported(detail: str) -> Trap:
    return Trap(FaultKind.UNSUPPORTED, detail)
