"""Turns the kernels of an IR file into library functions, which C calls by name through `norm_launch`."""

from collections.abc import Iterator

from norm_mlir._aot.functions import Function, read_kernel
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.lowering.pipeline.stages import outline
from norm_mlir.passes.kernels import free_identifier, is_kernel, require_kernels
from norm_mlir.passes.targets import Target

_MAX_STEM = 100
"""The longest stem, which leaves room in a file name for the bucket and the target."""


def model_functions(code: str | bytes, target: Target) -> list[Function]:
    """Returns a function for each kernel, named after it and after each function that only calls it."""
    found: dict[str, Function] = {}
    with session():
        module = parse(code)
        require_kernels(module.operation)
        for nested in walk(module.operation, "builtin.module")[1:]:
            raise IRError.at(nested, "norm-gen takes one module's functions, but this module is nested")
        outline(module, "fused")
        outline(module, "decomposed")
        for op in walk(module.operation, "norm.sum_rows"):
            why = "a sum over rows, such as a weight's gradient, takes two launches and a workspace"
            raise IRError.at(op, f"norm-gen cannot build this: {why}")
        for op in walk(module.operation, "norm.pool"):
            why = "a GroupNorm whose groups have several rows takes two launches"
            raise IRError.at(op, f"norm-gen cannot build this: {why}")
        functions = walk(module.operation, "func.func")
        for kernel in filter(is_kernel, functions):
            names = (*_wrappers(kernel, functions), symbol_of(kernel))
            if any("\0" in name for name in names):
                raise IRError.at(kernel, "C cannot spell a function's name that holds a zero byte")
            # Some file systems ignore case.
            stem = free_identifier(names[0], lambda stem: stem.lower() in found, _MAX_STEM)
            found[stem.lower()] = Function(names, stem, *read_kernel(kernel, target))
    return list(found.values())


def _wrappers(kernel: ir.OpView, functions: list[ir.OpView]) -> Iterator[str]:
    for function in functions:
        body = [] if function.is_external else list(body_of(function).operations)
        if (
            list(map(name_of, body)) == ["func.call", "func.return"]
            and body[0].callee.value == symbol_of(kernel)
            and list(body[0].operands) == list(body_of(function).arguments)
            and list(body[0].results) == list(body[1].operands)
        ):
            yield symbol_of(function)
