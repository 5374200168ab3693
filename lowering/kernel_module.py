"""Finds and checks the nested module that holds the kernels from --norm-to-vector on."""

from collections.abc import Callable, Iterator

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import body_of, name_of, walk
from norm_mlir.passes.kernels import LAYER_OP_NAMES, is_kernel
from norm_mlir.passes.targets import Target, find_target

TARGET = "norm.target"
"""Marks the nested module, and names its target."""

_MADE_BY = {"func.func": "norm-to-vector", "gpu.func": "norm-to-gpu"}


def kernel_modules(root: ir.OpView) -> list[ir.OpView]:
    return [op for op in walk(root, "builtin.module", "gpu.module") if TARGET in op.attributes]


def target_of(module: ir.OpView) -> Target:
    try:
        return find_target(getattr(module.attributes[TARGET], "value", ""))
    except NormError as error:
        raise IRError.at(module, str(error)) from None


def functions_of(module: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(module).operations if name_of(op).endswith(".func")]


def expect(
    root: ir.OpView, pass_name: str, function: str, applies: Callable[[Target], bool]
) -> Iterator[tuple[ir.OpView, Target]]:
    """Yields the kernel modules in `root`, which must hold `function` ops for a target that `applies`."""
    too_early = f"--{pass_name} needs the output of --{_MADE_BY[function]}; run that first"
    for op in walk(root, "func.func", *LAYER_OP_NAMES):
        if name_of(op) != "func.func" or (is_kernel(op) and not op.is_external):
            raise IRError.at(op, too_early)
    for module in kernel_modules(root):
        target = target_of(module)
        if not applies(target):
            raise IRError.at(module, f"--{pass_name} does not apply to kernels scheduled for {target.name}")
        for op in functions_of(module):
            if name_of(op) == "func.func" != function:
                raise IRError.at(op, too_early)
            if name_of(op) != function:
                raise IRError.at(op, f"--{pass_name} needs {function} kernels, but these are lowered further")
        yield module, target
