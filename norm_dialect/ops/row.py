"""The ops of a row program, beside those of arith and math."""

from norm_mlir.dialect import checks, columns
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import (
    F32,
    FLOATS,
    I32,
    Shape,
    broadcasts_to,
    per_row,
    shape_of,
)

_GROUPS = {"group_size": checks.whole(least=2)}


def _grouped(shape: Shape, size: int) -> Shape:
    """Returns the shape with one element for each group of `size` columns. The last group may be partial."""
    if not shape:
        raise Invalid("has 'group_size', but no rows")
    return (*shape[:-1], shape[-1] and ceil_div(shape[-1], size))


class Reduce(NormOp, name="reduce"):
    """Reduces each row of f32 values to one.

    `variance` is the mean of `(x - centre)^2`. `amax` is as in `norm.amax`, and `amaxnum` may ignore a NaN;
    only these two take groups. By the bitwise `or`, LayerNorm recognises a constant row. `sum` adds up a
    workspace's slices.

        %m = "norm.reduce"(%x) {kind = "mean"} : (tensor<?x64xf32>) -> tensor<?x1xf32>
    """

    roles, result_roles = {"x": Role.STREAMED, "centre": Role.SHARED}, ("reduced",)
    operand_counts = (1, 2)
    known = {"kind": checks.one_of("mean", "variance", "amax", "amaxnum", "sum", "or"), **_GROUPS}
    required = ("kind",)

    def check(self) -> None:
        kind, size = self.option("kind"), self.option("group_size")
        if size and not kind.startswith("amax"):
            raise Invalid(f"cannot take the {kind} of groups")
        if kind == "sum":
            shape = checks.partial_sums("x", self.operands[0])
        else:
            whole = checks.rows("x", self.operands[0], [F32]).shape
            shape = _grouped(whole, size) if size else per_row(whole)
        checks.tensor("the result", self.results[0], [F32], shape)
        centre = self.operand("centre")
        if (centre is not None) != (kind == "variance"):
            raise Invalid("takes a centre if and only if its kind is 'variance'")
        if centre is not None:
            checks.tensor("centre", centre, [F32], shape)


class SumRows(NormOp, name="sum_rows"):
    """Adds up the rows that would share a weight of the result's shape.

    A workspace, such as `tensor<64x?xf32, "partial_sums">`, gets one sum for each slice of those rows.

        %dw = "norm.sum_rows"(%terms) : (tensor<?x8x64xf32>) -> tensor<8x64xf32>
        %parts = "norm.sum_rows"(%terms) : (tensor<?x8x64xf32>) -> tensor<8x64x?xf32, "partial_sums">
    """

    result_roles = ("sum",)

    @property
    def is_partial(self) -> bool:
        return getattr(self.results[0].type, "encoding", None) is not None

    @property
    def sum_shape(self) -> Shape:
        shape = shape_of(self.results[0].type)
        return shape[:-1] if self.is_partial else shape

    def check(self) -> None:
        x = checks.rows("x", self.operands[0], [F32])
        if self.is_partial:
            checks.partial_sums("sum", self.results[0])
        else:
            checks.tensor("sum", self.results[0], [F32])
        if not checks.spans_columns(self.sum_shape, x):
            raise Invalid(f"cannot sum the rows of {x} to {self.results[0].type}")


class Broadcast(NormOp, name="broadcast"):
    """Repeats a scalar or a tensor to a larger shape, by NumPy's rule, or gives scales their layout.

    Inside a kernel every dynamic size is that of the kernel's x. With `group_size` it repeats each column
    that many times.

        %wide = "norm.broadcast"(%rstd) : (tensor<?x1xf32>) -> tensor<?x64xf32>
    """

    result_roles = ("repeated",)
    other_types = {"x": None}
    known = _GROUPS

    def check(self) -> None:
        source, result = self.operands[0].type, self.results[0].type
        size = self.option("group_size")
        ranked = isinstance(source, ir.RankedTensorType)
        shape, element = (shape_of(source), source.element_type) if ranked else ((), source)
        if not (
            isinstance(result, ir.RankedTensorType)
            and result.element_type == element
            and broadcasts_to(shape, _grouped(shape_of(result), size) if size else shape_of(result))
            and (not size or shape[-1:] == _grouped(shape_of(result), size)[-1:])
        ):
            raise Invalid(f"cannot broadcast {source} to {result}")


class Gather(NormOp, name="gather"):
    """Reads other columns: `y[..., c] = x[..., columns(c)]`.

    With positions, each row of y reads the table x at its position. Without them, an x of another row length
    must be an argument of the kernel, and its leading axes may broadcast.

        %y = "norm.gather"(%x) {columns = affine_map<(c) -> ((c + 32) mod 64)>}
            : (tensor<?x64xf32>) -> tensor<?x64xf32>
    """

    roles, result_roles = {"x": Role.STREAMED, "positions": Role.SHARED}, ("y",)
    operand_counts = (1, 2)
    known = {"columns": checks.column_map}
    required = ("columns",)

    def role_of(self, position: int) -> Role:
        return Role.TABLE if position == 0 and len(self.operands) == 2 else super().role_of(position)

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        y = checks.rows("y", self.results[0], [x.element])
        if (positions := self.operand("positions")) is not None:
            checks.table(self.operands[0], positions, y.shape)
        elif x.shape[-1] == y.shape[-1]:
            checks.tensor("x", self.operands[0], FLOATS, y.shape)
        elif not broadcasts_to(per_row(x.shape), y.shape):
            raise Invalid(f"the leading axes of {x} must broadcast to those of {y}")
        if not x.shape[-1] or not y.shape[-1]:
            raise Invalid(f"needs static row lengths, but maps {x} to {y}")
        checks.mapped_length(y.shape[-1])
        if not columns.stays_within(self.option("columns"), y.shape[-1], x.shape[-1]):
            raise Invalid(f"'columns' must stay from 0 to {x.shape[-1] - 1}, but is {self.option('columns')}")


def reads_table(op: ir.OpView) -> bool:
    """Whether `op` is a gather that picks its rows by position."""
    return isinstance(op, Gather) and op.role_of(0) is Role.TABLE


class Column(NormOp, name="column"):
    """Gives each column's index.

    %c = "norm.column"() : () -> tensor<64xi32>
    """

    roles, result_roles = {}, ("indices",)
    operand_counts = (0,)

    def check(self) -> None:
        if len(checks.tensor("indices", self.results[0], [I32]).shape) != 1:
            raise Invalid(f"indices must have one axis, but is {self.results[0].type}")
