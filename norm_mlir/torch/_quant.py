"""The quantiser's options."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import MX_BLOCK, SMALLEST_AMAX
from norm_mlir.dialect.types import CODES, COLUMN_MAJOR, TILINGS
from norm_mlir.torch._api.checks import check_choice, check_count, check_number
from norm_mlir.torch._execution.arrays import DTYPES


@dataclass(frozen=True)
class Quant:
    """How to quantise: `scale = max(clamp(amax, amax_min, amax_max) / qmax, scale_min)`, `q = y / scale`.

    Attributes:
        dtype: The format: int8, one of the four fp8 types, or `torch.float4_e2m1fn_x2`. fp4 codes come back
            as uint8 of half the row's length, and `out` takes either type.
        group_size: The columns that share a scale. By default a whole row, or 32 with `mx`. A row's last
            group may be partial.
        mx: Scales are powers of two, stored as `torch.float8_e8m0fnu`.
        scale_dtype: With `torch.float8_e4m3fn`, the scales are rounded to that type, as in NVFP4.
        scale_rule: How `mx` picks the power. By default it rounds up.
        rounding: For int8. By default, to nearest even.
        qmax: The largest code. By default, the format's.
        zero_scale: The scale of a row or group of zeros. By default 1.
        scale_layout: `"shuffled"` is AITER's tiling, padded to 256 rows and 8 columns. `"swizzled"` is
            FlashInfer's, padded to 128 rows and 4 columns.
        scale_alignment: Pads the stride between rows of scales, or columns if column-major, to a multiple.
    """

    dtype: torch.dtype
    _: KW_ONLY
    group_size: int | None = None
    mx: bool = False
    scale_rule: Literal["round_up", "even", "floor"] | None = None
    rounding: Literal["nearest_even", "toward_zero"] | None = None
    qmax: float | None = None
    amax_min: float | None = None
    amax_max: float | None = None
    scale_min: float | None = None
    zero_scale: float | None = None
    scale_layout: Literal["row_major", "column_major", "shuffled", "swizzled"] = "row_major"
    scale_alignment: int = 1
    scale_dtype: torch.dtype | None = None


_CODES = tuple(DTYPES[element] for element in CODES if element in DTYPES)
_DEFAULTS = {field.name: field.default for field in fields(Quant)}
_LEAST = {"qmax": 1, "zero_scale": 0, **dict.fromkeys(("amax_min", "amax_max", "scale_min"), SMALLEST_AMAX)}


def settings_of(quant: Any, is_static: bool) -> dict[str, Any]:
    """Checks `quant` and returns its fields that are not defaults. The op's verifier finds conflicts."""
    if not isinstance(quant, Quant):
        check_choice("quant", quant, _CODES)
        return {"dtype": quant}
    check_choice("quant.dtype", quant.dtype, _CODES)
    check_choice("quant.mx", quant.mx, (False, True))
    check_choice("quant.scale_dtype", quant.scale_dtype, (None, torch.float8_e4m3fn))
    if quant.mx and quant.scale_dtype is not None:
        raise NormError(f"quant.scale_dtype is {quant.scale_dtype}, but quant.mx asks for powers of two")
    check_choice("quant.scale_rule", quant.scale_rule, (None, "round_up", "even", "floor"))
    check_choice("quant.rounding", quant.rounding, (None, "nearest_even", "toward_zero"))
    check_choice("quant.scale_layout", quant.scale_layout, ("row_major", COLUMN_MAJOR, *TILINGS))
    check_count("quant.scale_alignment", quant.scale_alignment, 1)
    if quant.scale_layout in TILINGS and quant.scale_alignment != 1:
        raise NormError(
            f"quant.scale_alignment is {quant.scale_alignment}, but a layout in tiles has no stride"
        )
    settings = {"dtype": quant.dtype}
    for name, default in _DEFAULTS.items():
        value = getattr(quant, name)
        if name in _LEAST and value is not None:
            check_number(f"quant.{name}", value, _LEAST[name])
        if name != "dtype" and value != default:
            if is_static and name not in ("qmax", "rounding"):
                raise NormError(f"quant.{name} is {value!r}, but scale is given, so none is computed")
            settings[name] = value
    group: Any = MX_BLOCK if quant.group_size is None and quant.mx else quant.group_size
    if group is not None:
        check_count("quant.group_size", group, 2)
        settings["group_size"] = group
    return settings
