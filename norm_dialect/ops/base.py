"""The dialect, and what its ops share.

The bindings' generated accessors and builders need `operandSegmentSizes`, which our IR does without, so
the annotated fields only declare each op, and the properties and `create` below are used instead.
"""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ext, ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.types import ELEMENTS, Element

Operand: TypeAlias = ext.Operand[Any]
Result: TypeAlias = ext.Result[Any]


class Role(enum.Enum):
    """How an op, and so a kernel, reaches a tensor."""

    STREAMED = "streamed"
    """It has x's shape, and each element is read once."""
    SHARED = "shared"
    """It is smaller than x, and broadcasts to it. Rows share it, so it stays in the cache."""
    POOLED = "pooled"
    """It has one value for each row, and a row reads those of its whole group."""
    TABLE = "table"
    """Its rows are picked by position, so it must lie in memory as a whole."""
    DESTINATION = "destination"
    """It is written. An operand with this role is a cache, whose place the op's result takes."""
    SCALAR = "scalar"
    """It is an f32, which a kernel takes by value."""
    UNUSED = "unused"

    @property
    def is_indexed(self) -> bool:
        """Whether the tensor's rows are picked by index, so that it does not follow x's rows."""
        return self in (Role.TABLE, Role.DESTINATION)


class NormDialect(ext.Dialect, name="norm"):  # type: ignore[misc, call-arg]
    pass


class NormOp(ext.Operation, dialect=NormDialect, traits=[ext.Pure]):  # type: ignore[misc, call-arg]
    """What the ops share: builders, accessors and the frame of the verifier."""

    if TYPE_CHECKING:  # At run time the bindings would take an annotation for an operand.
        roles: dict[str, Role]
        result_roles: tuple[str, ...]
        operand_counts: tuple[int, ...]
        result_counts: tuple[int, ...]
        known: dict[str, checks.AttributeCheck]
        required: tuple[str, ...]

    roles = {"x": Role.STREAMED}
    """The name and the role of each operand, in order."""
    operand_counts = result_counts = (1,)
    known = {}
    required = ()

    @classmethod
    def create(
        cls,
        operands: Sequence[ir.Value | None],
        results: Sequence[ir.Type],
        **attributes: Any,
    ) -> ir.OpResultList:
        """Builds the op at the insertion point. Operands and attributes that are None are left out."""
        return ir.Operation.create(
            cls.OPERATION_NAME,
            results=list(results),
            operands=[operand for operand in operands if operand is not None],
            attributes={
                name: _attribute(name, value) for name, value in attributes.items() if value is not None
            },
        ).results

    def operand(self, name: str) -> ir.Value | None:
        return dict(zip(self.roles, self.operands)).get(name)

    def role_of(self, position: int) -> Role:
        return list(self.roles.values())[position]

    def option(self, name: str) -> Any:
        """The attribute as a number, a string, an affine map, an `Element` or True; None if it is absent."""
        if name not in self.attributes:
            return None
        if isinstance(attribute := self.attributes[name], ir.UnitAttr):
            return True
        return ELEMENTS[str(attribute.value)] if isinstance(attribute, ir.TypeAttr) else attribute.value

    @staticmethod
    def verify_invariants(op: "NormOp") -> bool:
        try:
            checks.attributes(op, op.known, op.required)
            checks.count("operands", len(op.operands), op.operand_counts, tuple(op.roles))
            checks.count("results", len(op.results), op.result_counts, op.result_roles)
            op.check()
        except Invalid as reason:
            op.location.emit_error(f"'{op.operation.name}' op {reason}")
            return False
        return True

    def check(self) -> None:
        raise NotImplementedError


def is_table(use: ir.OpOperand) -> bool:
    """Whether the op that owns `use` picks rows of that operand by position."""
    return isinstance(use.owner, NormOp) and use.owner.role_of(use.operand_number) is Role.TABLE


def _attribute(name: str, value: Any) -> ir.Attribute:
    if isinstance(value, ir.Attribute):
        return value
    if name == "causal":
        return ir.UnitAttr.get()
    if name in ("ahead", "axis", "group_size", "start", "step", "width", "window"):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), min(value, (1 << 63) - 1))
    if isinstance(value, Element):
        return ir.TypeAttr.get(value.type)
    return ir.StringAttr.get(value) if isinstance(value, str) else ir.FloatAttr.get_f32(value)
