"""Joint kernels as a kind: each part is lowered as a kernel on rows, and one entry calls them all.

On a GPU each part has a range of the grid, and returns at once in any other workgroup.
"""

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.lowering.abi import JointInterface
from norm_mlir.lowering.backends.joint_entry import PART_OF, RANKS
from norm_mlir.lowering.rows.kind import Rows
from norm_mlir.lowering.threads.workgroups import to_workgroups
from norm_mlir.passes.kernels import PARTS
from norm_mlir.passes.parts import SCHEDULES, parts_of
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.joint import schedule_parts
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import Target

_ROWS = Rows(is_part=True)


class Joint:
    record = Schedule

    def schedule(self, kernel: ir.OpView, options: ScheduleOptions) -> None:
        with parts_of(kernel) as parts:
            if SCHEDULES in kernel.attributes:
                for part in parts:
                    _ROWS.schedule(part, options)
                return
            try:
                schedules = schedule_parts([RowProgram(part, "norm-schedule") for part in parts], options)
            except IRError:
                raise
            except NormError as error:
                raise IRError.at(kernel, str(error)) from None
            kernel.attributes[SCHEDULES] = ir.ArrayAttr.get([each.attribute for each in schedules])

    def interface(self, kernel: ir.OpView) -> JointInterface:
        if PARTS not in kernel.attributes:
            raise IRError.at(kernel, f"a joint kernel needs the attribute {PARTS}")
        with parts_of(kernel) as parts:
            interfaces = tuple(map(_ROWS.interface, parts))
        if len({(part.target, part.block, part.attributes) for part in interfaces}) > 1:
            raise IRError.at(
                kernel, f"bad {SCHEDULES}: the target, the block and dependent_launch must agree"
            )
        if any(part.summed is not None or not part.schedule.row_length for part in interfaces):
            raise IRError.at(kernel, "a joint kernel's parts need a row length, and cannot sum over rows")
        return JointInterface(symbol_of(kernel), interfaces)

    def emit(self, kernel: ir.OpView) -> list[ir.OpView]:
        with parts_of(kernel) as parts:
            functions = [function for part in parts for function in _ROWS.emit(part)]
        for function, part in zip(functions, self.interface(kernel).parts):
            function.attributes[RANKS] = ir.DenseI32ArrayAttr.get([each.rank for each in part.arguments])
            function.attributes[PART_OF] = ir.StringAttr.get(symbol_of(kernel))
        return functions

    def distribute(self, function: ir.OpView, target: Target) -> ir.OpView:
        kernel = to_workgroups(function, Schedule.of(function, "norm-to-gpu"), target, is_part=True)
        for name in {PART_OF, RANKS}.intersection(function.attributes):
            kernel.attributes[name] = function.attributes[name]
        return kernel
