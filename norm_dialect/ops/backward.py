"""The gradients of the norms."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.ops.normalization import WEIGHT_OPTIONS
from norm_mlir.dialect.types import F32, FLOATS, per_row, shape_of


class Backward(NormOp):
    """Operands are dy, x, the statistics that the forward op saved, and its weight if it had one."""

    result_roles = ("dx", "dweight", "dbias")
    result_counts = (1, 2, 3)
    usual_types = {"dx": "x"}
    known = WEIGHT_OPTIONS

    @property
    def sums(self) -> list[ir.Value]:
        """The results that are sums over rows."""
        return list(self.results)[1:]

    def check(self) -> None:
        x, weight = checks.rows("x", self.operands[1]), self.operand("weight")
        checks.tensor("dy", self.operands[0], FLOATS, x.shape)
        for role, statistic in zip(list(self.roles)[2:-1], self.operands[2:]):
            checks.tensor(role, statistic, [F32], per_row(x.shape))
        checks.tensor("dx", self.results[0], FLOATS, x.shape)
        if weight is None:
            if self.sums or "weight_offset" in self.attributes:
                raise Invalid(f"has {'a dweight' if self.sums else repr('weight_offset')} but no weight")
            return
        checks.columns("weight", weight, x)
        for role, result in zip(self.result_roles[1:], self.sums):
            checks.tensor(role, result, FLOATS, shape_of(weight.type))
        if len({result.type for result in self.sums}) > 1:
            first, second = (result.type for result in self.sums)
            raise Invalid(f"dweight and dbias must have one type, but are {first} and {second}")


class RMSNormBackward(Backward, name="rmsnorm_backward"):
    """Computes the gradients of `norm.rmsnorm`.

    With `n = x * rstd` and `g = dy * (weight + weight_offset)`, dx is `(g - n * mean(g * n)) * rstd`. dweight
    is the sum of `dy * n`, and dbias that of dy, over the rows that share a weight; both have its shape, and
    are zero for an empty batch. `round_before_weight` rounds only the n in dweight.

        %dx, %dw = "norm.rmsnorm_backward"(%dy, %x, %rstd, %w)
            : (tensor<?x64xbf16>, tensor<?x64xbf16>, tensor<?x1xf32>, tensor<64xbf16>)
            -> (tensor<?x64xbf16>, tensor<64xbf16>)
    """

    roles = {"dy": Role.STREAMED, "x": Role.STREAMED, "rstd": Role.SHARED, "weight": Role.SHARED}
    operand_counts = (3, 4)


class LayerNormBackward(Backward, name="layernorm_backward"):
    """Computes the gradients of `norm.layernorm`.

    They are those of `norm.rmsnorm` with `n = (x - mean) * rstd`, and `mean(g)` subtracted from g.

        %dx = "norm.layernorm_backward"(%dy, %x, %mean, %rstd)
            : (tensor<?x64xf16>, tensor<?x64xf16>, tensor<?x1xf32>, tensor<?x1xf32>) -> tensor<?x64xf16>
    """

    roles = {"dy": Role.STREAMED, "x": Role.STREAMED} | dict.fromkeys(("mean", "rstd", "weight"), Role.SHARED)
    operand_counts = (4, 5)
