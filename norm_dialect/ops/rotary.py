"""Rotary position embedding."""

from norm_mlir.dialect import checks, columns
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.types import FLOATS, broadcasts_to, per_row

_STYLE = {"style": checks.one_of("half", "interleaved", default="half")}


class Rope(NormOp, name="rope"):
    """Turns pairs of columns by the angles of each row's position: (a, b) to (a cos - b sin, b cos + a sin).

    A row of the table holds R / 2 cosines and then R / 2 sines, and columns from R on pass unchanged. The
    style `half` pairs column i with i + R / 2, and `interleaved` pairs 2i with 2i + 1. A position outside the
    table takes its nearest row.

        %y = "norm.rope"(%x, %table, %positions) {style = "half"}
            : (tensor<?x32x128xbf16>, tensor<?x128xf32>, tensor<?x1x1xi64>) -> tensor<?x32x128xbf16>
    """

    roles, result_roles = {"x": Role.STREAMED, "table": Role.TABLE, "positions": Role.SHARED}, ("y",)
    operand_counts = (3,)
    usual_types = {"y": "x"}
    known = _STYLE

    def check(self) -> None:
        x, length = checks.static_rows("x", self.operands[0])
        rotary = checks.table(self.operands[1], self.operands[2], x.shape)
        if rotary % 2 or rotary > length or (self.option("style") == "interleaved" and length % 2):
            raise Invalid(f"cannot turn {rotary} columns, in pairs, of a row of {length}")
        checks.tensor("y", self.results[0], FLOATS, x.shape)


class Rotate(NormOp, name="rotate"):
    """Turns each pair of columns (a, b) into (-b, a), and leaves a rope's products to arith ops.

    %y = "norm.rotate"(%x) {style = "half"} : (tensor<?x128xbf16>) -> tensor<?x128xbf16>
    """

    result_roles = ("y",)
    same_types = {"y": "x"}
    known = _STYLE

    def check(self) -> None:
        x, length = checks.static_rows("x", self.operands[0])
        if length % 2:
            raise Invalid(f"x must have an even row length, but is {x}")
        checks.tensor("y", self.results[0], [x.element], x.shape)


class Turn(NormOp, name="turn"):
    """Computes a rope from tensors of cosines and sines, whose leading axes broadcast to x's.

    It turns `width` columns from `start` on, by default all, and the others pass unchanged. Counted from
    `start`, `y[c] = x[own(c)] * cos[cos_columns(c)] + sign(c) * x[partner(c)] * sin[sin_columns(c)]`. The
    maps default to the identity. `own(c)` is c, except that the style `deinterleaved` reads pairs
    (2i, 2i + 1) and writes them to i and i + `width` / 2. `negate` says which member of a pair has the
    sign -1, and `round_products` rounds both products before they are added.

        %y = "norm.turn"(%x, %cos, %sin)
            {cos_columns = affine_map<(c) -> (c mod 32)>, sin_columns = affine_map<(c) -> (c mod 32)>}
            : (tensor<?x8x64xbf16>, tensor<?x1x32xf32>, tensor<?x1x32xf32>) -> tensor<?x8x64xbf16>
    """

    roles, result_roles = {"x": Role.STREAMED, "cos": Role.SHARED, "sin": Role.SHARED}, ("y",)
    operand_counts = (3,)
    usual_types = {"y": "x"}
    known = {
        "style": checks.one_of(*columns.PAIRINGS, default="half"),
        "negate": checks.one_of("first", "second", "neither", default="first"),
        "start": checks.whole(least=0, default=0),
        "width": checks.whole(least=2),
        "round_products": checks.float_type,
        "cos_columns": checks.column_map,
        "sin_columns": checks.column_map,
    }

    @property
    def span(self) -> tuple[int, int]:
        """The first column that is turned, and how many are."""
        start = self.option("start") or 0
        return start, self.option("width") or self.operands[0].type.shape[-1] - start

    def columns_of(self, role: str) -> ir.AffineMap:
        """Returns the map from a turned column to its column of "cos" or "sin"."""
        found = self.option(f"{role}_columns")
        return ir.AffineMap.get_identity(1) if found is None else found

    def check(self) -> None:
        x, length = checks.static_rows("x", self.operands[0])
        checks.mapped_length(length)
        start, width = self.span
        if width < 2 or width % 2 or start + width > length:
            raise Invalid(f"cannot turn {width} columns, in pairs, from column {start} of a row of {length}")
        for role, operand in zip(("cos", "sin"), list(self.operands)[1:]):
            table, size = checks.static_rows(role, operand)
            if not broadcasts_to(per_row(table.shape), x.shape):
                raise Invalid(f"the leading axes of {role} must broadcast to those of {x}, but it is {table}")
            if not columns.stays_within(self.columns_of(role), width, size):
                raise Invalid(
                    f"'{role}_columns' must stay from 0 to {size - 1}, but is {self.columns_of(role)}"
                )
        checks.tensor("y", self.results[0], FLOATS, x.shape)
