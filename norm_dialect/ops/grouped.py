"""GroupNorm, whose statistics span several rows, and the row op that combines those of its rows."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.ops.normalization import Normalization
from norm_mlir.dialect.types import F32, FLOATS, Shape, Tensor, broadcasts_to, per_row

GROUP_AXES = 3
"""The last axes of x that make one group: two that count its rows, and the columns."""
MAX_GROUP_ROWS = 1 << 24
"""The most rows in a group, which f32 must count exactly."""


def rows_in_group(shape: Shape) -> int:
    """Returns how many rows a group has in a tensor that a verifier has accepted."""
    return (shape[-3] or 0) * (shape[-2] or 0)


def _check_groups(role: str, value: ir.Value) -> Tensor:
    found = checks.rows(role, value)
    if len(found.shape) <= GROUP_AXES or not all(found.shape[-GROUP_AXES:]):
        raise Invalid(f"{role} must have 4 or more axes, the last 3 static and not empty, but is {found}")
    if rows_in_group(found.shape) > MAX_GROUP_ROWS:
        raise Invalid(f"{role} may have at most {MAX_GROUP_ROWS} rows in a group, but is {found}")
    return found


class GroupNorm(Normalization, name="groupnorm"):
    """Does what `norm.layernorm` does, with one mean and variance for x's last three axes, which are static.

    The last axis of a weight or a bias divides the row, and each of its elements serves a run of adjacent
    columns. In `tensor<?x32x4x2x8192xbf16>`, 32 groups have 4 channels of 2 rows each.

    A group of several rows takes two launches and no atomics, so a few long groups still fill a GPU: the
    first stores each row's mean and variance, and the second combines them. PyTorch's functions and the
    matcher cut a group of over 16,384 elements into rows of about 8192.

        %y = "norm.groupnorm"(%x, %w) {eps = 1.0e-5 : f32}
            : (tensor<?x32x4x2x8192xbf16>, tensor<32x4x1x1xbf16>) -> tensor<?x32x4x2x8192xbf16>
    """

    result_roles = ("y",)
    known = {"eps": checks.f32(least=0)}

    def check(self) -> None:
        x = _check_groups("x", self.operands[0])
        if x.shape[-1] == 1 and rows_in_group(x.shape) > 1:
            raise Invalid(f"x must have rows of 2 or more elements if a group has several, but is {x}")
        for role, operand in zip(("weight", "bias"), self.operands[1:]):
            shape = checks.tensor(role, operand, FLOATS).shape
            runs = shape[-1] if shape else None
            if not runs or (x.shape[-1] or 0) % runs or not broadcasts_to(per_row(shape), x.shape):
                raise Invalid(
                    f"{role} must have a last axis that divides x's, and others that broadcast to {x}, "
                    f"but is {operand.type}"
                )
        if len(self.operands) == 3 and (weight := self.operands[1].type) != (bias := self.operands[2].type):
            raise Invalid(f"weight and bias must have one type, but are {weight} and {bias}")
        checks.tensor("y", self.results[0], FLOATS, x.shape)


class Pool(NormOp, name="pool"):
    """Gives each row its group's mean or variance, from those of the group's rows.

    A group is as in `norm.groupnorm`. A kernel can only pool its own arguments.

        %mean = "norm.pool"(%means, %variances) {kind = "mean"}
            : (tensor<?x4x2x1xf32>, tensor<?x4x2x1xf32>) -> tensor<?x4x2x1xf32>
    """

    roles, result_roles = {"means": Role.POOLED, "variances": Role.POOLED}, ("pooled",)
    operand_counts = (2,)
    same_types = {"variances": "means", "pooled": "means"}
    known = {"kind": checks.one_of("mean", "variance")}
    required = ("kind",)

    def check(self) -> None:
        shape = per_row(_check_groups("means", self.operands[0]).shape)
        if rows_in_group(shape) == 1:
            raise Invalid(f"means must have 2 or more rows in a group, but is {self.operands[0].type}")
        for role, value in zip((*self.roles, "the result"), (*self.operands, *self.results)):
            checks.tensor(role, value, [F32], shape)
