"""A joint kernel of a program: its parts are checked and planned one by one, and launched together."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import to_bytecode
from norm_mlir.dialect.diagnostics import IRError, Source
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.kernel import JitKernel, Plan, alignment_of
from norm_mlir.runtime.machine import Machine
from norm_mlir.runtime.overlap import share_memory
from norm_mlir.runtime.planning import join_launches, plan_launches
from norm_mlir.runtime.shapes import KernelShapes, Sizes

_T = TypeVar("_T")


class JointKernel(JitKernel):
    """It numbers its inputs and outputs through all the parts, as the kernel's signature does."""

    def __init__(
        self,
        function: ir.OpView,
        parts: Sequence[ir.OpView],
        machine: Machine,
        source: Source,
        tuning: Tuning,
    ) -> None:
        super().__init__(parts[0], machine, source, tuning)
        self.name, self._bytecode = function.name.value, to_bytecode(function.operation)
        programs = [RowProgram(part, "norm-schedule") for part in parts]
        if not all(program.shape[-1] for program in programs):
            raise IRError.at(function, "kernels that share a launch need static row lengths")
        self._parts = list(map(KernelShapes, programs))
        self._input_at = [(part, i) for part in self._parts for i in range(len(part.inputs))]
        self._output_at = [(part, i) for part in self._parts for i in range(len(part.outputs))]
        self.inputs = tuple(part.inputs[i] for part, i in self._input_at)
        self.outputs = tuple(part.outputs[i] for part, i in self._output_at)
        self.used = [position for position, (part, i) in enumerate(self._input_at) if i in part.used]
        self.scalars = [position for position, (part, i) in enumerate(self._input_at) if i in part.scalars]
        self.caches = {
            position: self._input_at.index((part, part.caches[i]))
            for position, (part, i) in enumerate(self._output_at)
            if i in part.caches
        }

    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        for part in self._parts:
            part.check(_share(part, self._input_at, shapes), _share(part, self._input_at, names))

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        each = (part.result_shapes(_share(part, self._input_at, shapes), slices) for part in self._parts)
        return list(itertools.chain(*each))

    def can_write(self, position: int, view: View) -> bool:
        part, own = self._output_at[position]
        return part.can_write(own, view)

    def would_overwrite(self, position: int, operand: View, output: int, result: View) -> bool:
        """Parts run in any order, so none may write where another reads, not even in place."""
        (reader, own), (writer, own_output) = self._input_at[position], self._output_at[output]
        if reader is not writer:
            return share_memory(operand, result)
        return reader.would_overwrite(own, operand, own_output, result)

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        return all(0 in _share(part, self._input_at, inputs)[part.x].shape for part in self._parts)

    def _plan(
        self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View], device: int
    ) -> Plan:
        tensors = [
            (_share(part, self._input_at, inputs), _share(part, self._output_at, outputs))
            for part in self._parts
        ]
        shapes = [part.rows_of(read[part.x].shape) for part, (read, _) in zip(self._parts, tensors)]
        entries = (entry for shape in shapes for entry in self._tuned(shape).entries)
        tuning = Tuning.of(entries)
        executable = self._executable(0, MAX_ACCESS, tuning)
        interfaces = executable.rows
        alignment = min(alignment_of(each.pointers(*own), each) for each, own in zip(interfaces, tensors))
        executable = self._executable(0, alignment, tuning)
        launches = [
            plan_launches(each, *own, max(executable.rows_per_launch(math.prod(shape[:-1]), shape[-1]), 1))
            for each, own, shape in zip(executable.rows, tensors, shapes)
        ]
        planned = join_launches(executable.rows, launches)
        return Plan(executable, executable.bind(planned, views, device))


def _share(part: KernelShapes, owners: Sequence[tuple[KernelShapes, int]], every: Sequence[_T]) -> list[_T]:
    """Returns those of a joint kernel's inputs or outputs that are this part's."""
    return [each for each, (owner, _) in zip(every, owners) if owner is part]
