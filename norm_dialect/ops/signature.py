"""An op's operands, results and attributes by name, as its builder, its IRDL and the manual show them."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ext, ir
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Element

_LARGEST_I64 = (1 << 63) - 1


@dataclass(frozen=True)
class Values:
    """The names of an op's operands, or of its results."""

    names: tuple[str, ...]
    counts: tuple[int, ...]
    """How many there may be."""
    list_name: str | None = None
    """The name of all the optional ones together, if they have none of their own."""

    @property
    def required(self) -> tuple[str, ...]:
        return self.names[: self.counts[0]]

    @property
    def optional(self) -> tuple[str, ...]:
        return (self.list_name,) if self.list_name else self.names[self.counts[0] :]

    @property
    def group(self) -> str:
        """The name of the one group in which MLIR holds the optional ones, or "" if there are none."""
        return "_and_".join(self.optional)


@dataclass(frozen=True)
class Signature:
    operands: Values
    results: Values
    attributes: Mapping[str, checks.AttributeKind]

    @staticmethod
    def of(op: Any) -> "Signature":
        """Reads the tables of an op class. A result that has an operand's name gets the suffix `_result`."""
        results = tuple(f"{name}_result" if name in op.roles else name for name in op.result_roles)
        operands = Values(tuple(op.roles), op.operand_counts, op.operand_list)
        return Signature(operands, Values(results, op.result_counts), op.known)

    def annotations(self) -> dict[str, Any]:
        """Returns the fields for the bindings. They take any type, as the verifier gives clearer errors."""
        fields: dict[str, Any] = {}
        for values, hint in ((self.operands, ext.Operand[Any]), (self.results, ext.Result[Any])):
            fields |= dict.fromkeys(values.required, hint)
            if values.group:
                fields[values.group] = Sequence[hint]  # type: ignore[valid-type]
        return fields

    def to_attributes(self, values: Mapping[str, Any]) -> dict[str, ir.Attribute]:
        """Converts Python values to attributes. None is left out, and so is False for a unit attribute."""
        return {
            name: _to_attribute(name, value, self.attributes.get(name))
            for name, value in values.items()
            if value is not None and not (value is False and self.attributes.get(name) is checks.unit)
        }


def _to_attribute(name: str, value: Any, kind: checks.AttributeKind | None) -> ir.Attribute:
    """Converts a value by its own type, which leaves it to the verifier to refuse one of the wrong kind."""
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, Element | ir.Type):
        return ir.TypeAttr.get(value.type if isinstance(value, Element) else value)
    if isinstance(value, ir.AffineMap):
        return ir.AffineMapAttr.get(value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if value is True and kind is checks.unit:
        return ir.UnitAttr.get()
    if isinstance(value, numbers.Integral) and kind and kind.base == "builtin.integer":
        clamped = max(-_LARGEST_I64, min(int(value), _LARGEST_I64))
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), clamped)
    try:
        return ir.FloatAttr.get_f32(float(value))
    except (TypeError, ValueError, OverflowError):
        wanted = "a number, a string, a type or an affine map"
        raise NormError(f"the attribute '{name}' must be {wanted}, but is {value!r}") from None
