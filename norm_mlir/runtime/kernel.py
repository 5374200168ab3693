"""One kernel of a program, compiled on demand for each row length and alignment that it meets."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from threading import get_ident
from types import MappingProxyType
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session, to_bytecode
from norm_mlir.dialect.diagnostics import Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering import environment
from norm_mlir.lowering.abi import KernelInterface
from norm_mlir.lowering.pipeline.stages import build, mlir_stages
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.schedule.slices import FEW_SLICES, count_slices
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.executable import BoundLaunch, Executable
from norm_mlir.runtime.machine import Machine
from norm_mlir.runtime.planning import count_rows, plan_launches, strides_of
from norm_mlir.runtime.shapes import KernelShapes, Sizes

_REMEMBERED_LAYOUTS = 1024


class Plan(NamedTuple):
    """The code that suits one layout of the tensors, and the launches that cover them."""

    executable: Executable
    launches: Sequence[BoundLaunch]


class Kernel:
    """The base of each generator's kernel. Nothing of its function is kept but the bytecode."""

    name: str
    x: int
    """The input whose rows it computes."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    used: list[int]
    """The inputs that are passed as pointers."""
    scalars: Sequence[int] = ()
    pooled: Sequence[int] = ()
    caches: Mapping[int, int] = MappingProxyType({})
    """For each result that is written at slots, the input whose elements it starts with."""
    adds_slices = False
    """Whether it reads only the workspace that the launch before it wrote."""
    finished: tuple[int, ...] = ()
    """The inputs that it writes, and that are its function's results. It then has no outputs."""

    def __init__(self, function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> None:
        self.machine, self._source, self._tuning = machine, source, tuning
        self._bytecode = to_bytecode(function.operation)
        self.plans: dict[tuple[object, ...], Plan] = {}

    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        """Checks the sizes of the inputs that their types leave open."""
        raise NotImplementedError

    def slices(self, shapes: Sequence[Sizes]) -> int:
        """Returns how many slices its workspace has for inputs of these shapes."""
        raise NotImplementedError

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        """Returns the results' stored shapes for inputs of these shapes. It guards no symbolic size."""
        raise NotImplementedError

    def can_write(self, position: int, view: View) -> bool:
        """Returns whether the kernel can store the result at `position` into `view`."""
        raise NotImplementedError

    def would_overwrite(self, position: int, operand: View, output: int, result: View) -> bool:
        """Returns whether storing an `output` could change the input at `position` before it is read."""
        raise NotImplementedError

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        """Returns whether there is nothing to write."""
        raise NotImplementedError

    def _plan(
        self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View], device: int
    ) -> Plan:
        raise NotImplementedError

    def require_schedule(self, length: int) -> None:
        """Raises a `NormError` if the target has no schedule for rows of `length`. It generates no code."""
        options = ScheduleOptions(self.machine.target.name, row_length=0 if self.adds_slices else length)
        passes = mlir_stages(options)
        with session():
            module = parse(self._bytecode)
            for stage in ("merged", "scheduled"):
                passes[stage].run(module.operation)

    def run(self, inputs: Sequence[View], outputs: Sequence[View], place: Place) -> None:
        if self.is_idle(inputs, outputs):
            return
        views = [*(inputs[position] for position in self.used), *outputs]
        addresses = [view.address for view in (*views, *(inputs[position] for position in self.scalars))]
        for launch in self.plan(inputs, outputs, views, place.device).launches:
            launch.run(addresses, place.stream)

    def plan(
        self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View], device: int
    ) -> Plan:
        """Returns this thread's launches for tensors laid out as these. `views` are the pointer arguments."""
        layout = (get_ident(), device, *[(v.shape, v.strides, v.address % MAX_ACCESS) for v in views])
        plan = self.plans.get(layout)
        if plan is None:
            if len(self.plans) >= _REMEMBERED_LAYOUTS:
                self.plans.clear()
            plan = self.plans[layout] = self._plan(inputs, outputs, views, device)
        return plan

    def _load(self, options: ScheduleOptions) -> Executable:
        # While dumping or inserting, programs share nothing, so a new one dumps again and reads the latest
        # edit. Each has its own bytecode object, whose id the remembered entry keeps from being used again.
        settings = environment.inspection()
        sharing_key = (id(self._bytecode), *settings.items()) if settings else None
        with located_in(self._source):
            return load_kernel(self._bytecode, self.machine, options, sharing_key)


class JitKernel(KernelShapes, Kernel):
    """A kernel on rows."""

    def __init__(self, function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> None:
        KernelShapes.__init__(self, RowProgram(function, "norm-schedule"))
        Kernel.__init__(self, function, machine, source, tuning)

    def slices(self, shapes: Sequence[Sizes]) -> int:
        if self.summed is None:
            return 0
        steps, sums = self.sums_of(whole := self.rows_of(shapes[self.x]))
        schedule = self._executable(whole[-1], MAX_ACCESS, self._tuned(whole)).rows[0].schedule
        return count_slices(schedule, self.machine.compute_units, steps, math.prod(sums[:-1]))

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        """Sums over no rows are zeros, which must be written."""
        return 0 in inputs[self.x].shape and (self.summed is None or all(0 in view.shape for view in outputs))

    def _plan(
        self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View], device: int
    ) -> Plan:
        shape = self.rows_of(inputs[self.x].shape)
        length, tuning = shape[-1], self._tuned(shape)
        executable = self._executable(length, MAX_ACCESS, tuning)
        if (alignment := alignment_of(views, executable.interface.parts[0])) < MAX_ACCESS:
            executable = self._executable(length, alignment, tuning)
        (interface,) = executable.rows
        if length not in (served := interface.row_lengths):
            fixed = f"{served[0]} to {served[-1]} by steps of {served.step}" if served[1:] else served[0]
            raise NormError(
                f"@{self.name} is scheduled for rows of {fixed} elements, but these have {length}"
            )
        rows = count_rows(interface, inputs, outputs)
        max_rows = executable.rows_per_launch(rows, math.prod(shape) // rows)
        planned = plan_launches(interface, inputs, outputs, max_rows)
        return Plan(executable, executable.bind(planned, views, device))

    def _tuned(self, shape: tuple[int, ...]) -> Tuning:
        return self._tuning.narrowed(self.machine.target.name, math.prod(shape[:-1]), shape[-1])

    def _executable(self, length: int, alignment: int, tuning: Tuning) -> Executable:
        if self.adds_slices:  # Two kernels serve every number of slices.
            length = FEW_SLICES if length <= FEW_SLICES else MAX_ROW_LENGTH
        return self._load(ScheduleOptions(self.machine.target.name, alignment, length, tuning))


@functools.lru_cache(maxsize=512)
def load_kernel(
    bytecode: bytes, machine: Machine, options: ScheduleOptions, sharing_key: Hashable
) -> Executable:
    """Compiles and loads a kernel, once for all the programs that have the same one."""
    with session():
        return machine.load(build(parse(bytecode), options, outlined=True, cached=True))


def alignment_of(views: Sequence[View], interface: KernelInterface) -> int:
    """Returns the worst alignment among the rows that the kernel would misread, or else `MAX_ACCESS`."""
    worst = MAX_ACCESS
    for pointer, view in zip(interface.arguments, views):
        if interface.is_workspace(pointer):  # It is our own, and packed.
            continue
        strides = (stride * view.element.size for stride in strides_of(view)[:-1])
        if (found := math.gcd(MAX_ACCESS, view.address, *strides)) < interface.alignment(pointer):
            worst = min(worst, found)
    return worst
