"""`compile`, and the program that it returns."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session, to_bytecode
from norm_mlir.dialect.diagnostics import IRError, Source, located_in
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.rewriting import name_of, symbol_of, walk
from norm_mlir.dialect.untrusted_ir import admit
from norm_mlir.lowering.pipeline.stages import outline
from norm_mlir.passes import targets
from norm_mlir.passes.kernels import PARTS, is_kernel, kind_name, require_kernels
from norm_mlir.passes.linear_program import LINEAR
from norm_mlir.passes.parts import parts_of
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.passes.tile_program import is_tiled
from norm_mlir.runtime.call_graph import GraphReader, argument_names
from norm_mlir.runtime.function import CompiledFunction
from norm_mlir.runtime.joint_kernel import JointKernel
from norm_mlir.runtime.kernel import JitKernel, Kernel
from norm_mlir.runtime.linear_kernel import JitLinear
from norm_mlir.runtime.machine import Machine, default_target
from norm_mlir.runtime.tile_kernel import AttentionKernel, MergeKernel

_TILE_KERNELS = {"merge": MergeKernel, LINEAR: JitLinear}


class UnknownFunctionError(NormError, KeyError):
    __str__ = NormError.__str__


class Program(Mapping[str, CompiledFunction]):
    """The functions of a module that consist of norm ops, by name.

    Where a function also holds other ops, as an imported model does, its kernels are listed in its place.
    """

    def __init__(self, module: ir.Module, machine: Machine, source: Source, tuning: Tuning) -> None:
        self.target = machine.target.name
        self._functions: dict[str, CompiledFunction] = {}
        self._refused: dict[str, IRError] = {}
        with session(), located_in(source):
            require_kernels(module.operation)
            names = {symbol_of(function): argument_names(function) for function in _functions(module)}
            outline(module, "fused")
            fused = _functions(module)
            names = {symbol_of(function): argument_names(function) for function in fused} | names
            clusters = {symbol_of(function) for function in fused if is_kernel(function)}
            outline(module, "decomposed")
            outline(module, "split")
            functions = _functions(module)
            kernels = {symbol_of(f): _kernel(f, machine, source, tuning) for f in functions if is_kernel(f)}
            callees, reader = {}, GraphReader(module, kernels)
            for function in functions:
                if (name := symbol_of(function)) not in names:
                    continue  # It is half of a kernel that was split.
                callees[name] = {call.callee.value for call in walk(function, "func.call")}
                try:
                    self._functions[name] = CompiledFunction(
                        name, reader.read(function, names[name]), machine
                    )
                except IRError as error:
                    self._refused[name] = type(error)(error.diagnostics, source)
        covered = clusters & {callee for name in self._functions for callee in callees[name]}
        self._listed = [name for name in self._functions if name not in covered]

    def __getitem__(self, name: str) -> CompiledFunction:
        if not isinstance(name, str):
            raise UnknownFunctionError(f"a function's name must be a string, but is {name!r}")
        if name in self._refused:
            refusal = self._refused[name]
            raise UnknownFunctionError(f"{refusal}\nthese can run: {', '.join(self._listed) or 'none'}")
        if name not in self._functions:
            raise UnknownFunctionError(unknown("function", name, self._listed))
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __repr__(self) -> str:
        return f"<norm_mlir program for {self.target}: {', '.join(self._listed)}>"


def _kernel(function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> Kernel:
    if is_tiled(function):
        return _TILE_KERNELS.get(kind_name(function), AttentionKernel)(function, machine, source, tuning)
    if PARTS not in function.attributes:
        return JitKernel(function, machine, source, tuning)
    with parts_of(function) as parts:
        return JointKernel(function, parts, machine, source, tuning)


def _functions(module: ir.Module) -> list[ir.OpView]:
    return [op for op in module.body.operations if name_of(op) == "func.func" and not op.is_external]


def compile(
    code: Any,
    target: str | None = None,
    *,
    simulate: bool = False,
    tuning: str | os.PathLike[str] | Tuning | None = None,
) -> Program:
    """Compiles MLIR text, bytecode or a module, which is left as it was.

    `target` defaults to this machine's GPU, or else to the CPU. With `simulate`, an AMD target's machine code
    (gfx942's by default) runs in the simulator. Machine code is generated at a function's first call.
    `tuning` names a file of schedules, written by norm-tune or by hand.
    """
    machine, pinned = machine_for(target, simulate), as_tuning(tuning)
    with session():
        if isinstance(code, ir.Module | ir.Operation | ir.OpView):
            code, source = to_bytecode(code.operation), Source()
        elif not isinstance(code, str | bytes):
            raise NormError(f"code must be MLIR text, bytecode or a module, but is {type(code).__name__}")
        elif isinstance(code, str) and re.fullmatch(r"(?!//).+\.mlir(bc)?", code):
            raise NormError(f"code must be the IR itself, but looks like a path; pass the contents of {code}")
        else:
            code, source = admit(code)
        with located_in(source):
            return Program(parse(code), machine, source, pinned)


def machine_for(target: str | None, simulate: bool) -> Machine:
    if target is None:
        target = targets.DEFAULT if simulate else default_target()
    return Machine(targets.find_target(target), simulate)
