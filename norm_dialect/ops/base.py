"""The dialect, and what its ops share.

An op class declares its operands, results and attributes once, in the tables of `NormOp`. Its fields, its
constructor, its accessors, its IRDL and its entry in the manual all follow from those.
"""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ext, ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops import accessors, constructors
from norm_mlir.dialect.ops.signature import Signature
from norm_mlir.dialect.types import ELEMENTS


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
        operand_list: str | None
        known: dict[str, checks.AttributeKind]
        required: tuple[str, ...]
        same_types: dict[str, str]
        usual_types: dict[str, str]
        other_types: dict[str, Any]
        signature: Signature

    roles = {"x": Role.STREAMED}
    """The name and the role of each operand, in order."""
    operand_counts = result_counts = (1,)
    """How many operands, and how many results, the op may have. Only the last ones can be left out."""
    operand_list = None
    """The name under which a builder takes all the optional operands as one list, if their order is free."""
    known = {}
    required = ()
    same_types = {}
    """Maps an operand or a result to the operand whose type it must have."""
    usual_types = {}
    """Maps a result to the operand whose type a builder gives it by default."""
    other_types = {}
    """The type's class, or None for any, of each operand or result that need not be a ranked tensor."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Declares an op to the bindings, and then replaces the constructor and accessors that they generate.

        Theirs need the attribute `operandSegmentSizes`, which our IR does without.
        """
        if "name" not in options:
            super().__init_subclass__(**options)
            return
        cls.signature = Signature.of(cls)
        cls.__annotations__ = cls.signature.annotations()
        super().__init_subclass__(**options)
        for field in cls.__annotations__:
            delattr(cls, field)
        for name, member in {**accessors.of(cls.signature), "__init__": constructors.of(cls)}.items():
            setattr(cls, name, member)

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
            attributes=cls.signature.to_attributes(attributes),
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
            op.check_all()
        except Invalid as reason:
            op.location.emit_error(f"'{op.operation.name}' op {reason}")
            return False
        return True

    def check_all(self) -> None:
        """Checks the op against its tables and then by its own rules, and raises `Invalid` if it fails."""
        checks.attributes(self, self.known, self.required)
        checks.count("operands", len(self.operands), self.operand_counts, tuple(self.roles))
        checks.count("results", len(self.results), self.result_counts, self.result_roles)
        self.check()

    def check(self) -> None:
        raise NotImplementedError


def is_table(use: ir.OpOperand) -> bool:
    """Whether the op that owns `use` picks rows of that operand by position."""
    return isinstance(use.owner, NormOp) and use.owner.role_of(use.operand_number) is Role.TABLE
