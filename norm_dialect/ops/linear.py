"""The product of a few rows with a weight."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.attention import FP8, HALVES, TileOp
from norm_mlir.dialect.ops.base import Role
from norm_mlir.dialect.types import FLOATS, I8

FACTORS = (*HALVES, I8, *FP8)
"""The types that a product takes. A 16-bit float holds each 8-bit code exactly."""
MAX_FEATURES = 1 << 24
"""The most rows, and the most columns, of a weight."""


class Linear(TileOp, name="linear"):
    """Computes `x weight^T + bias`, summing in f32 and rounding once.

    x is ... x K, the weight is N x K, the bias has N elements, and y is ... x N. Either factor may be int8 or
    fp8 codes. Their scales are ordinary products with a y of f32, which fuse into the same kernel.

    `stable_weight` promises that the weight needs no copy, and that it was last written before an earlier
    product on the same stream that lacks this attribute. A dependent launch then loads it before it waits.

        %y = "norm.linear"(%x, %w) : (tensor<?x4096xbf16>, tensor<1024x4096xbf16>) -> tensor<?x1024xbf16>
    """

    roles = {"x": Role.STREAMED, "weight": Role.TABLE, "bias": Role.SHARED}
    result_roles = ("y",)
    operand_counts = (2, 3)
    known = {"stable_weight": checks.unit}

    def check(self) -> None:
        x, weight = (
            checks.rows("x", self.operands[0], FACTORS),
            checks.rows("weight", self.operands[1], FACTORS),
        )
        if x.element in HALVES and weight.element in HALVES and x.element is not weight.element:
            raise Invalid(f"cannot multiply {x.element} rows by a weight of {weight.element}")
        if len(weight.shape) != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
            raise Invalid(
                f"weight must have two axes, at least one row and the row length of {x}, but is {weight}"
            )
        if max(size or 0 for size in weight.shape) > MAX_FEATURES:
            raise Invalid(f"weight is {weight}, but the limit on each of its sizes is {MAX_FEATURES}")
        if (bias := self.operand("bias")) is not None:
            checks.tensor("bias", bias, FLOATS, weight.shape[:1])
        checks.tensor("y", self.results[0], FLOATS, (*x.shape[:-1], weight.shape[0]))
