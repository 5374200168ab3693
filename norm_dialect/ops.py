"""The ops of the norm dialect. `reference.py` defines what they compute.

The bindings' generated accessors and builders need `operandSegmentSizes`, which our IR does without, so
the annotated fields only declare each op, and the properties and `create` below are used instead.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from norm_mlir.dialect import checks
from norm_mlir.dialect.bindings import ext, ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.types import (
    CODES,
    ELEMENTS,
    F32,
    FLOATS,
    Element,
    Tensor,
    broadcasts_to,
    per_row,
    shape_of,
)

SMALLEST_AMAX = 2.0**-100
"""An amax below this counts as zero, which keeps a scale and its reciprocal normal f32 numbers."""

_Operand: TypeAlias = ext.Operand[Any]
_Result: TypeAlias = ext.Result[Any]


class NormDialect(ext.Dialect, name="norm"):  # type: ignore[misc, call-arg]
    pass


class NormOp(ext.Operation, dialect=NormDialect, traits=[ext.Pure]):  # type: ignore[misc, call-arg]
    """What the ops share: builders, accessors and the frame of the verifier."""

    if TYPE_CHECKING:  # At run time the bindings would take an annotation for an operand.
        roles: tuple[str, ...]
        result_roles: tuple[str, ...]
        operand_counts: tuple[int, ...]
        result_counts: tuple[int, ...]
        known: dict[str, checks.AttributeCheck]
        required: tuple[str, ...]

    roles = ("x",)
    operand_counts = result_counts = (1,)
    known = {}
    required = ()

    @classmethod
    def create(
        cls,
        operands: Sequence[ir.Value | None],
        results: Sequence[ir.Type],
        **attributes: float | str | Element | None,
    ) -> ir.OpResultList:
        """Builds the op at the insertion point. Operands and attributes that are None are left out."""
        return ir.Operation.create(
            cls.OPERATION_NAME,
            results=list(results),
            operands=[operand for operand in operands if operand is not None],
            attributes={name: _attribute(value) for name, value in attributes.items() if value is not None},
        ).results

    def operand(self, role: str) -> ir.Value | None:
        position = self.roles.index(role)
        return self.operands[position] if position < len(self.operands) else None

    def option(self, name: str) -> Any:
        """The attribute as a float, a string or an `Element`; None if it is absent."""
        if name not in self.attributes:
            return None
        attribute = self.attributes[name]
        return ELEMENTS[str(attribute.value)] if isinstance(attribute, ir.TypeAttr) else attribute.value

    @staticmethod
    def verify_invariants(op: "NormOp") -> bool:
        try:
            checks.attributes(op, op.known, op.required)
            checks.count("operands", len(op.operands), op.operand_counts, op.roles)
            checks.count("results", len(op.results), op.result_counts, op.result_roles)
            op.check()
        except Invalid as reason:
            op.location.emit_error(f"'{op.operation.name}' op {reason}")
            return False
        return True

    def check(self) -> None:
        raise NotImplementedError


def _attribute(value: float | str | Element) -> ir.Attribute:
    if isinstance(value, Element):
        return ir.TypeAttr.get(value.type)
    return ir.StringAttr.get(value) if isinstance(value, str) else ir.FloatAttr.get_f32(value)


class Normalization(NormOp):
    source: _Operand
    affine: Sequence[_Operand]
    normalized: _Result
    saved: Sequence[_Result]

    roles = ("x", "weight", "bias")
    operand_counts = (1, 2, 3)
    known = {
        "eps": checks.f32(least=0),
        "weight_offset": checks.f32(),
        "round_before_weight": checks.float_type,
    }
    required = ("eps",)

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        for role, operand in zip(self.roles[1:], self.operands[1:]):
            checks.columns(role, operand, x)
        if len(self.operands) == 3 and (weight := self.operands[1].type) != (bias := self.operands[2].type):
            raise Invalid(f"weight and bias must have one type, but are {weight} and {bias}")
        if "weight_offset" in self.attributes and self.operand("weight") is None:
            raise Invalid("has 'weight_offset' but no weight")
        checks.tensor("y", self.results[0], FLOATS, x.shape)
        for role, result in zip(self.result_roles[1:], self.results[1:]):
            checks.tensor(role, result, [F32], per_row(x.shape))


class RMSNorm(Normalization, name="rmsnorm"):  # type: ignore[call-arg]
    """Divides each row by its root mean square.

    `y = x * rstd * (weight + weight_offset) + bias`, where `rstd = rsqrt(mean(x * x) + eps)`.

        %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32}
            : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
    """

    result_roles = ("y", "rstd")
    result_counts = (1, 2)


class LayerNorm(Normalization, name="layernorm"):  # type: ignore[call-arg]
    """Subtracts each row's mean, and then does what `norm.rmsnorm` does.

    %y, %mean, %rstd = "norm.layernorm"(%x) {eps = 1.0e-5 : f32}
        : (tensor<?x64xf16>) -> (tensor<?x64xf16>, tensor<?x1xf32>, tensor<?x1xf32>)
    """

    result_roles = ("y", "mean", "rstd")
    result_counts = (1, 3)


class FusedAdd(NormOp, name="fused_add"):  # type: ignore[call-arg]
    """Adds a residual. The result's type decides whether the next op sees a rounded sum.

    %sum = "norm.fused_add"(%x, %r) : (tensor<?x64xbf16>, tensor<?x64xbf16>) -> tensor<?x64xf32>
    """

    source: _Operand
    residual: _Operand
    total: _Result

    roles, result_roles = ("x", "residual"), ("sum",)
    operand_counts = (2,)

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        checks.tensor("residual", self.operands[1], FLOATS, x.shape)
        checks.tensor("sum", self.results[0], FLOATS, x.shape)


def _qmax(name: str, attribute: ir.Attribute) -> None:
    if not isinstance(attribute, ir.FloatAttr | ir.IntegerAttr):
        raise Invalid(f"'{name}' must be a number, but is {attribute}")


class Quantization(NormOp):
    @property
    def limits(self) -> tuple[float, float]:
        """Where q saturates: at plus and minus `qmax` if that is given, or else at the format's ends."""
        qmax, format_limits = self.option("qmax"), Tensor.of(self.results[0]).element.limits
        assert format_limits is not None
        return format_limits if qmax is None else (-qmax, qmax)

    def check_codes(self) -> Tensor:
        x = checks.rows("x", self.operands[0])
        codes = checks.tensor("q", self.results[0], CODES, x.shape).element
        assert codes.limits is not None
        if (qmax := self.limits[1]) not in range(1, int(codes.limits[1]) + 1):
            raise Invalid(f"'qmax' must be a whole number from 1 to {codes.limits[1]}, but is {qmax:g}")
        return x


