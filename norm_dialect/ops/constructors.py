"""The constructor of each op class, which takes operands, attributes and result types by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.ops.signature import Values


def of(op_class: Any) -> Callable[..., None]:
    """Returns an `__init__` that builds the op at the insertion point, and erases an invalid one."""
    parameters = _parameters(op_class)

    def construct(self: ir.OpView, /, *arguments: Any, **keywords: Any) -> None:
        try:
            given = _bind(parameters, self, *arguments, **keywords)
            operation = _build(op_class, given)
        except Invalid as reason:
            raise NormError(f"'{op_class.OPERATION_NAME}' op {reason}") from None
        ir.OpView.__init__(self, operation)

    construct.__signature__ = parameters  # type: ignore[attr-defined]
    return construct


def _parameters(op_class: Any) -> inspect.Signature:
    """Lists the operands, which may be positional, and then the attributes and the results' types."""
    operands, results = op_class.signature.operands, op_class.signature.results
    inferred = {*op_class.same_types, *op_class.usual_types, *op_class.other_types}
    needed = {*operands.required, *op_class.required, *set(results.required) - inferred}
    names = {
        inspect.Parameter.POSITIONAL_OR_KEYWORD: (*operands.required, *operands.optional),
        inspect.Parameter.KEYWORD_ONLY: (*op_class.known, *results.names, "loc", "ip"),
    }
    parameters = (
        inspect.Parameter(name, kind, default=inspect.Parameter.empty if name in needed else None)
        for kind in names
        for name in names[kind]
    )
    return inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *parameters])


def _bind(parameters: inspect.Signature, /, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Returns the arguments that are not None, by name."""
    for name in keywords.keys() - parameters.parameters.keys():
        raise Invalid(f"has {unknown('argument', name, list(parameters.parameters)[1:])}")
    try:
        given = parameters.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise Invalid(f"cannot be built: {error}") from None
    return {name: value for name, value in given.items() if value is not None}


def _build(op_class: Any, given: dict[str, Any]) -> ir.Operation:
    if ir.Context.current is None or not ir.Context.current.is_dialect_loaded("norm"):
        raise Invalid("must be built inside `with norm.session():`")
    signature = op_class.signature
    named = _in_order(signature.operands, given)
    operands = [_value(name, value) for name, value in named]
    types = {name: operand.type for (name, _), operand in zip(named, operands)}
    likes = op_class.same_types | op_class.usual_types
    defaults = {name: types[like] for name, like in likes.items() if like in types}
    defaults |= {name: class_.get() for name, class_ in op_class.other_types.items() if class_}
    results = [_type(name, type_) for name, type_ in _in_order(signature.results, defaults | given)]
    attributes = signature.to_attributes({name: given.get(name) for name in signature.attributes})
    operation = ir.Operation.create(
        op_class.OPERATION_NAME, results, operands, attributes, loc=given.get("loc"), ip=given.get("ip")
    )
    try:
        operation.opview.check_all()
    except Invalid:
        operation.erase()
        raise
    return operation


def _in_order(values: Values, given: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns each given operand or result with its name. Only the last ones may be missing."""
    names = [name for name in values.names if name in given]
    for name, expected in zip(names, values.names):
        if name != expected:
            raise Invalid(f"has {name} but no {expected}")
    for name in values.required[len(names) :]:
        raise Invalid(f"has no {name}")
    found = [(name, given[name]) for name in names]
    if values.list_name and values.list_name in given:
        if not isinstance(more := given[values.list_name], list | tuple):
            raise Invalid(f"takes {values.list_name} as a list, not as {type(more).__name__}")
        found += [(values.list_name, each) for each in more]
    return found


def _value(name: str, value: Any) -> ir.Value:
    if isinstance(value, ir.OpView | ir.Operation) and len(value.results) == 1:
        value = value.result
    if not isinstance(value, ir.Value):
        raise Invalid(f"takes {name} as a value or an op with one result, not as {type(value).__name__}")
    if value.context is not ir.Context.current:
        raise Invalid(f"has its {name} from another MLIR context")
    return value


def _type(name: str, type_: Any) -> ir.Type:
    if not isinstance(type_, ir.Type):
        raise Invalid(f"takes the result {name} as a type, not as {type(type_).__name__}")
    if type_.context is not ir.Context.current:
        raise Invalid(f"has the type of {name} from another MLIR context")
    return type_
