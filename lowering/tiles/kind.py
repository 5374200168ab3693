"""Tiles as kinds of kernel. They differ in their program and schedule, and share all the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.values import Value, index, loop
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.declaring import check_name, check_pinned, declare
from norm_mlir.lowering.threads.workgroups import one_workgroup_each
from norm_mlir.lowering.tiles.attention.emitter import emit_attention
from norm_mlir.lowering.tiles.attention.partials import emit_merge
from norm_mlir.lowering.tiles.distribute import distribute_tiles
from norm_mlir.lowering.tiles.interface import (
    AttentionInterface,
    LinearInterface,
    MergeInterface,
    TileInterface,
)
from norm_mlir.lowering.tiles.linear.emitter import emit_linears
from norm_mlir.lowering.tiles.memory import Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import narrow
from norm_mlir.passes.linear_program import read_linears
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.attention import schedule_attention
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.schedule.linear import schedule_linear
from norm_mlir.passes.schedule.linear_record import LinearSchedule
from norm_mlir.passes.schedule.merge import MergeSchedule, schedule_merge
from norm_mlir.passes.schedule.record import SCHEDULE, TileSchedule
from norm_mlir.passes.targets import Target, find_target
from norm_mlir.passes.tile_program import TileProgram


@dataclass(frozen=True)
class Tiles:
    record: type[TileSchedule]
    choose: Callable[[Any, ScheduleOptions], TileSchedule]
    convention: Callable[[Any, Any], TileInterface]
    emit_item: Callable[[ir.OpView, Any, Tensors, Workgroup, Value], None]
    """Emits one wave's work on the item of a kernel with a given number."""
    read: Callable[[ir.OpView, str], TileProgram] = TileProgram.of

    def schedule(self, kernel: ir.OpView, options: ScheduleOptions) -> None:
        program = self.read(kernel, "norm-schedule")
        if SCHEDULE in kernel.attributes:
            return check_pinned(kernel, self.record.of(kernel, "norm-schedule"), options)
        try:
            schedule = self.choose(program, options)
            schedule.check()
        except NormError as error:
            raise IRError.at(kernel, str(error)) from None
        schedule.attach(kernel)

    def interface(self, kernel: ir.OpView) -> TileInterface:
        program, schedule = self.read(kernel, "norm-to-vector"), self.record.of(kernel, "norm-to-vector")
        interface, room = self.convention(program, schedule), find_target(schedule.target).shared_bytes
        if (size := interface.declared_length) not in (None, schedule.row_length):
            raise IRError.at(
                kernel, f"bad {SCHEDULE}: row_length must be {size} here, but is {schedule.row_length}"
            )
        if interface.shared_bytes > room:
            needs = f"it needs {interface.shared_bytes} bytes of shared memory"
            raise IRError.at(kernel, f"bad {SCHEDULE}: {needs}, but {schedule.target} has {room}")
        return interface

    def emit(self, kernel: ir.OpView) -> list[ir.OpView]:
        check_name(kernel)
        interface = self.interface(kernel)
        function, arguments = declare(interface)
        schedule = self.record.of(kernel, "norm-to-vector")
        with ir.InsertionPoint(function.entry_block):
            group = Workgroup(find_target(schedule.target), schedule.waves, interface.shared_bytes)

            def one_item(number: Value, state: list[Value]) -> list[Value]:
                item = narrow(number + arguments[Argument("first_row")])
                self.emit_item(kernel, interface, Tensors(interface, arguments), group, item)
                return state

            loop(index(0), arguments[Argument("rows")], 1, [], one_item)
            func.ReturnOp([])
        return [function]

    def distribute(self, function: ir.OpView, target: Target) -> ir.OpView:
        schedule = self.record.of(function, "norm-to-gpu")
        kernel = one_workgroup_each(function, schedule)
        distribute_tiles(kernel, schedule.unit, schedule.block)
        return kernel


ATTENTION = Tiles(AttentionSchedule, schedule_attention, AttentionInterface, emit_attention)
MERGE = Tiles(MergeSchedule, schedule_merge, MergeInterface, emit_merge)
LINEARS = Tiles(LinearSchedule, schedule_linear, LinearInterface, emit_linears, read_linears)
