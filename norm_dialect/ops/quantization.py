"""The quantisers."""

import math

from norm_mlir.dialect import checks
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import (
    CODES,
    E4M3,
    E8M0,
    F32,
    FLOATS,
    I8,
    TILINGS,
    Tensor,
    format_shape,
    per_row,
    shape_of,
)

SMALLEST_AMAX = 2.0**-100
"""An amax below this counts as zero, which keeps a scale and its reciprocal normal f32 numbers."""

MX_BLOCK = 32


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
        qmax, largest = self.limits[1], codes.limits[1]
        if not 1 <= qmax <= largest or (codes is I8 and qmax % 1):
            number = "a whole number" if codes is I8 else "a number"
            raise Invalid(f"'qmax' must be {number} from 1 to {largest}, but is {qmax:g}")
        if "rounding" in self.attributes and codes is not I8:
            raise Invalid(f"has 'rounding', which is for integers; {codes} always rounds to nearest even")
        if (x.shape[-1] or 0) % codes.per_byte:
            raise Invalid(
                f"packs {codes} two to a byte, so the row length must be even, but is {x.shape[-1]}"
            )
        return x

    def check_single(self, name: str) -> None:
        found = checks.tensor(name, self.operand(name), [F32])
        if len(found.shape) > self.operands[0].type.rank or any(size != 1 for size in found.shape):
            raise Invalid(f"{name} must hold one value and have at most x's rank, but is {found}")


_ENCODING = {
    "qmax": checks.number,
    "rounding": checks.one_of("nearest_even", "toward_zero", default="nearest_even"),
}


