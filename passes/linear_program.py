"""Reads a kernel of linear layers: the row program before its products, and those after them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, producer, symbol_of
from norm_mlir.dialect.types import (
    BF16,
    E5M2,
    E5M2_FNUZ,
    F16,
    F32,
    Element,
    Tensor,
    broadcasts_to,
    format_shape,
    is_supported,
    per_row,
    shape_of,
)
from norm_mlir.passes.kernels import require_decomposed
from norm_mlir.passes.row_program import check_row_op
from norm_mlir.passes.tile_program import TileProgram

_Sizes = tuple[int, ...]

LINEAR = "linear"
"""The name of this kind of kernel."""
MAX_TOGETHER = 2
"""The most weights whose products one epilogue may combine. Each holds its own tile in registers."""
REDUCTIONS = ("mean", "amax", "amaxnum", "or")


class Side(NamedTuple):
    """The tensors that one row program of the kernel reads and writes, by their positions."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    weights: tuple[int, ...] = ()
    """For an epilogue, the weights whose products it takes. They have one shape."""


@dataclass(frozen=True)
class LinearProgram(TileProgram):
    """The input with the role `x` has the shape of the rows that are multiplied."""

    prologue: Side
    epilogues: tuple[Side, ...]
    reductions: int
    factor: Element
    """The 16-bit type in which the matrix unit gets both factors."""
    has_plain_x: bool
    """Whether x is an input of that type, and the prologue stores nothing."""
    has_stable_weights: bool

    @property
    def x(self) -> Tensor:
        return self.inputs[self.operands["x"]]

    @property
    def weights(self) -> list[int]:
        return [position for side in self.epilogues for position in side.weights]

    @property
    def weight(self) -> Element:
        return self.inputs[self.weights[0]].element

    @property
    def together(self) -> int:
        """How many weights each workgroup multiplies by."""
        return len(self.epilogues[0].weights)

    def sides(self, shapes: Sequence[_Sizes]) -> list[tuple[Side, _Sizes]]:
        """Returns the prologue and each epilogue with the shape of its rows, given those of the inputs."""
        x = shapes[self.operands["x"]]
        return [(self.prologue, x), *((s, (*x[:-1], shapes[s.weights[0]][0])) for s in self.epilogues)]

    def result_shapes(self, shapes: Sequence[_Sizes]) -> list[_Sizes]:
        wholes = {position: whole for side, whole in self.sides(shapes) for position in side.outputs}
        return [(*wholes[i][:-1], type_.shape[-1] or wholes[i][-1]) for i, type_ in enumerate(self.outputs)]


def input_role(position: int) -> str:
    return f"input {position}"


def output_role(position: int) -> str:
    return f"output {position}"


