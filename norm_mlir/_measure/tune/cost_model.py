"""Ranks schedules for an AMD chip that this machine does not have, by the simulator's counts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.attention_inputs import attention_inputs
from norm_mlir._measure.cases import Case
from norm_mlir._measure.checking import first_fault, random_inputs
from norm_mlir._measure.kernel_statistics import Statistics, statistics
from norm_mlir._measure.tune.search import refuse_spills
from norm_mlir._measure.tune.space import pinning
from norm_mlir._program import compile
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import Role
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.attention import count_tiles
from norm_mlir.passes.schedule.record import KernelSchedule
from norm_mlir.passes.targets import Target
from norm_mlir.runtime.arrays import HOST, NUMPY
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.machine import Machine
from norm_mlir.runtime.planning import plan_launches
from norm_mlir.runtime.shapes import result_shape

_CHECKED_ELEMENTS, _CHECKED_ROWS = 20_000, 70
_CHECKED_SIZES = {"batch": 1, "queries": 3, "keys": 150}
# A chip of roughly MI300X's proportions. Only the order of the scores matters.
_COMPUTE_UNITS = 256
_BYTES_PER_INSTRUCTION = 8
"""What memory delivers to a compute unit in the time that it issues one instruction."""
_LONE_WAVE_SLOWDOWN = 4
"""A wave has only one of a compute unit's SIMDs."""


class SimulatedJudge:
    """A `Judge` whose costs are estimated from instruction and byte counts, and from occupancy."""

    is_estimate = True
    unit = "points"

    def __init__(self, case: Case, target: Target) -> None:
        self._case, self._machine = case, Machine(target, simulate=True)
        self._scores: dict[KernelSchedule, float] = {}
        self._shape = _first_rows(case.shape)
        types = []
        for i, (type_, shape) in enumerate(zip(case.types, case.shapes)):
            cut = tuple(map(min, shape, self._shape[len(self._shape) - len(shape) :]))
            types.append(replace(type_, shape=shape if i in case.reference.tables else cut))
        self._arguments = random_inputs(types, rows=0, columns=0, seed=0)

    def admit(self, schedule: Any) -> None:
        target = self._machine.target
        options = ScheduleOptions(target.name, row_length=schedule.row_length, tuning=pinning(schedule))
        built = build(parse(self._case.text), options)
        executable = self._machine.load(built)
        refuse_spills(executable, self._machine)
        self._check(executable)
        (counts,) = statistics(built, target)
        throughput = _points(counts) * self._case.rows / _COMPUTE_UNITS
        latency = _LONE_WAVE_SLOWDOWN * counts.instructions * target.wave / schedule.threads_per_row
        self._scores[schedule] = throughput + latency

    def _check(self, executable: Executable) -> None:
        (interface,) = executable.rows
        results = [
            NUMPY.empty(result_shape(t, grain, self._shape), t.stored_element, HOST, t.layout)
            for t, grain in zip(interface.outputs, interface.output_grains)
        ]
        for result in results:  # Fresh memory may hold the last candidate's right answer.
            result.view(f"i{result.itemsize}")[...] = -1
        inputs = [NUMPY.view(array, "") for array in self._arguments]
        outputs = [NUMPY.view(array, "") for array in results]
        launches = plan_launches(interface, inputs, outputs, interface.max_rows)
        scalars = [int(self._arguments[i].view("u4")) for i in interface.inputs_with(Role.SCALAR)]
        executable.run(launches, interface.pointers(inputs, outputs), HOST, scalars)
        _require_right(self._case.reference, self._arguments, results)

    def costs(self, schedules: Sequence[KernelSchedule]) -> list[float]:
        return [self._scores[schedule] for schedule in schedules]


class SimulatedAttentionJudge:
    """Does the same for attention, from the counts of one workgroup."""

    is_estimate = True
    unit = "points"

    def __init__(self, case: AttentionCase, target: Target) -> None:
        self._case, self._machine = case, Machine(target, simulate=True)
        self._scores: dict[KernelSchedule, float] = {}
        arrays = attention_inputs(case.types, _CHECKED_SIZES, seed=0)
        self._arguments = [arrays[role] for role in case.roles]

    def admit(self, schedule: Any) -> None:
        case, target = self._case, self._machine.target
        options = ScheduleOptions(target.name, row_length=schedule.row_length, tuning=pinning(schedule))
        built = build(parse(case.text), options)
        built = replace(built, interfaces=built.interfaces[:1])
        refuse_spills(self._machine.load(built), self._machine)
        results = compile(case.text, target.name, simulate=True, tuning=pinning(schedule))[case.name](
            *self._arguments
        )
        _require_right(case.reference, self._arguments, results if isinstance(results, tuple) else [results])
        (counts,) = statistics(built, target)
        self._scores[schedule] = (
            _points(counts) * count_tiles(case.shapes, schedule.tile_rows) / _COMPUTE_UNITS
        )

    def costs(self, schedules: Sequence[KernelSchedule]) -> list[float]:
        return [self._scores[schedule] for schedule in schedules]


def _points(counts: Statistics) -> float:
    """Returns the cost of the work that was counted, in the time of one instruction."""
    resident, most = map(float, counts.occupancy.split("/"))
    if not resident:
        raise NormError("a workgroup does not fit a compute unit")
    work = counts.instructions + (counts.bytes_read + counts.bytes_written) / _BYTES_PER_INSTRUCTION
    # With less than half its waves, a chip is taken to wait for memory in proportion.
    return work * max(1, most / 2 / resident)


def _require_right(reference: Reference, arguments: Sequence[Array], results: Sequence[Array]) -> None:
    if fault := first_fault(reference, arguments, results):
        raise NormError(fault)


def _first_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the first few rows, whose indices are the same as in the whole tensor."""
    wanted = min(max(_CHECKED_ELEMENTS // shape[-1], 2), _CHECKED_ROWS)
    leading = [
        min(size, max(wanted // math.prod(shape[axis + 1 : -1]), 1)) for axis, size in enumerate(shape[:-1])
    ]
    return (*leading, shape[-1])
