"""The --norm-to-vector pass, which emits each scheduled kernel as loops in the vector dialect."""

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.rewriting import before, body_of, symbol_of
from norm_mlir.lowering.kernel_module import TARGET
from norm_mlir.lowering.kinds import keep_kind, kind_of
from norm_mlir.passes.base import Pass, tidy
from norm_mlir.passes.kernels import KERNEL, kernels


class ToVector(Pass):
    """Emit each kernel as loops over rows and chunks, on memrefs, in the vector dialect.

    Needs scheduled row programs. Leaves each kernel's declaration, and its body in a nested module. A vector
    there is a whole chunk, which --norm-to-gpu later deals out to the row's threads.
    """

    name = "norm-to-vector"

    def rewrite(self, op: ir.OpView) -> None:
        modules: dict[tuple[ir.Operation, str], ir.OpView] = {}
        for kernel in kernels(op, self.name):
            kind = kind_of(kernel)
            if (key := (kernel.parent, kind.interface(kernel).target)) not in modules:
                modules[key] = _add_module(*key)
            with ir.InsertionPoint(body_of(modules[key])), kernel.location:
                for function in kind.emit(kernel):
                    keep_kind(kernel, function)
            _leave_declaration(kernel)
        for module in modules.values():
            tidy(module)


def _add_module(parent: ir.Operation, target: str) -> ir.OpView:
    symbols = ir.SymbolTable(parent)
    attributes = {"sym_name": ir.StringAttr.get("kernels"), TARGET: ir.StringAttr.get(target)}
    with ir.InsertionPoint(body_of(parent)):
        module = ir.Operation.create("builtin.module", attributes=attributes, regions=1)
    module.regions[0].blocks.append()
    symbols.insert(module)  # This renames it if the name is taken.
    return module


def _leave_declaration(kernel: ir.OpView) -> None:
    with before(kernel):
        declaration = func.FuncOp(symbol_of(kernel), kernel.type, visibility="private")
    declaration.attributes[KERNEL] = ir.UnitAttr.get()
    kernel.operation.erase()
