"""Element types, and tensor types as plain records that outlive an MLIR context."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.limits import MAX_RANK
from norm_mlir.dialect.lock import LOCK
from norm_mlir.dialect.sizes import round_up

Shape = tuple[int | None, ...]
"""Sizes by axis; None is a dynamic size."""


class Minifloat(NamedTuple):
    bits: int
    mantissa: int
    bias: int
    nan: int | None = None
    """A code that means NaN, if the format has one."""
    signed_zero: bool = True


class Element:
    """An element type. There is one object for each, so they compare by identity."""

    def __init__(
        self,
        name: str,
        dtype_name: str,
        size: int,
        limits: tuple[float, float] | None = None,
        minifloat: Minifloat | None = None,
    ) -> None:
        self.name, self.dtype_name = name, dtype_name
        """MLIR's spelling, and that of NumPy and PyTorch."""
        self.size, self.limits, self.minifloat = size, limits, minifloat
        """The size is in bytes, and the limits are the least and greatest code of a quantised format."""

    @property
    def per_byte(self) -> int:
        return 8 // self.minifloat.bits if self.minifloat else 1

    @property
    def has_nan(self) -> bool:
        """Whether this is a quantised format that has a code for NaN."""
        return self.minifloat is not None and self.minifloat.nan is not None

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype(self.dtype_name)

    @property
    def type(self) -> ir.Type:
        return ir.Type.parse(self.name)

    def __repr__(self) -> str:
        return self.name


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    with LOCK:  # ml_dtypes takes most of a second to import, which commands that run no kernel need not pay.
        scalar: type = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
        return np.dtype(scalar)


F32 = Element("f32", "float32", 4)
F16 = Element("f16", "float16", 2)
BF16 = Element("bf16", "bfloat16", 2)
I8 = Element("i8", "int8", 1, limits=(-128, 127))
I1 = Element("i1", "bool", 1)
I16 = Element("i16", "int16", 2)
I32 = Element("i32", "int32", 4)
I64 = Element("i64", "int64", 8)


def _minifloat(name: str, dtype_name: str, largest: float, form: Minifloat) -> Element:
    return Element(name, dtype_name, 1, (-largest, largest), form)


E4M3 = _minifloat("f8E4M3FN", "float8_e4m3fn", 448, Minifloat(8, 3, 7, nan=0x7F))
E5M2 = _minifloat("f8E5M2", "float8_e5m2", 57344, Minifloat(8, 2, 15, nan=0x7F))
E4M3_FNUZ = _minifloat("f8E4M3FNUZ", "float8_e4m3fnuz", 240, Minifloat(8, 3, 8, 0x80, signed_zero=False))
E5M2_FNUZ = _minifloat("f8E5M2FNUZ", "float8_e5m2fnuz", 57344, Minifloat(8, 2, 16, 0x80, signed_zero=False))
E2M1 = _minifloat("f4E2M1FN", "float4_e2m1fn", 6, Minifloat(4, 1, 1))
E8M0 = Element("f8E8M0FNU", "float8_e8m0fnu", 1)
BYTE = Element("ui8", "uint8", 1)
"""The storage type of two 4-bit codes, with the even one in the low nibble. No op takes it."""

FLOATS = (F32, F16, BF16)
LOWEST = {F32: (2.0**-23 - 2) * 2.0**127, F16: -65504.0, BF16: (2.0**-7 - 2) * 2.0**127}
"""The most negative finite number of each."""
INTEGERS = (I1, I8, I16, I32, I64)
CODES = (I8, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E2M1)
ELEMENTS = {element.name: element for element in (*FLOATS, *CODES, *INTEGERS, E8M0, BYTE)}

COLUMN_MAJOR, SHUFFLED, SWIZZLED = "column_major", "shuffled", "swizzled"
"""The layouts of a tensor of scales other than row-major, as its type's encoding spells them."""
PARTIAL_SUMS = "partial_sums"
"""The layout of a workspace. Its last axis counts the slices of a batch, and is outermost in memory."""
LAYOUTS = (COLUMN_MAJOR, SHUFFLED, SWIZZLED, PARTIAL_SUMS)
LAST_AXIS_OUTERMOST = (COLUMN_MAJOR, PARTIAL_SUMS)


class Tiling(NamedTuple):
    """A layout of a matrix of scales in tiles, which follow one another in row-major order."""

    rows: int
    columns: int
    padding: tuple[int, int]
    """The matrix's sizes are rounded up to multiples of these."""
    row_digits: tuple[tuple[int, int], ...]
    """Splits a row's index in its tile into digits, lowest first. Each has a base and a stride in memory."""
    column_digits: tuple[tuple[int, int], ...]

    def row_offset(self, row: Any, width: int) -> Any:
        """Returns where a row starts in a matrix of the padded `width`. `row` is an array or an IR value."""
        return _offset(row, self.row_digits, self.rows * width)

    def column_offset(self, column: Any) -> Any:
        """Returns how far a column lies from the start of its row."""
        return _offset(column, self.column_digits, self.rows * self.columns)


