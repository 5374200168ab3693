"""--norm-to-vector"""

import re
from dataclasses import dataclass

from norm_mlir.dialect.bindings import arith, func, ir, memref
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, symbol_of
from norm_mlir.dialect.types import Tensor
from norm_mlir.dialect.values import Value, index, integer, loop
from norm_mlir.lowering.interface import Argument, Interface, strided_axes
from norm_mlir.lowering.kernel_module import TARGET
from norm_mlir.lowering.row_emitter import emit_row
from norm_mlir.passes.base import Pass, tidy
from norm_mlir.passes.kernels import KERNEL, kernels
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import SCHEDULE, Schedule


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
            with ir.InsertionPoint(body_of(modules[key])), kernel.location:
                _Kernel(program, Interface.of(program, schedule)).emit()
            _leave_declaration(kernel)
        for module in modules.values():
            tidy(module)


def _check(kernel: ir.OpView, program: RowProgram, schedule: Schedule) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w+|[A-Za-z]", program.name, re.ASCII):
        raise IRError.at(kernel, f"a kernel's name must be an identifier, but is '{program.name}'")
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


class _Kernel:
    """The function around a row: its arguments, the loop over rows, and each operand's address."""

    def __init__(self, program: RowProgram, interface: Interface) -> None:
        self._program, self._interface = program, interface
        self._tensors = {"input": interface.inputs, "output": interface.outputs}
        self._arguments: dict[Argument, Value] = {}

    def emit(self) -> None:
        interface = self._interface
        function = func.FuncOp(interface.name, (list(map(self._type, interface.arguments)), []))
        interface.schedule.attach(function)
        block = function.add_entry_block()
        self._arguments = dict(zip(interface.arguments, map(Value, block.arguments)))
        with ir.InsertionPoint(block):
            loop(index(0), self._arguments[Argument("rows")], 1, [], self._row)
            func.ReturnOp([])

    def _type(self, argument: Argument) -> ir.Type:
        if argument.kind in self._tensors and argument.index is not None:
            # Only a memref of static shape is passed as a bare pointer.
            return ir.MemRefType.get([], self._tensors[argument.kind][argument.index].element.type)
        return ir.IndexType.get()

    def _size(self, axis: int) -> Value:
        last = axis == len(self._program.shape) - 1
        size = self._interface.schedule.row_length or None if last else self._program.shape[axis]
        # A kernel with an empty axis is never launched, but must not divide by a constant 0.
        return self._arguments[Argument("size", self._program.x, axis)] if size is None else index(size or 1)

    def _row(self, row: Value, _: list[Value]) -> list[Value]:
        length, indices = self._size(len(self._program.shape) - 1), self._indices(row)
        inputs = {i: self._view(Argument("input", i), indices, length) for i in self._program.used}
        outputs = [
            self._view(Argument("output", i), indices, length) for i in range(len(self._program.outputs))
        ]
        emit_row(self._program, self._interface.schedule, inputs, outputs, length)
        return []

    def _indices(self, row: Value) -> list[Value]:
        """The row's index on each leading axis. GPUs divide in software, and far faster in 32 bits."""
        axes = len(self._program.shape) - 1
        if axes <= 1:
            return [row] * axes
        rest, indices = row.apply(arith.index_castui, integer(32)), []
        for axis in range(axes - 1, 0, -1):
            size = self._size(axis).apply(arith.index_castui, integer(32))
            indices.append(rest % size)
            rest = rest // size
        return [part.apply(arith.index_castui, row.type) for part in (rest, *reversed(indices))]

    def _view(self, pointer: Argument, indices: list[Value], length: Value) -> ir.Value:
        """The operand's current row."""
        assert pointer.index is not None
        tensor: Tensor = self._tensors[pointer.kind][pointer.index]
        missing_axes = len(self._program.shape) - len(tensor.shape)
        offset = index(0)
        for axis in strided_axes(tensor):
            stride = Argument(
                "input_stride" if pointer.kind == "input" else "output_stride", pointer.index, axis
            )
            offset += indices[missing_axes + axis] * self._arguments[stride]
        size = index(1) if tensor.shape[-1:] in ((), (1,)) else length
        dynamic = ir.ShapedType.get_dynamic_size()
        type_ = ir.MemRefType.get([dynamic], tensor.element.type, ir.StridedLayoutAttr.get(dynamic, [1]))
        base = self._arguments[pointer].ir
        return memref.reinterpret_cast(type_, base, [offset.ir], [size.ir], [], [dynamic], [dynamic], [1])
