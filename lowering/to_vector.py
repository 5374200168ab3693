"""--norm-to-vector"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, symbol_of
from norm_mlir.dialect.values import Value, index, loop
from norm_mlir.lowering.abi import Argument, Interface
from norm_mlir.lowering.kernel_module import TARGET
from norm_mlir.lowering.rows.addresses import Addresses, memory_element
from norm_mlir.lowering.rows.emitter import RowEmitter
from norm_mlir.lowering.rows.prefetch import warm
from norm_mlir.lowering.rows.slice_loop import emit_slice
from norm_mlir.passes.base import Pass, tidy
from norm_mlir.passes.kernels import KERNEL, kernels
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import SCHEDULE, Schedule
from norm_mlir.passes.schedule.tiling import Layout, misfit
from norm_mlir.passes.targets import find_target

_FRAMES_AN_OP = 4


@dataclass(frozen=True)
class ToVector(Pass):
    """Emit each kernel as loops over rows and chunks, on memrefs, in the vector dialect.

    Needs scheduled row programs. Leaves each kernel's declaration, and its body in a nested module. A vector
    there is a whole chunk, which --norm-to-gpu later deals out to the row's threads.
    """

    name = "norm-to-vector"

    def rewrite(self, op: ir.OpView) -> None:
        modules: dict[tuple[ir.Operation, str], ir.OpView] = {}
        for kernel in kernels(op, self.name):
            program = RowProgram(kernel, self.name)
            schedule = Schedule.of(kernel, self.name)
            _check(kernel, program, schedule)
            if (key := (kernel.parent, schedule.target)) not in modules:
                modules[key] = _add_module(*key)
            with ir.InsertionPoint(body_of(modules[key])), kernel.location, _stack_for(program):
                _emit(program, Interface.of(program, schedule))
            _leave_declaration(kernel)
        for module in modules.values():
            tidy(module)


@contextmanager
def _stack_for(program: RowProgram) -> Iterator[None]:
    """The emitter computes values on demand, so it recurses along the longest chain of ops."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + _FRAMES_AN_OP * len(program.ops))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def _check(kernel: ir.OpView, program: RowProgram, schedule: Schedule) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w+|[A-Za-z]", program.name, re.ASCII):
        raise IRError.at(kernel, f"a kernel's name must be an identifier, but is '{program.name}'")
    layout = Layout(schedule.threads_per_row, schedule.vector_width, schedule.chunks, schedule.resident)
    if reason := misfit(program, layout, schedule.row_length, find_target(schedule.target)):
        raise IRError.at(kernel, f"bad {SCHEDULE}: {reason}")
    passes = 1 if schedule.resident else program.passes
    for name, needed in (("row_length", program.shape[-1]), ("passes", passes)):
        if needed not in (None, found := getattr(schedule, name)):
            raise IRError.at(kernel, f"bad {SCHEDULE}: {name} must be {needed} here, but is {found}")


def _add_module(parent: ir.Operation, target: str) -> ir.OpView:
    symbols = ir.SymbolTable(parent)
    attributes = {"sym_name": ir.StringAttr.get("kernels"), TARGET: ir.StringAttr.get(target)}
    with ir.InsertionPoint(body_of(parent)):
        module = ir.Operation.create("builtin.module", attributes=attributes, regions=1)
    module.regions[0].blocks.append()
    symbols.insert(module)  # This renames it if the name is taken.
    return module


def _leave_declaration(kernel: ir.OpView) -> None:
    declaration = func.FuncOp(
        symbol_of(kernel),
        kernel.type,
        visibility="private",
        loc=kernel.location,
        ip=ir.InsertionPoint(kernel),
    )
    declaration.attributes[KERNEL] = ir.UnitAttr.get()
    kernel.operation.erase()


def _emit(program: RowProgram, interface: Interface) -> None:
    # Only a memref of static shape is passed as a bare pointer.
    types = [
        ir.MemRefType.get([], memory_element(interface.tensor(a))) if a.is_pointer else ir.IndexType.get()
        for a in interface.arguments
    ]
    function = func.FuncOp(interface.name, (types, []))
    interface.schedule.attach(function)
    block = function.add_entry_block()
    arguments = dict(zip(interface.arguments, map(Value, block.arguments)))

    def one_row(row: Value, state: list[Value]) -> list[Value]:
        if program.sums:
            emit_slice(program, interface, arguments, row + arguments[Argument("first_row")])
        else:
            addresses = Addresses(interface, arguments, row)
            if interface.schedule.warm_rows:
                warm(addresses, program.streamed)
            RowEmitter(program, addresses).emit()
        return state

    with ir.InsertionPoint(block):
        loop(index(0), arguments[Argument("rows")], 1, [], one_row)
        func.ReturnOp([])
