"""The kinds of kernel, and --norm-schedule, which hands them its work as the later passes do.

A kind has a program on tensors, a schedule, a calling convention, an emitter, and a way to spread the emitted
code over threads. The stages, the cache, dumping and inserting, and the manifest work on any kind.
"""

from typing import Protocol

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import unknown
from norm_mlir.lowering.abi import Convention
from norm_mlir.lowering.joint import Joint
from norm_mlir.lowering.rows.kind import Rows
from norm_mlir.lowering.tiles.kind import ATTENTION, LINEARS, MERGE
from norm_mlir.passes.kernels import KIND, KernelPass, kind_name
from norm_mlir.passes.linear_program import LINEAR
from norm_mlir.passes.parts import JOINT
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.record import KernelSchedule
from norm_mlir.passes.targets import Target


class KernelKind(Protocol):
    @property
    def record(self) -> type[KernelSchedule]:
        """The class of the schedule that each of its functions has from --norm-to-vector on."""

    def schedule(self, kernel: ir.OpView, options: ScheduleOptions) -> None:
        """Attaches a schedule to a kernel on tensors, or checks that the one it has fits `options`."""

    def interface(self, kernel: ir.OpView) -> Convention:
        """Returns the calling convention of a scheduled kernel on tensors."""

    def emit(self, kernel: ir.OpView) -> list[ir.OpView]:
        """Builds the kernel's functions on memrefs and vectors, at the insertion point."""

    def distribute(self, function: ir.OpView, target: Target) -> ir.OpView:
        """Builds, from a function that `emit` made, the `gpu.func` that one thread runs."""


KINDS: dict[str, KernelKind] = {
    "rows": Rows(),
    JOINT: Joint(),
    "attention": ATTENTION,
    "merge": MERGE,
    LINEAR: LINEARS,
}


def kind_of(kernel: ir.OpView) -> KernelKind:
    name = kind_name(kernel)
    if name not in KINDS:
        raise IRError.at(kernel, unknown("kind of kernel", name, KINDS))
    return KINDS[name]


def schedule_of(function: ir.OpView, pass_name: str) -> KernelSchedule:
    return kind_of(function).record.of(function, pass_name)


def keep_kind(old: ir.OpView, new: ir.OpView) -> None:
    if KIND in old.attributes:
        new.attributes[KIND] = old.attributes[KIND]


class AttachSchedule(ScheduleOptions, KernelPass):
    """Choose how each kernel's rows are spread over threads.

    Needs a row program. Leaves a `norm.schedule` attribute on it, unless one for this target is there.
    """

    name = "norm-schedule"

    def rewrite_function(self, function: ir.OpView) -> None:
        kind_of(function).schedule(function, self)
