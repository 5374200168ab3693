"""Reads the functions of a fused module as lists of launches."""

from collections.abc import Mapping

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.ops import NormOp
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of
from norm_mlir.dialect.types import Tensor, is_supported
from norm_mlir.passes.kernels import is_kernel
from norm_mlir.runtime.function import Graph, Step
from norm_mlir.runtime.kernel import Kernel


def argument_names(function: ir.OpView) -> list[str]:
    """Such as `argument 1 (weight)`. MLIR forgets SSA names, so the name is the role in the first norm op."""
    names = []
    for position, argument in enumerate(body_of(function).arguments):
        uses = [use for use in argument.uses if isinstance(use.owner, NormOp)]
        role = f" ({uses[-1].owner.roles[uses[-1].operand_number]})" if uses else ""
        names.append(f"argument {position}{role}")
    return names


def read_graph(function: ir.OpView, kernels: Mapping[str, Kernel], names: list[str]) -> Graph:
    """Raises an `IRError` at the first thing in `function` that is not a launch of one of `kernels`."""
    for argument in body_of(function).arguments:
        if not is_supported(argument.type):
            raise IRError.at(function, f"@{symbol_of(function)} cannot run: it takes {argument.type}")
    arguments = tuple(map(Tensor.of, body_of(function).arguments))
    steps: list[Step] = []
    names = list(names)

    def follow(callee: ir.OpView, operands: list[int], callers: tuple[ir.OpView, ...]) -> list[int]:
        if is_kernel(callee):
            kernel, first = kernels[symbol_of(callee)], len(names)
            steps.append(Step(kernel, tuple(operands)))
            names.extend(f"result {position} of @{kernel.name}" for position in range(len(kernel.outputs)))
            return list(range(first, len(names)))
        if callee.is_external or callee in callers:
            raise IRError.at(callee, f"@{symbol_of(callee)} cannot run: it has no body, or calls itself")
        numbers = dict(zip(body_of(callee).arguments, operands))
        for op in body_of(callee).operations:
            if name_of(op) == "func.return":
                break
            if name_of(op) != "func.call":
                raise IRError.at(op, f"@{symbol_of(function)} cannot run: '{name_of(op)}' is not a norm op")
            target = ir.SymbolTable(callee.parent)[op.callee.value]
            results = follow(target, [numbers[operand] for operand in op.operands], (*callers, callee))
            numbers.update(zip(op.results, results))
        return [numbers[operand] for operand in op.operands]

    returned = follow(function, list(range(len(arguments))), ())
    return Graph(arguments, tuple(steps), tuple(returned), tuple(names))
