"""Builds ops and functions from plain descriptions of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.ops import LAYER_OPS, MODIFIERS, Attention, Broadcast, ModifierType, NormOp
from norm_mlir.dialect.types import F32, Element, Shape, Tensor, per_row, run_of
from norm_mlir.dialect.values import constant, integer_attribute


class Part(NamedTuple):
    """One op of a `Composite`. Its one result has the leading axes of the composite's first operand."""

    kind: type[NormOp] | str
    operands: tuple[int, ...]
    """The positions of earlier parts. -1 is the composite's first operand in f32, and -2 its second."""
    columns: int | None
    element: Element
    attributes: tuple[tuple[str, Any], ...]


class Composite(NamedTuple):
    """Several ops that together stand where one op of the class `like` would."""

    like: type[NormOp]
    parts: tuple[Part, ...]
    results: tuple[int, ...]
    """The positions of the parts that give its results."""

    def build(self, operands: Sequence[ir.Value]) -> list[ir.Value]:
        leading = Tensor.of(operands[0]).shape[:-1]
        values = {
            -1 - i: RowBuilder(Tensor.of(each).shape).converted(each) for i, each in enumerate(operands)
        }
        for position, part in enumerate(self.parts):
            rows, inputs = RowBuilder((*leading, part.columns)), [values[i] for i in part.operands]
            values[position] = rows.apply(part.kind, *inputs, element=part.element, **dict(part.attributes))
        return [values[position] for position in self.results]


OpKind = type[NormOp] | str | Composite
"""A norm op's class, or an arith or math op's name. `arith.constant` fills a tensor with its `value`."""


def build_op(
    kind: OpKind, operands: Sequence[ir.Value], results: Sequence[Tensor], attributes: Mapping[str, Any]
) -> list[ir.Value]:
    """Builds an op at the insertion point. The attributes of an arith or math op must be integers."""
    if isinstance(kind, Composite):
        return kind.build(operands)
    types = [result.type for result in results]
    if not isinstance(kind, str):
        return list(kind.create(operands, types, **attributes))
    if kind == "arith.constant":
        return list(Broadcast.create([constant(attributes["value"], results[0].element.type).ir], types))
    numbers = {name: integer_attribute(int(value)) for name, value in attributes.items()}
    return list(ir.Operation.create(kind, types, list(operands), numbers).results)


def build_function(
    module: ir.Module,
    name: str | None,
    inputs: Sequence[Tensor],
    body: Callable[[list[ir.Value]], list[ir.Value]],
) -> ir.OpView:
    """Appends a function to `module`. `body` builds its results from its arguments.

    Without a `name`, the function is named after its norm ops, such as `add_rmsnorm_quant`.
    """
    types = [type_.type for type_ in inputs]
    function = func.FuncOp(name or "", (types, []), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        func.ReturnOp(results := body(list(function.arguments)))
    signature = ir.FunctionType.get(types, [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if name is None:
        names = [op.OPERATION_NAME for op in function.entry_block.operations if isinstance(op, LAYER_OPS)]
        words = (each.removeprefix("norm.").removeprefix("fused_") for each in names)
        function.attributes["sym_name"] = ir.StringAttr.get("_".join(words))
    return function


def build_attention(
    module: ir.Module, name: str | None, types: Mapping[str, Tensor], lse: bool = False, **attributes: Any
) -> ir.OpView:
    """Appends a function of one attention, whose arguments are the tensors that `types` gives by role."""

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        given, q = dict(zip(types, arguments)), types["q"]
        kinds = (kind for kind in MODIFIERS if kind.roles.keys() <= given.keys())
        modifiers = [
            kind.create([given[role] for role in kind.roles], [ModifierType.get()])[0] for kind in kinds
        ]
        results = [q, Tensor(per_row(q.shape), F32)][: 1 + lse]
        return build_op(Attention, [*(given[role] for role in "qkv"), *modifiers], results, attributes)

    return build_function(module, name, list(types.values()), body)


class RowBuilder:
    """Builds ops whose one result has a given shape, at the insertion point."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def apply(self, kind: OpKind, *operands: ir.Value, element: Element = F32, **attributes: Any) -> ir.Value:
        return build_op(kind, operands, [Tensor(self.shape, element)], attributes)[0]

    def spread(self, value: ir.Value) -> ir.Value:
        """Broadcasts `value` to the shape. If its rows are shorter, each element fills a run of columns."""
        if (type_ := Tensor.of(value)).shape == self.shape:
            return value
        return self.apply(Broadcast, value, element=type_.element, group_size=run_of(type_.shape, self.shape))

    def converted(self, value: ir.Value, element: Element = F32) -> ir.Value:
        """Broadcasts `value` to the shape, and widens or rounds it to `element`."""
        value = self.spread(value)
        if Tensor.of(value).element is element:
            return value
        if element is F32:
            return self.apply("arith.extf", value)
        return self.apply("arith.truncf", self.converted(value), element=element)

    def ones(self) -> ir.Value:
        return self.apply("arith.constant", value=1.0)

    def silu(self, value: ir.Value) -> ir.Value:
        value = self.converted(value)
        exponential = self.apply("math.exp", self.apply("arith.negf", value))
        return self.apply("arith.divf", value, self.apply("arith.addf", exponential, self.ones()))
