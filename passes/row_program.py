"""A decomposed kernel, and what scheduling and emission need to know about it."""

from collections.abc import Iterable

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of
from norm_mlir.dialect.types import (
    FLOATS,
    Shape,
    Tensor,
    broadcasts_to,
    format_shape,
    is_supported,
    per_row,
    shape_of,
    tensor_type,
)
from norm_mlir.dialect.values import Value, element_of, f32

NORMAL = "norm.normal"
"""On `math.rsqrt` and `arith.divf`: no operand or result is subnormal, so a GPU's fast unit may serve."""

_CASTS = {"arith.extf", "arith.truncf", "arith.fptosi"}
_ELEMENTWISE = {
    *(f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "negf", "cmpf", "select", "constant")),
    *(f"arith.{name}" for name in ("maximumf", "minimumf", "maxnumf", "minnumf")),
    *(f"math.{name}" for name in ("absf", "fma", "roundeven", "rsqrt")),
}


def reduce(kind: str, x: Value, centre: Value | None = None) -> Value:
    result = tensor_type(per_row(shape_of(x.type)), f32())
    return Value(ops.Reduce.create([x.ir, centre and centre.ir], [result], kind=kind)[0])


class RowProgram:
    """Every value of a row program is either one number for the row, or *varies* along it."""

    def __init__(self, function: ir.OpView, pass_name: str) -> None:
        self.name = symbol_of(function)
        if len(function.regions[0].blocks) != 1:
            raise IRError.at(function, "a kernel must have a single block")
        *self.ops, terminator = body_of(function).operations
        for op in self.ops:
            _check(op, pass_name)
        self.inputs = list(body_of(function).arguments)
        self.outputs = list(terminator.operands)
        self.reductions = [op for op in self.ops if isinstance(op, ops.Reduce)]
        if not self.outputs or not all(is_supported(v.type) for v in (*self.inputs, *self.outputs)):
            raise IRError.at(function, f"a kernel maps ranked tensors to ranked tensors, not {function.type}")
        self.shape: Shape = shape_of(
            (self.reductions[0].operands if self.reductions else self.outputs)[0].type
        )

        self._leaves = {value: frozenset([position]) for position, value in enumerate(self.inputs)}
        self._depth = dict.fromkeys(self.inputs, 0)
        self._varying = {value for value in self.inputs if self._spans_row(value)}
        for op in self.ops:
            self._analyse(op)
        self.used = self.leaves(self.outputs)
        self.x = self._find_x(function)

    def _spans_row(self, value: ir.Value) -> bool:
        shape = shape_of(value.type)
        return bool(shape) and (shape[-1] != 1 or self.shape[-1:] == (1,))

    def _analyse(self, op: ir.OpView) -> None:
        depths = [self._depth[operand] for operand in op.operands]
        if isinstance(op, ops.Reduce):
            depths[0] += 1  # A variance needs its centre only once the pass is over.
        elif any(map(self.varies, op.operands)):
            self._varying.add(op.result)
        self._depth[op.result] = max(depths, default=0)
        self._leaves[op.result] = frozenset(self.leaves(op.operands))

    def _find_x(self, function: ir.OpView) -> int:
        """The input that gives the kernel its shape, after checking that everything fits that shape."""
        fits = (
            all(shape_of(op.operands[0].type) == self.shape for op in self.reductions)
            and all(broadcasts_to(shape_of(self.inputs[i].type), self.shape) for i in self.used)
            and all(shape_of(value.type) in (self.shape, per_row(self.shape)) for value in self.outputs)
        )
        if not (self.shape and self.shape[-1] != 0 and fits and self.streamed):
            raise IRError.at(
                function, f"the kernel's values do not all fit rows of {format_shape(self.shape)}"
            )
        return self.streamed[0]

    def varies(self, value: ir.Value) -> bool:
        return value in self._varying

    def depth(self, value: ir.Value) -> int:
        """How many passes over the row must end before `value` can be computed."""
        return self._depth[value]

    def leaves(self, values: Iterable[ir.Value]) -> list[int]:
        """The positions of the inputs that `values` depend on."""
        return sorted(frozenset().union(*(self._leaves[value] for value in values)))

    @property
    def passes(self) -> int:
        """Passes over a row that is not held in registers: one a round of reductions, and one to store."""
        return 1 + max(map(self.depth, self.outputs))

    @property
    def streamed(self) -> list[int]:
        """The inputs of x's shape, which come from memory; the others are shared by rows and stay cached."""
        return [i for i in self.used if shape_of(self.inputs[i].type) == self.shape]

    @property
    def input_types(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor.of, self.inputs))

    @property
    def output_types(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor.of, self.outputs))


def _check(op: ir.OpView, pass_name: str) -> None:
    name = name_of(op)
    if isinstance(op, ops.LAYER_OPS):
        raise IRError.at(op, f"--{pass_name} needs a row program, not '{name}'; run --norm-decompose first")
    if isinstance(op, ops.Reduce | ops.Broadcast):
        return
    elements = [str(element_of(value.type)) for value in (*op.operands, *op.results)]
    if name in _CASTS:
        allowed = "f32" in elements and set(elements) <= {"i8", *(element.name for element in FLOATS)}
    else:
        allowed = name in _ELEMENTWISE and set(elements) <= {"f32", "i1"}
    if not allowed or (name == "arith.constant" and isinstance(op.result.type, ir.ShapedType)):
        raise IRError.at(op, f"a row program cannot hold '{name}' on {', '.join(dict.fromkeys(elements))}")