class Quant(Quantization, name="quant"):  # type: ignore[call-arg]
    """Quantises each row by its own largest magnitude.

    `v = x * smooth`, `scale = max(max(|v|, amax_min) / qmax, scale_min)`, `q = round(v / scale)`.

        %q, %scale = "norm.quant"(%x) : (tensor<?x64xf32>) -> (tensor<?x64xi8>, tensor<?x1xf32>)
    """

    source: _Operand
    smoothing: Sequence[_Operand]
    codes: _Result
    scales: _Result

    roles, result_roles = ("x", "smooth"), ("q", "scale")
    operand_counts, result_counts = (1, 2), (2,)
    known = {
        "qmax": _qmax,
        "amax_min": checks.f32(least=SMALLEST_AMAX),
        "scale_min": checks.f32(least=SMALLEST_AMAX),
    }

    def check(self) -> None:
        x = self.check_codes()
        if (smooth := self.operand("smooth")) is not None:
            checks.columns("smooth", smooth, x)
        checks.tensor("scale", self.results[1], [F32], per_row(x.shape))


class QuantStatic(Quantization, name="quant_static"):  # type: ignore[call-arg]
    """Quantises by one given scale: `q = saturate(round(x / scale))`.

    %q = "norm.quant_static"(%x, %scale) : (tensor<?x64xf32>, tensor<1xf32>) -> tensor<?x64xi8>
    """

    source: _Operand
    scale: _Operand
    codes: _Result

    roles, result_roles = ("x", "scale"), ("q",)
    operand_counts = (2,)
    known = {"qmax": _qmax}

    def check(self) -> None:
        x = self.check_codes()
        scale = checks.tensor("scale", self.operands[1], [F32])
        if len(scale.shape) > len(x.shape) or any(size != 1 for size in scale.shape):
            raise Invalid(f"scale must hold one value and have at most x's rank, but is {scale}")


class Reduce(NormOp, name="reduce"):  # type: ignore[call-arg]
    """Reduces each row of f32 values to one. Part of a row program.

    The kinds are `mean`; `variance`, the mean of `(x - centre)^2`; `amax`, the largest magnitude, which is
    NaN if any element is; and `amaxnum`, the same but free to ignore a NaN.

        %m = "norm.reduce"(%x) {kind = "mean"} : (tensor<?x64xf32>) -> tensor<?x1xf32>
    """

    source: _Operand
    about: Sequence[_Operand]
    reduced: _Result

    roles, result_roles = ("x", "centre"), ("reduced",)
    operand_counts = (1, 2)
    known = {"kind": checks.one_of("mean", "variance", "amax", "amaxnum")}
    required = ("kind",)

    def check(self) -> None:
        shape = per_row(checks.rows("x", self.operands[0], [F32]).shape)
        checks.tensor("the result", self.results[0], [F32], shape)
        centre = self.operand("centre")
        if (centre is not None) != (self.option("kind") == "variance"):
            raise Invalid("takes a centre if and only if its kind is 'variance'")
        if centre is not None:
            checks.tensor("centre", centre, [F32], shape)


class Broadcast(NormOp, name="broadcast"):  # type: ignore[call-arg]
    """Repeats a scalar or a tensor to a larger shape. Part of a row program.

    It has no shape operands: inside a kernel every dynamic size is that of the kernel's x.

        %wide = "norm.broadcast"(%rstd) : (tensor<?x1xf32>) -> tensor<?x64xf32>
    """

    source: _Operand
    repeated: _Result

    result_roles = ("repeated",)

    def check(self) -> None:
        source, result = self.operands[0].type, self.results[0].type
        ranked = isinstance(source, ir.RankedTensorType)
        shape, element = (shape_of(source), source.element_type) if ranked else ((), source)
        if not (
            isinstance(result, ir.RankedTensorType)
            and result.element_type == element
            and broadcasts_to(shape, shape_of(result))
        ):
            raise Invalid(f"cannot broadcast {source} to {result}")


LAYER_OPS = (RMSNorm, LayerNorm, FusedAdd, Quant, QuantStatic)
"""The ops that people and the importer write, as opposed to those of a row program."""
