"""Builds ops and functions from plain descriptions of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.ops import Broadcast, NormOp
from norm_mlir.dialect.types import Tensor
from norm_mlir.dialect.values import constant, integer_attribute

OpKind = type[NormOp] | str
"""An op of arith or math goes by its name. `arith.constant` repeats its `value` to its result's shape."""


def build_op(
    kind: OpKind, operands: Sequence[ir.Value], results: Sequence[Tensor], attributes: Mapping[str, Any]
) -> list[ir.Value]:
    """At the insertion point. The attributes of an arith or math op are whole numbers, as a predicate is."""
    types = [result.type for result in results]
    if not isinstance(kind, str):
        return list(kind.create(operands, types, **attributes))
    if kind == "arith.constant":
        return list(Broadcast.create([constant(attributes["value"], results[0].element.type).ir], types))
    numbers = {name: integer_attribute(int(value)) for name, value in attributes.items()}
    return list(ir.Operation.create(kind, types, list(operands), numbers).results)


def build_function(
    module: ir.Module, name: str, inputs: Sequence[Tensor], body: Callable[[list[ir.Value]], list[ir.Value]]
) -> ir.OpView:
    """Appends a function to `module`. `body` builds its results from its arguments."""
    types = [type_.type for type_ in inputs]
    function = func.FuncOp(name, (types, []), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        func.ReturnOp(results := body(list(function.arguments)))
    signature = ir.FunctionType.get(types, [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    return function