def _offset(index: Any, digits: tuple[tuple[int, int], ...], tile_stride: int) -> Any:
    if not digits:
        return index * tile_stride
    base, stride = digits[0]
    return index % base * stride + _offset(index // base, digits[1:], tile_stride)


TILINGS: dict[str | None, Tiling] = {
    SHUFFLED: Tiling(32, 8, (256, 8), row_digits=((16, 4), (2, 1)), column_digits=((4, 64), (2, 2))),
    SWIZZLED: Tiling(128, 4, (128, 4), row_digits=((32, 16), (4, 4)), column_digits=((4, 1),)),
}
"""AITER's layout, and the one that FlashInfer and NVIDIA's block-scaled matrix products use."""


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    element: Element
    layout: str | None = None

    @staticmethod
    def of(value: ir.Value) -> "Tensor":
        """Returns the type of a value that a verifier has accepted."""
        if isinstance(type_ := value.type, ir.F32Type):
            return SCALAR
        layout = None if type_.encoding is None else type_.encoding.value
        return Tensor(shape_of(type_), ELEMENTS[str(type_.element_type)], layout)

    @property
    def type(self) -> ir.Type:
        if self == SCALAR:
            return self.element.type
        return tensor_type(self.shape, self.element.type, self.layout)

    @property
    def stored_element(self) -> Element:
        return BYTE if self.element.per_byte > 1 else self.element

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the array that holds a tensor of this type and of `shape`."""
        if tiling := TILINGS.get(self.layout):
            return tuple(map(round_up, shape, tiling.padding))
        return (*shape[:-1], shape[-1] // self.element.per_byte) if shape else ()

    def __str__(self) -> str:
        if self == SCALAR:
            return self.element.name
        encoding = f', "{self.layout}"' if self.layout else ""
        return f"tensor<{'x'.join([*_sizes(self.shape), self.element.name])}{encoding}>"


SCALAR = Tensor((), F32, "by_value")
"""Stands for the plain type `f32`, which a function or a kernel may take beside its tensors."""


def is_argument(type_: ir.Type) -> bool:
    return is_supported(type_) or isinstance(type_, ir.F32Type)


def is_supported(type_: ir.Type) -> bool:
    """Returns whether `type_` is a tensor of a rank, an element type and a layout that we take."""
    return (
        isinstance(type_, ir.RankedTensorType)
        and type_.rank <= MAX_RANK
        and (type_.encoding is None or getattr(type_.encoding, "value", None) in LAYOUTS)
        and str(type_.element_type) in ELEMENTS
    )


def shape_of(type_: ir.Type) -> Shape:
    return tuple(None if size < 0 else size for size in getattr(type_, "shape", ()))


def tensor_type(shape: Shape, element: ir.Type, layout: str | None = None) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    sizes = [dynamic if size is None else size for size in shape]
    return ir.RankedTensorType.get(sizes, element, layout and ir.StringAttr.get(layout))


def per_row(shape: Shape) -> Shape:
    """Returns the shape of one value for each row of `shape`."""
    return (*shape[:-1], 1)


def with_rank(shape: Shape, rank: int) -> Shape:
    """Returns `shape` with the leading axes of size 1 that broadcasting gives it."""
    return (1,) * (rank - len(shape)) + shape


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    """Returns whether `shape` broadcasts to `whole`. Dynamic sizes pass, and are checked at the call."""
    return len(shape) <= len(whole) and all(
        size in (1, other, None) or other is None for size, other in zip(reversed(shape), reversed(whole))
    )


def run_of(shape: Shape, whole: Shape) -> int | None:
    """Returns how many columns of `whole` each element of `shape` serves, if neither one nor all of them."""
    runs, length = shape[-1] if shape else None, whole[-1] if whole else None
    return length // runs if runs and length and 1 < runs < length else None


def memory_order(rank: int, layout: str | None) -> list[int]:
    """Returns the axes of a packed tensor, from the outermost in memory."""
    return [rank - 1, *range(rank - 1)] if rank and layout in LAST_AXIS_OUTERMOST else list(range(rank))


def format_shape(shape: Shape) -> str:
    return "x".join(_sizes(shape)) or "()"


def _sizes(shape: Shape) -> list[str]:
    return ["?" if size is None else str(size) for size in shape]