class DynamicQuant(Quantization):
    """A quantiser that computes its scales from the largest magnitudes."""

    result_roles, result_counts = ("q", "scale"), (2,)
    known = {
        **_ENCODING,
        "group_size": checks.whole(least=2),
        "amax_min": checks.f32(least=SMALLEST_AMAX),
        "amax_max": checks.f32(least=SMALLEST_AMAX),
        "scale_min": checks.f32(least=SMALLEST_AMAX),
        "zero_scale": checks.f32(least=0, default=1),
        "guard": checks.one_of("zero", "zero_or_nan", "none", default="zero"),
        "scale_rule": checks.one_of("round_up", "even", "floor", default="round_up"),
    }

    @property
    def is_mx(self) -> bool:
        return Tensor.of(self.results[1]).element is E8M0

    @property
    def has_fp8_scales(self) -> bool:
        return Tensor.of(self.results[1]).element is E4M3

    @property
    def group(self) -> int | None:
        """The columns that share a scale; None if a whole row does."""
        length, groups = shape_of(self.operands[0].type)[-1], shape_of(self.results[1].type)[-1]
        if groups == 1:
            return None
        return int(self.option("group_size") or (length or 0) // (groups or 1))

    def check(self) -> None:
        x = self.check_codes()
        if (smooth := self.operand("smooth")) is not None:
            checks.columns("smooth", smooth, x)
        scale = checks.tensor("scale", self.results[1], [F32, E8M0, E4M3], laid_out=True)
        self._check_groups(x, scale)
        if (self.option("amax_min") or 0) > (self.option("amax_max") or math.inf):
            raise Invalid(
                f"'amax_min' {self.option('amax_min'):g} is above 'amax_max' {self.option('amax_max'):g}"
            )
        for name, element in (("scale_min", F32), ("zero_scale", F32), ("guard", F32), ("scale_rule", E8M0)):
            if name in self.attributes and scale.element is not element:
                raise Invalid(f"has '{name}', which does not apply to a scale of {scale.element}")
        if "guard" in self.attributes and (self.option("amax_min") or self.option("scale_min")):
            raise Invalid("has 'guard', which does not apply to a scale with a lower bound")
        if scale.layout in TILINGS and (len(scale.shape) != 2 or self.group is None or not scale.shape[1]):
            raise Invalid(
                f"a {scale.layout} scale needs two axes and a static number of groups above 1, but is {scale}"
            )

    def _check_groups(self, x: Tensor, scale: Tensor) -> None:
        if len(scale.shape) != len(x.shape) or scale.shape[:-1] != x.shape[:-1]:
            raise Invalid(
                f"scale must have x's leading axes, as {format_shape(per_row(x.shape))}, but is {scale}"
            )
        length, groups, size = x.shape[-1], scale.shape[-1], self.option("group_size")
        if length is None:
            if groups != (None if size else 1):
                raise Invalid(
                    f"a dynamic row takes one scale, or 'group_size' and a dynamic number; not {scale}"
                )
        elif size:
            if groups != (count := ceil_div(length, size)):
                raise Invalid(
                    f"groups of {size} in a row of {length} take {count} scales, but scale is {scale}"
                )
        elif not groups or length % groups or 1 < groups == length:
            raise Invalid(f"a row of {length} does not divide into groups for the scale {scale}")
        if self.is_mx and not size and (self.group or length) != MX_BLOCK:
            raise Invalid(f"MX takes a scale for every {MX_BLOCK} columns, but x is {x} and scale is {scale}")


class Quant(DynamicQuant, name="quant"):
    """Quantises each row, or each group of columns in it, by its own largest magnitude.

    With `v = x * smooth` and `amax = clamp(max|v|, amax_min, amax_max)`, the scale is
    `max(amax / qmax, scale_min)` and q is `saturate(round(v / scale))`. The scale's type gives the groups and
    the format.

        %q, %scale = "norm.quant"(%x) : (tensor<?x256xf32>) -> (tensor<?x256xf8E4M3FN>, tensor<?x2xf32>)
    """

    roles = {"x": Role.STREAMED, "smooth": Role.SHARED}
    operand_counts = (1, 2)


class QuantBounded(DynamicQuant, name="quant_bounded"):
    """Does what `norm.quant` does, but reads `amax_max` from a tensor of one f32 at run time.

    A bound below 2^-100 counts as that.

        %q, %scale = "norm.quant_bounded"(%x, %bound)
            : (tensor<?x256xf32>, tensor<1xf32>) -> (tensor<?x256xi8>, tensor<?x1xf32>)
    """

    roles = {"x": Role.STREAMED, "amax_max": Role.SHARED, "smooth": Role.SHARED}
    operand_counts = (2, 3)
    known = {name: check for name, check in DynamicQuant.known.items() if name != "amax_max"}

    def check(self) -> None:
        super().check()
        self.check_single("amax_max")


class QuantGlobal(DynamicQuant, name="quant_global"):
    """Does what `norm.quant` does with `f8E4M3FN` scales, and a global scale as in NVFP4.

    That is a tensor of one f32, and multiplies both v and amax, so `x = q * scale / global_scale`.

        %q, %scale = "norm.quant_global"(%x, %global)
            : (tensor<?x64xf32>, tensor<1xf32>) -> (tensor<?x64xf4E2M1FN>, tensor<?x4xf8E4M3FN>)
    """

    roles = {"x": Role.STREAMED, "global_scale": Role.SHARED, "smooth": Role.SHARED}
    operand_counts = (2, 3)
    known = {name: DynamicQuant.known[name] for name in (*_ENCODING, "group_size", "amax_min", "amax_max")}

    def check(self) -> None:
        checks.tensor("scale", self.results[1], [E4M3], laid_out=True)
        super().check()
        self.check_single("global_scale")


class QuantStatic(Quantization, name="quant_static"):
    """Computes `saturate(round(x / scale))`, for a tensor of one f32 that is not subnormal.

    Without a scale, it only rounds and saturates.

        %q = "norm.quant_static"(%x, %scale) : (tensor<?x64xf32>, tensor<1xf32>) -> tensor<?x64xi8>
    """

    roles, result_roles = {"x": Role.STREAMED, "scale": Role.SHARED}, ("q",)
    operand_counts = (1, 2)
    known = _ENCODING

    def check(self) -> None:
        self.check_codes()
        if self.operand("scale") is not None:
            self.check_single("scale")


class Amax(NormOp, name="amax"):
    """Gives the largest magnitude of each row, or of each group of columns. It is NaN if any element is.

    The result's last axis counts the groups, whose size must be static.

        %amax = "norm.amax"(%x) : (tensor<?x256xbf16>) -> tensor<?x2xf32>
    """

    result_roles = ("amax",)

    @property
    def group(self) -> int | None:
        """The number of columns in a group, or None for a whole row."""
        length, groups = shape_of(self.operands[0].type)[-1], shape_of(self.results[0].type)[-1]
        return length // groups if length and groups and groups > 1 else None

    def check(self) -> None:
        x, amax = checks.rows("x", self.operands[0]), checks.tensor("amax", self.results[0], FLOATS)
        if len(amax.shape) != len(x.shape) or amax.shape[:-1] != x.shape[:-1]:
            raise Invalid(
                f"amax must have x's leading axes, as {format_shape(per_row(x.shape))}, but is {amax}"
            )
        length, groups = x.shape[-1], amax.shape[-1]
        if groups != 1 and not (length and groups and groups < length and length % groups == 0):
            raise Invalid(f"the rows of {x} do not divide into groups of a static size for {amax}")
