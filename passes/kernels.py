"""Finds the kernels of a module, and tells how far each has been lowered."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.limits import MAX_KERNEL_OPS
from norm_mlir.dialect.ops import LAYER_OPS, Store, TileOp
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, users, walk
from norm_mlir.passes.base import FunctionPass

KERNEL = "norm.kernel"
"""Marks a function that becomes one launch."""
KIND = "norm.kind"
"""On a kernel: the name of its kind. Without it, a kernel is of the kind `rows`."""
PARTS = "norm.parts"
"""On a joint kernel: for each of its parts, how many of the arguments and of the results belong to it."""

LAYER_OP_NAMES = tuple(op.OPERATION_NAME for op in LAYER_OPS)
DECOMPOSED_NAMES = tuple(op.OPERATION_NAME for op in LAYER_OPS if not issubclass(op, Store | TileOp))
"""The layer ops that --norm-decompose expands."""


def is_kernel(op: ir.OpView) -> bool:
    return name_of(op) == "func.func" and KERNEL in op.attributes


def kind_name(kernel: ir.OpView) -> str:
    return str(kernel.attributes.get(KIND, "rows")).strip('"')


def add_kernel(inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.OpView:
    """Creates an empty kernel with the types of these values. The caller must then call `name_kernel`."""
    signature = [value.type for value in inputs], [value.type for value in results]
    kernel = func.FuncOp("kernel", signature, visibility="private")
    kernel.attributes[KERNEL] = ir.UnitAttr.get()
    kernel.add_entry_block()
    return kernel


def name_kernel(kernel: ir.OpView, name: str, symbols: ir.SymbolTable) -> None:
    """Gives a kernel a free name based on `name`. It is an identifier, as assembly symbols must be."""
    ir.SymbolTable.set_symbol_name(kernel, free_identifier(name, symbols.__contains__))
    symbols.insert(kernel)


def free_identifier(name: str, is_taken: Callable[[str], bool], longest: int | None = None) -> str:
    """Turns any text into an unused identifier, of `longest` characters plus a number if one is needed."""
    stem = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)[:longest]
    candidates = (f"{stem}_{number}" if number else stem for number in itertools.count())
    return next(itertools.filterfalse(is_taken, candidates))


def require_tensors(kernel: ir.OpView, pass_name: str) -> None:
    """Refuses a kernel that has left the tensor stages."""
    if kernel.is_external:
        raise IRError.at(
            kernel, f"--{pass_name} works on tensors, but @{symbol_of(kernel)} is past --norm-to-vector"
        )


def require_decomposed(kernel: ir.OpView, pass_name: str) -> None:
    for op in walk(kernel, *DECOMPOSED_NAMES):
        raise IRError.at(
            op, f"--{pass_name} needs a row program, not '{name_of(op)}'; run --norm-decompose first"
        )


def kernels(root: ir.OpView, pass_name: str) -> Iterator[ir.OpView]:
    """Yields the kernels in `root`. Raises if a norm op is outside a kernel, or a kernel is lowered."""
    for function in walk(root, "func.func"):
        if not is_kernel(function):
            for op in walk(function, *LAYER_OP_NAMES):
                raise IRError.at(
                    op, f"--{pass_name} needs '{name_of(op)}' in a kernel; run --norm-fuse first"
                )
        else:
            require_tensors(function, pass_name)
            if (count := len(body_of(function).operations)) > MAX_KERNEL_OPS:
                size = f"@{symbol_of(function)} has {count} ops, but a kernel's limit is {MAX_KERNEL_OPS}"
                raise IRError.at(function, f"{size}; without {KERNEL}, it is cut into several")
            yield function


class KernelPass(FunctionPass):
    """A pass that takes each kernel by itself."""

    def rewrite(self, op: ir.OpView) -> None:
        for kernel in kernels(op, self.name):
            self.rewrite_function(kernel)


def require_kernels(module: ir.Operation) -> None:
    """Refuses a module that would compile to nothing, or that has left the tensor stages."""
    functions = [function for function in walk(module, "func.func") if is_kernel(function)]
    for function in functions:
        if function.is_external:
            raise IRError.at(function, "this IR is already lowered; give the IR from before --norm-to-vector")
    found = walk(module, *LAYER_OP_NAMES)
    if found and not functions and not any(users(result) for op in found for result in op.results):
        raise IRError.at(found[0], "there is nothing to compile: no norm op's result is used")
    if not functions and not found:
        holds_torch = any(name_of(op).startswith(("torch.", "linalg.")) for op in walk(module))
        hint = "; run --norm-raise or norm-import first" if holds_torch else ""
        raise IRError.at(module, f"the module has no norm ops to compile{hint}")
