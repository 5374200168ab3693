"""The properties by which an op gives its operands, results and attributes, such as `op.eps`."""

from typing import Any

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops.signature import Signature, Values


def of(signature: Signature) -> dict[str, property]:
    """Returns a property for each name in `signature`."""
    found = {name: _attribute(name, signature) for name in signature.attributes}
    for side, values in (("operands", signature.operands), ("results", signature.results)):
        for position, name in enumerate((*values.required, *values.optional)):
            found[name] = _list(side, values) if name == values.list_name else _value(side, position)
    return found


def _value(side: str, position: int) -> property:
    def get(op: ir.OpView) -> ir.Value | None:
        values = getattr(op, side)
        return values[position] if position < len(values) else None

    return property(get, doc=f"One of the op's {side}, or None if it is left out.")


def _list(side: str, values: Values) -> property:
    return property(lambda op: list(getattr(op, side))[len(values.required) :], doc=f"The optional {side}.")


def _attribute(name: str, signature: Signature) -> property:
    kind = signature.attributes[name]

    def get(op: ir.OpView) -> Any:
        if kind is checks.unit:
            return name in op.attributes
        return op.attributes[name].value if name in op.attributes else kind.default

    def set_(op: ir.OpView, value: Any) -> None:
        with op.context, op.location:
            old = op.attributes.get(name)
            _store(op, name, signature.to_attributes({name: value}).get(name))
            try:
                op.check_all()
            except checks.Invalid as reason:
                _store(op, name, old)
                raise NormError(f"'{op.operation.name}' op {reason}") from None

    return property(get, set_, doc="The attribute's value, or its default. Setting None removes it.")


def _store(op: ir.OpView, name: str, attribute: ir.Attribute | None) -> None:
    if attribute is not None:
        op.attributes[name] = attribute
    elif name in op.attributes:
        del op.attributes[name]
