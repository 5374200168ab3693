"""The cases of linear layers in norm-bench and norm-tune, and the shapes of their inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import build_function, build_op
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.dialect.types import Element, Tensor, format_shape
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import kernels
from norm_mlir.passes.linear_program import LinearProgram, read_linears
from norm_mlir.runtime.shapes import Sizes, sizes_within

_SMALL = ((4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072))
_LARGE = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
"""N and K of a layer's four products in Qwen3-0.6B and Qwen3-8B, with Q, K and V packed, and gate and up."""
_ROWS, _ROWS_ON_CPU = (1, 8, 16, 32), (1, 4, 8, 16)


def linear_shapes(program: LinearProgram, rows: int, columns: int) -> list[Sizes]:
    """Returns a shape for each input. The last dynamic leading axis gets `rows`, and N and K `columns`."""
    *declared, length = program.x.shape
    batch = max((axis for axis, size in enumerate(declared) if size is None), default=0)
    leading = [size or (rows if axis == batch else 1) for axis, size in enumerate(declared)]
    shapes = [tuple(size or columns for size in type_.shape) for type_ in program.inputs]
    for side in (program.prologue, *program.epilogues):
        whole = (*leading, shapes[side.weights[0]][0] if side.weights else length or columns)
        for position in side.inputs:
            shapes[position] = sizes_within(program.inputs[position].shape, whole)
    return shapes


@dataclass(frozen=True)
class LinearCase:
    suite: str
    name: str
    text: str
    """The IR of one function, whose symbol is `name`."""
    program: LinearProgram
    shapes: list[Sizes]
    reference: Reference

    @staticmethod
    def of(suite: str, function: ir.OpView, size: tuple[int, int]) -> "LinearCase":
        """`function` is one kernel, and `size` has the rows and the columns of its dynamic axes."""
        module = parse(text := function.get_asm(use_local_scope=True))
        for step in (Fuse(), Decompose()):
            step.run(module.operation)
        program = read_linears(next(kernels(module.operation, Fuse.name)), Fuse.name)
        shapes = linear_shapes(program, *size)
        return LinearCase(suite, symbol_of(function), text, program, shapes, Reference(function))

    @property
    def shape(self) -> Sizes:
        return self.shapes[self.program.operands["x"]]

    @property
    def element(self) -> Element:
        return self.program.weight

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size(self) -> str:
        """The rows, K, and the N of all its weights."""
        width = sum(self.shapes[position][0] for position in self.program.weights)
        return format_shape((self.rows, self.shape[-1], width))

    @property
    def title(self) -> str:
        return f"{self.name} {self.size}"

    @property
    def bytes_moved(self) -> int:
        """The bytes of its inputs, beside which those of its results are nothing."""
        return sum(
            math.prod(shape) * each.element.size for shape, each in zip(self.shapes, self.program.inputs)
        )


def linear_case(rows: int, width: int, length: int, element: Element) -> LinearCase:
    """Its N is dynamic, so that a check can take a few of the weight's rows."""
    types, result = [Tensor((None, length), element)] * 2, Tensor((None, None), element)
    with session():
        module = ir.Module.create()
        function = build_function(
            module, None, types, lambda given: build_op(ops.Linear, given, [result], {})
        )
        return LinearCase.of("linear", function, (rows, width))


def linear_suite(element: Element, is_gpu: bool) -> Iterator[LinearCase]:
    sizes = product(_ROWS, _SMALL + _LARGE) if is_gpu else product(_ROWS_ON_CPU, _SMALL)
    return (linear_case(rows, width, length, element) for rows, (width, length) in sizes)
