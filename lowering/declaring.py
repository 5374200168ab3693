"""The checks and the function signature with which every kind of kernel starts."""

import re

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.dialect.values import Value, f32
from norm_mlir.lowering.abi import Argument, KernelInterface
from norm_mlir.lowering.rows.addresses import memory_element
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.record import KernelSchedule


def check_pinned(kernel: ir.OpView, pinned: KernelSchedule, options: ScheduleOptions) -> None:
    """Checks that a schedule which the kernel already has fits `options`."""
    name = symbol_of(kernel)
    if pinned.target != options.target:
        raise IRError.at(kernel, f"@{name} is scheduled for {pinned.target}, not {options.target}")
    if pinned.alignment > options.alignment:
        needs = f"rows aligned to {pinned.alignment} bytes, not {options.alignment}"
        raise IRError.at(kernel, f"@{name} is scheduled for {needs}")


def check_name(kernel: ir.OpView) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w+|[A-Za-z]", name := symbol_of(kernel), re.ASCII):
        raise IRError.at(kernel, f"a kernel's name must be an identifier, but is '{name}'")


def declare(interface: KernelInterface) -> tuple[ir.OpView, dict[Argument, Value]]:
    """Builds the kernel's function, with its schedule and an empty block. Returns it with its arguments."""

    def type_of(argument: Argument) -> ir.Type:
        if argument.is_pointer:  # Only a memref of static shape is passed as a bare pointer.
            return ir.MemRefType.get([], memory_element(interface.tensor(argument)))
        return f32() if argument.kind == "scalar" else ir.IndexType.get()

    function = func.FuncOp(interface.name, (list(map(type_of, interface.arguments)), []))
    interface.schedule.attach(function)
    return function, dict(zip(interface.arguments, map(Value, function.add_entry_block().arguments)))