def ancestors(values: Iterable[ir.Value]) -> set[ir.Value]:
    """Returns `values` and all that they are computed from, as far back as products and reductions."""
    found, pending = set[ir.Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if (op := producer(value)) is not None and not isinstance(op, ops.Linear | ops.Reduce):
                pending += op.operands
    return found


class LinearKernel:
    """The IR behind a `LinearProgram`. Outputs that need the same product share an epilogue."""

    def __init__(self, function: ir.OpView, pass_name: str) -> None:
        require_decomposed(function, pass_name)
        self.function = function
        *body, terminator = body_of(function).operations
        self.inputs, self.outputs = list(body_of(function).arguments), list(terminator.operands)
        if not all(map(_is_plain, (*self.inputs, *self.outputs))):
            raise IRError.at(function, f"a kernel of linear layers cannot have the type {function.type}")
        products = [op for op in body if isinstance(op, ops.Linear)]
        for op in body:
            self._check(op, products, pass_name)
        self.reductions = [op for op in body if isinstance(op, ops.Reduce)]
        self.groups: list[list[ir.OpView]] = []
        """The products of each epilogue."""
        needs = [[op for op in products if op.result in ancestors([value])] for value in self.outputs]
        for needed in filter(None, needs):
            joined = [op for group in self.groups if not set(group).isdisjoint(needed) for op in group]
            self.groups = [group for group in self.groups if group[0] not in joined]
            self.groups.append([op for op in products if op in joined or op in needed])
        if not self.groups:
            raise IRError.at(function, "a kernel of linear layers must return what follows from a product")
        self.groups.sort(key=lambda group: products.index(group[0]))
        self.x: ir.Value = products[0].operands[0]
        self._depths: dict[ir.Value, int] = dict.fromkeys(self.inputs, 0)
        for op in body:
            below = max((self._depths[operand] for operand in op.operands), default=0)
            self._depths[op.result] = below + isinstance(op, ops.Reduce)
        front = [self.x, *(op.operands[0] for op in self.reductions)]
        if any(op.result in ancestors(front) for op in products):
            raise IRError.at(function, "a kernel cannot reduce or multiply the result of its own product")
        prologue = self._side(front, [i for i, needed in enumerate(needs) if not needed], [], function)
        epilogues = tuple(
            self._side([], [i for i, needed in enumerate(needs) if set(needed) & set(group)], group, function)
            for group in self.groups
        )
        self.program = self._program(function, prologue, epilogues)

    def phases(self) -> list[list[ir.OpView]]:
        """Returns the reductions that each pass over a row finishes, in order."""
        depths = sorted({self._depths[op.result] for op in self.reductions})
        return [[op for op in self.reductions if self._depths[op.result] == depth] for depth in depths]

    def _check(self, op: ir.OpView, products: Sequence[ir.OpView], pass_name: str) -> None:
        if isinstance(op, ops.Linear):
            if len(op.operands) > 2 or Tensor.of(op.result).element is not F32:
                raise IRError.at(op, f"--{pass_name} needs a bare product here; run --norm-decompose first")
            if op.operands[0] != products[0].operands[0] or op.operands[1] not in self.inputs:
                raise IRError.at(op, "a kernel's products must share their x, and take arguments as weights")
            return
        check_row_op(op, pass_name)
        is_whole = isinstance(op, ops.Reduce | ops.Broadcast) and not op.option("group_size")
        if isinstance(op, ops.NormOp) and not (is_whole and op.option("kind") in (None, *REDUCTIONS)):
            raise IRError.at(op, f"this '{name_of(op)}' cannot share a kernel with 'norm.linear'")

    def _side(
        self, values: list[ir.Value], outputs: list[int], group: Sequence[ir.OpView], function: ir.OpView
    ) -> Side:
        """Describes the row program that computes `values` and `outputs`, after checking its shapes."""
        whole = shape_of((group[0].result if group else self.x).type)
        stored = [self.outputs[position] for position in outputs]
        read = sorted(map(self.inputs.index, ancestors([*values, *stored]).intersection(self.inputs)))
        rows = [*values, *(op.result for op in group)]
        if not (
            all(shape_of(value.type) == whole for value in rows)
            and all(shape_of(value.type) in (whole, per_row(whole)) for value in stored)
            and all(broadcasts_to(shape_of(self.inputs[position].type), whole) for position in read)
        ):
            where = "after" if group else "before"
            raise IRError.at(
                function, f"the tensors {where} a product must fit its rows of {format_shape(whole)}"
            )
        return Side(tuple(read), tuple(outputs), tuple(self.inputs.index(op.operands[1]) for op in group))

    def _program(self, function: ir.OpView, prologue: Side, epilogues: tuple[Side, ...]) -> LinearProgram:
        inputs, x = tuple(map(Tensor.of, self.inputs)), Tensor.of(self.x)
        weights = {inputs[position].element for side in epilogues for position in side.weights}
        counts = {len(side.weights) for side in epilogues}
        if len(weights) > 1 or len(counts) > 1 or max(counts) > MAX_TOGETHER:
            need = f"weights of one type, and each result the same number of them, at most {MAX_TOGETHER}"
            raise IRError.at(function, f"a kernel of linear layers needs {need}")
        full = [position for position in prologue.inputs if inputs[position].shape == x.shape]
        if not full:
            raise IRError.at(
                function, f"a product needs an input of its rows' shape, {format_shape(x.shape)}"
            )
        used = sorted({i for side in (prologue, *epilogues) for i in (*side.inputs, *side.weights)})
        return LinearProgram(
            symbol_of(function),
            LINEAR,
            inputs,
            tuple(map(Tensor.of, self.outputs)),
            {"x": full[0]} | {input_role(position): position for position in used},
            tuple(map(output_role, range(len(self.outputs)))),
            {},
            prologue,
            epilogues,
            len(self.reductions),
            factor := _factor(x.element, *weights),
            self.x in self.inputs and x.element is factor and not prologue.outputs,
            all(op.option("stable_weight") for group in self.groups for op in group),
        )


def read_linears(kernel: ir.OpView, pass_name: str) -> LinearProgram:
    return LinearKernel(kernel, pass_name).program


def _is_plain(value: ir.Value) -> bool:
    return is_supported(value.type) and not (type_ := Tensor.of(value)).layout and type_.element.per_byte == 1


def _factor(*elements: Element) -> Element:
    """Prefers f16 for two kinds of codes, as it is cheaper to convert to, unless they would be subnormal."""
    otherwise = BF16 if {E5M2, E5M2_FNUZ} & set(elements) else F16
    return next((element for element in elements if element in ops.HALVES), otherwise)
