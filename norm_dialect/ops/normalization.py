"""The norms, and the residual add before them."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.types import F32, FLOATS, per_row

WEIGHT_OPTIONS = {"weight_offset": checks.f32(default=0), "round_before_weight": checks.float_type}
SMALLEST_FLOOR = 2.0**-100
"""The least floor of an L2 norm, whose reciprocal must be finite."""


class Normalization(NormOp):
    roles = {"x": Role.STREAMED, "weight": Role.SHARED, "bias": Role.SHARED}
    operand_counts = (1, 2, 3)
    usual_types = {"y": "x"}
    known = {"eps": checks.f32(least=0), **WEIGHT_OPTIONS}
    required = ("eps",)

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        for role, operand in zip(("weight", "bias"), self.operands[1:]):
            checks.columns(role, operand, x)
        if len(self.operands) == 3 and (weight := self.operands[1].type) != (bias := self.operands[2].type):
            raise Invalid(f"weight and bias must have one type, but are {weight} and {bias}")
        if "weight_offset" in self.attributes and self.operand("weight") is None:
            raise Invalid("has 'weight_offset' but no weight")
        checks.tensor("y", self.results[0], FLOATS, x.shape)
        for role, result in zip(self.result_roles[1:], self.results[1:]):
            checks.tensor(role, result, [F32], per_row(x.shape))


class RMSNorm(Normalization, name="rmsnorm"):
    """Divides each row by its root mean square.

    `y = x * rstd * (weight + weight_offset) + bias`, where `rstd = rsqrt(mean(x * x) + eps)`.
    `round_before_weight` rounds `x * rstd` to that type, as Llama does.

        %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32}
            : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
    """

    result_roles = ("y", "rstd")
    result_counts = (1, 2)


class LayerNorm(Normalization, name="layernorm"):
    """Subtracts each row's mean, and then does what `norm.rmsnorm` does.

    %y, %mean, %rstd = "norm.layernorm"(%x) {eps = 1.0e-5 : f32}
        : (tensor<?x64xf16>) -> (tensor<?x64xf16>, tensor<?x1xf32>, tensor<?x1xf32>)
    """

    result_roles = ("y", "mean", "rstd")
    result_counts = (1, 3)


class L2Norm(Normalization, name="l2norm"):
    """Divides each row, which has a static length, by its Euclidean length.

    `x * gain / max(sqrt(sum(x * x) + eps), floor)` stands where `norm.rmsnorm` has `x * rstd`. An absent
    floor is 0.

        %y = "norm.l2norm"(%x) {floor = 1.0e-12 : f32} : (tensor<?x64xf32>) -> tensor<?x64xf32>
    """

    result_roles = ("y",)
    known = {
        "eps": checks.f32(least=0, default=0),
        "floor": checks.f32(least=SMALLEST_FLOOR),
        "gain": checks.f32(default=1),
        **WEIGHT_OPTIONS,
    }
    required = ()  # type: ignore[assignment]

    def check(self) -> None:
        checks.static_rows("x", self.operands[0])
        Normalization.check(self)


class FusedAdd(NormOp, name="fused_add"):
    """Adds a residual. The result's type decides whether the next op sees a rounded sum.

    %sum = "norm.fused_add"(%x, %r) : (tensor<?x64xbf16>, tensor<?x64xbf16>) -> tensor<?x64xf32>
    """

    roles, result_roles = {"x": Role.STREAMED, "residual": Role.STREAMED}, ("sum",)
    operand_counts = (2,)
    usual_types = {"sum": "x"}

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        checks.tensor("residual", self.operands[1], FLOATS, x.shape)
        checks.tensor("sum", self.results[0], FLOATS, x.shape)
