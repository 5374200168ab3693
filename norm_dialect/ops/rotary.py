"""Rotary position embedding."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Operand, Result, Role
from norm_mlir.dialect.types import FLOATS, Tensor

_STYLE = {"style": checks.one_of("half", "interleaved")}


def _static_rows(value: ir.Value) -> tuple[Tensor, int]:
    x = checks.rows("x", value)
    if x.shape[-1] is None:
        raise Invalid(f"x must have a static row length, but is {x}")
    return x, x.shape[-1]


class Rope(NormOp, name="rope"):  # type: ignore[call-arg]
    """Turns pairs of columns by the angles of each row's position: (a, b) to (a cos - b sin, b cos + a sin).

    A row of the table holds R / 2 cosines and then R / 2 sines, and columns of x from R on pass unchanged.
    The style `half` pairs column i with i + R / 2, and `interleaved` pairs 2i with 2i + 1. A position outside
    the table takes its nearest row.

        %y = "norm.rope"(%x, %table, %positions) {style = "half"}
            : (tensor<?x32x128xbf16>, tensor<?x128xf32>, tensor<?x1x1xi64>) -> tensor<?x32x128xbf16>
    """

    source: Operand
    angles: Operand
    places: Operand
    turned: Result

    roles, result_roles = {"x": Role.STREAMED, "table": Role.TABLE, "positions": Role.SHARED}, ("y",)
    operand_counts = (3,)
    known = _STYLE

    def check(self) -> None:
        x, length = _static_rows(self.operands[0])
        rotary = checks.table(self.operands[1], self.operands[2], x.shape)
        if rotary % 2 or rotary > length or (self.option("style") == "interleaved" and length % 2):
            raise Invalid(f"cannot turn {rotary} columns, in pairs, of a row of {length}")
        checks.tensor("y", self.results[0], FLOATS, x.shape)


class Rotate(NormOp, name="rotate"):  # type: ignore[call-arg]
    """Turns each pair of columns (a, b) into (-b, a), for a rope given its cosines and sines as tensors.

    %y = "norm.rotate"(%x) {style = "half"} : (tensor<?x128xbf16>) -> tensor<?x128xbf16>
    """

    source: Operand
    turned: Result

    result_roles = ("y",)
    known = _STYLE

    def check(self) -> None:
        x, length = _static_rows(self.operands[0])
        if length % 2:
            raise Invalid(f"x must have an even row length, but is {x}")
        checks.tensor("y", self.results[0], [x.element], x.shape)
