"""Searches for the best schedule by coordinate descent from the default one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import backend_of
from norm_mlir.passes.schedule.record import KernelSchedule
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.machine import Machine

_LEAST_GAIN = 0.003
"""The relative gain that a candidate needs to replace the best so far. A smaller one is noise."""


class Judge(Protocol):
    """Checks candidate schedules and gives each a cost, of which less is better."""

    is_estimate: bool
    unit: str

    def admit(self, schedule: KernelSchedule) -> None:
        """Compiles and checks a candidate. Raises `NormError` with the reason if it is wrong or spills."""

    def costs(self, schedules: Sequence[KernelSchedule]) -> list[float]:
        """Returns the costs of candidates that `admit` accepted, measured in the same rounds."""


class SearchSpace(Protocol):
    key: str
    """The kernel's key in tuning files."""

    @property
    def default(self) -> KernelSchedule: ...

    def coordinates(self, sees_caches: bool) -> Sequence[Any]:
        """Returns the directions to search, most important first. Some need a judge that `sees_caches`."""

    def neighbours(self, schedule: Any, coordinate: Any) -> Sequence[KernelSchedule]:
        """Returns the valid schedules that are one step from `schedule` along `coordinate`."""


def refuse_spills(executable: Executable, machine: Machine, device: int = 0) -> None:
    """Raises if the kernel spills, which the binary says for one vendor and the driver for another."""
    spilt = backend_of(machine.target).spilt_bytes(executable.binary, executable.interface.name)
    if spilt := spilt or executable.spilt_bytes(device):
        raise NormError(f"it spills {spilt} bytes a thread")


class Outcome(NamedTuple):
    best: KernelSchedule
    cost: float
    default_cost: float | None
    """None if the default itself was discarded."""
    tried: int


Observer = Callable[[KernelSchedule, float | str], None]
"""Is called with each candidate and its cost, or the reason why it was discarded."""


def search(space: SearchSpace, judge: Judge, budget: int, observe: Observer) -> Outcome:
    """Returns the best schedule of at most `budget` candidates, the default included."""
    admitted: dict[KernelSchedule, bool] = {}

    def admit(schedule: KernelSchedule) -> bool:
        try:
            judge.admit(schedule)
            admitted[schedule] = True
        except NormError as error:
            admitted[schedule] = False
            observe(schedule, str(error))
        return admitted[schedule]

    def winner(
        holder: KernelSchedule, challengers: Sequence[KernelSchedule]
    ) -> tuple[KernelSchedule, dict[KernelSchedule, float]]:
        rivals = [schedule for schedule in dict.fromkeys([holder, *challengers]) if admitted[schedule]]
        costs = dict(zip(rivals, judge.costs(rivals)))
        return min(costs, key=lambda s: costs[s] * (1 - _LEAST_GAIN * (s == holder))), costs

    best, start = space.default, None
    if admit(best):
        observe(best, judge.costs([best])[0])
    while best != start:
        start = best
        for coordinate in space.coordinates(sees_caches=not judge.is_estimate):
            untried = [near for near in space.neighbours(best, coordinate) if near not in admitted]
            if challengers := list(filter(admit, untried[: budget - len(admitted)])):
                best, costs = winner(best, challengers)
                for schedule in challengers:
                    observe(schedule, costs[schedule])
    if not admitted[best]:
        raise NormError(f"all {len(admitted)} schedules that were tried are wrong or spill")
    # The least of many noisy times is too low, so the best must beat the default once more.
    best, costs = winner(space.default, [best])
    return Outcome(best, costs[best], costs.get(space.default), len(admitted))
