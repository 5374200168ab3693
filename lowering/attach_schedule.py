"""The --norm-schedule pass, which attaches a schedule to each kernel."""

from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.lowering.kinds import kind_of
from norm_mlir.passes.kernels import KernelPass
from norm_mlir.passes.schedule import ScheduleOptions


@dataclass(frozen=True)
class AttachSchedule(ScheduleOptions, KernelPass):
    """Choose how each kernel's rows are spread over threads.

    Needs a row program. Leaves a `norm.schedule` attribute on it, unless one for this target is there.
    """

    name = "norm-schedule"

    def rewrite_function(self, function: ir.OpView) -> None:
        kind_of(function).schedule(function, self)
