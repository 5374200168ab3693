"""Reads the functions of a fused module as lists of launches."""

from collections.abc import Mapping
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.ops import NormOp
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of
from norm_mlir.dialect.types import Tensor, is_argument
from norm_mlir.passes.kernels import is_kernel
from norm_mlir.runtime.function import CallGraph, KernelCall
from norm_mlir.runtime.kernel import Kernel

MAX_CALL_DEPTH = 128
MAX_LAUNCHES = 1 << 16

_TOO_DEEP = f"its calls nest more than {MAX_CALL_DEPTH} deep, which is the limit"


def argument_names(function: ir.OpView) -> list[str]:
    """Returns names for errors, such as `argument 1 (weight)`, from each one's role in its first norm op."""
    names = []
    for position, argument in enumerate(body_of(function).arguments):
        uses = [use for use in argument.uses if isinstance(use.owner, NormOp)]
        role = f" ({list(uses[-1].owner.roles)[uses[-1].operand_number]})" if uses else ""
        names.append(f"argument {position}{role}")
    return names


@dataclass(frozen=True)
class _Body:
    """The kernel calls that one function makes, with values numbered as in a `CallGraph`."""

    steps: tuple[KernelCall, ...]
    returned: tuple[int, ...]
    depth: int
    """How deep the calls inside it nest."""


class PastLimitError(IRError):
    """A function that consists of launches, but is too deep or too long to run."""


class _CannotRun(Exception):
    """A function that is not made of launches. The arguments are the op at fault and the reason."""


class _PastLimit(_CannotRun):
    """A function that is past the limit on depth or on launches."""


class GraphReader:
    """Reads each function of a module once, however many calls reach it."""

    def __init__(self, module: ir.Module, kernels: Mapping[str, Kernel]) -> None:
        self._symbols, self._kernels = ir.SymbolTable(module.operation), kernels
        self._bodies: dict[str, _Body | _CannotRun] = {}

    def read(self, function: ir.OpView, names: list[str]) -> CallGraph:
        """Raises an `IRError` at the first thing in `function` that is not a launch of a kernel."""
        try:
            for argument in body_of(function).arguments:
                if not is_argument(argument.type):
                    raise _CannotRun(function, f"it takes {argument.type}")
            body = self._body(symbol_of(function), ())
            if ir.F32Type.get() in function.type.results:
                raise _CannotRun(function, "it returns f32")
        except _CannotRun as refusal:
            op, reason = refusal.args
            error = IRError.at(op, f"@{symbol_of(function)} cannot run: {reason}")
            raise (PastLimitError(error.diagnostics) if isinstance(refusal, _PastLimit) else error) from None
        kernels = [step.kernel for step in body.steps]
        results = [f"result {i} of @{kernel.name}" for kernel in kernels for i in range(len(kernel.outputs))]
        arguments = tuple(map(Tensor.of, body_of(function).arguments))
        return CallGraph(arguments, body.steps, body.returned, (*names, *results))

    def _body(self, name: str, callers: tuple[str, ...]) -> _Body:
        if name not in self._bodies:
            try:
                self._bodies[name] = self._new_body(name, callers)
            except _CannotRun as refusal:
                if refusal.args[1] == _TOO_DEEP:  # That may be the callers' fault alone.
                    raise
                self._bodies[name] = refusal
        if isinstance(body := self._bodies[name], _CannotRun):
            raise type(body)(*body.args)
        return body

    def _new_body(self, name: str, callers: tuple[str, ...]) -> _Body:
        function = self._symbols[name]
        if function.is_external or name in callers:
            raise _CannotRun(function, f"@{name} has no body, or calls itself")
        if not is_kernel(function):
            return self._inlined(function, (*callers, name))
        kernel, count = self._kernels[name], len(function.arguments)
        results = kernel.finished or range(count, count + len(kernel.outputs))
        return _Body((KernelCall(kernel, tuple(range(count))),), tuple(results), 0)

    def _inlined(self, function: ir.OpView, callers: tuple[str, ...]) -> _Body:
        numbers = {argument: number for number, argument in enumerate(body_of(function).arguments)}
        steps, count, depth = list[KernelCall](), len(numbers), 0
        for op in body_of(function).operations:
            if name_of(op) == "func.return":
                break
            if name_of(op) != "func.call":
                raise _CannotRun(op, f"'{name_of(op)}' is not a norm op")
            callee = self._body(op.callee.value, callers) if len(callers) <= MAX_CALL_DEPTH else None
            if callee is None or (depth := max(depth, callee.depth + 1)) > MAX_CALL_DEPTH:
                raise _PastLimit(op, _TOO_DEEP)
            if len(steps) + len(callee.steps) > MAX_LAUNCHES:
                raise _PastLimit(op, f"it makes more than {MAX_LAUNCHES} launches, which is the limit")
            first, count = count, count + sum(len(step.kernel.outputs) for step in callee.steps)
            here = [*(numbers[operand] for operand in op.operands), *range(first, count)]
            steps += [KernelCall(step.kernel, tuple(here[i] for i in step.operands)) for step in callee.steps]
            numbers.update(zip(op.results, (here[i] for i in callee.returned)))
        return _Body(tuple(steps), tuple(numbers[operand] for operand in op.operands), depth)
