"""Rows as a kind of kernel: each row is computed by itself, by one thread or one group of threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.values import Value, index, loop
from norm_mlir.lowering.abi import Argument, Interface
from norm_mlir.lowering.declaring import check_name, check_pinned, declare
from norm_mlir.lowering.rows.addresses import Addresses
from norm_mlir.lowering.rows.emitter import RowEmitter
from norm_mlir.lowering.rows.prefetch import Prefetcher
from norm_mlir.lowering.rows.slice_loop import emit_slice
from norm_mlir.lowering.threads.workgroups import to_workgroups
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions, schedule_rows
from norm_mlir.passes.schedule.record import SCHEDULE, KernelSchedule, Schedule
from norm_mlir.passes.schedule.tiling import RowLayout, misfit
from norm_mlir.passes.targets import Target, find_target

_FRAMES_AN_OP = 4


@dataclass(frozen=True)
class Rows:
    is_part: bool = False
    """Whether the kernels are parts of a joint one."""
    record: type[KernelSchedule] = Schedule

    def schedule(self, kernel: ir.OpView, options: ScheduleOptions) -> None:
        program = RowProgram(kernel, "norm-schedule")
        if SCHEDULE not in kernel.attributes:
            try:
                return schedule_rows(program, options).attach(kernel)
            except NormError as error:
                raise IRError.at(kernel, str(error)) from None
        check_pinned(kernel, Schedule.of(kernel, "norm-schedule"), options)

    def interface(self, kernel: ir.OpView) -> Interface:
        program, schedule = RowProgram(kernel, "norm-to-vector"), Schedule.of(kernel, "norm-to-vector")
        return replace(Interface.of(program, schedule), is_part=self.is_part)

    def emit(self, kernel: ir.OpView) -> list[ir.OpView]:
        program, schedule = RowProgram(kernel, "norm-to-vector"), Schedule.of(kernel, "norm-to-vector")
        _check(kernel, program, schedule)
        with _stack_for(program):
            return [_emit(program, replace(Interface.of(program, schedule), is_part=self.is_part))]

    def distribute(self, function: ir.OpView, target: Target) -> ir.OpView:
        return to_workgroups(function, Schedule.of(function, "norm-to-gpu"), target)


@contextmanager
def _stack_for(program: RowProgram) -> Iterator[None]:
    """Raises the recursion limit, since the emitter recurses along the longest chain of ops."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + _FRAMES_AN_OP * len(program.ops))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def _check(kernel: ir.OpView, program: RowProgram, schedule: Schedule) -> None:
    check_name(kernel)
    layout = RowLayout(schedule.threads_per_row, schedule.vector_width, schedule.chunks, schedule.resident)
    if reason := misfit(program, layout, schedule.row_length, find_target(schedule.target)):
        raise IRError.at(kernel, f"bad {SCHEDULE}: {reason}")
    passes = 1 if schedule.resident else program.passes
    for name, needed in (("row_length", program.shape[-1]), ("passes", passes)):
        if needed not in (None, found := getattr(schedule, name)):
            raise IRError.at(kernel, f"bad {SCHEDULE}: {name} must be {needed} here, but is {found}")


def _emit(program: RowProgram, interface: Interface) -> ir.OpView:
    function, arguments = declare(interface)

    def one_row(row: Value, state: list[Value]) -> list[Value]:
        if program.sums:
            emit_slice(program, interface, arguments, row + arguments[Argument("first_row")])
        else:
            addresses = Addresses(interface, arguments, row)
            Prefetcher(program, addresses).before_row()
            RowEmitter(program, addresses).emit()
        return state

    with ir.InsertionPoint(function.entry_block):
        loop(index(0), arguments[Argument("rows")], 1, [], one_row)
        func.ReturnOp([])
    return function
