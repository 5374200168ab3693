"""Reads a kernel of the tile generator as a plain record: its tensors by role, and its op's attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of
from norm_mlir.dialect.types import Shape, Tensor, is_supported
from norm_mlir.passes.kernels import kind_name

_T = TypeVar("_T")
_OPS: dict[str, type[ops.TileOp]] = {"attention": ops.SplitAttention, "merge": ops.Merge}
"""The op of each kind of tile kernel."""


def is_tiled(kernel: ir.OpView) -> bool:
    return any(isinstance(op, ops.TileOp) for op in body_of(kernel).operations)


@dataclass(frozen=True)
class TileProgram:
    name: str
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operands: dict[str, int]
    """The input that has each role. One input may have several."""
    results: tuple[str, ...]
    """The role of each output."""
    options: dict[str, bool | int | float | str] = field(compare=False)
    """The op's attributes. They are no part of the convention, so an inserted kernel may change them."""

    @staticmethod
    def of(kernel: ir.OpView, pass_name: str) -> "TileProgram":
        kind = kind_name(kernel)
        *body, terminator = body_of(kernel).operations
        found = [op for op in body if not isinstance(op, ops.Modifier)]
        if kind not in _OPS or any(isinstance(op, ops.Attention) for op in found):
            raise IRError.at(
                kernel, f"--{pass_name} needs attention to be split; run --norm-split-sums first"
            )
        arguments, wanted = list(body_of(kernel).arguments), _OPS[kind].OPERATION_NAME
        if list(map(name_of, found)) != [wanted] or list(terminator.operands) != list(found[0].results):
            raise IRError.at(kernel, f"a kernel of the kind {kind} must return the results of one '{wanted}'")
        if not all(is_supported(argument.type) for argument in arguments):
            raise IRError.at(kernel, f"a kernel of the kind {kind} takes only tensors")
        (op,) = found
        return TileProgram(
            symbol_of(kernel),
            kind,
            tuple(map(Tensor.of, arguments)),
            tuple(map(Tensor.of, op.results)),
            {role: arguments.index(value) for role, value in op.tensors.items()},
            op.result_roles[: len(op.results)],
            {name: op.option(name) for name in op.known if name in op.attributes},
        )

    def by_role(self, inputs: Sequence[_T]) -> dict[str, _T]:
        return {role: inputs[position] for role, position in self.operands.items()}

    @property
    def types(self) -> dict[str, Tensor]:
        return self.by_role(self.inputs) | dict(zip(self.results, self.outputs))

    @property
    def shapes(self) -> dict[str, Shape]:
        """The declared shape of each operand."""
        return self.by_role([tensor.shape for tensor in self.inputs])

    @property
    def read(self) -> tuple[int, ...]:
        """The inputs that are passed as pointers. One whose place a result takes is passed as that result."""
        return tuple(sorted({at for role, at in self.operands.items() if role not in self.results}))
