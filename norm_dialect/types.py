"""Element types, and tensor types as plain records that outlive an MLIR context."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from norm_mlir.dialect.bindings import ir

Shape = tuple[int | None, ...]
"""Sizes by axis; None is a dynamic size."""


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    """MLIR's spelling."""
    dtype_name: str
    """NumPy's and PyTorch's spelling."""
    size: int
    """In bytes."""
    limits: tuple[float, float] | None = None
    """The least and greatest code of a quantised format."""

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        # ml_dtypes takes most of a second to import, which commands that run no kernel need not pay.
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), self.dtype_name, self.dtype_name))

    @property
    def type(self) -> ir.Type:
        return ir.Type.parse(self.name)

    def __str__(self) -> str:
        return self.name


F32 = Element("f32", "float32", 4)
F16 = Element("f16", "float16", 2)
BF16 = Element("bf16", "bfloat16", 2)
I8 = Element("i8", "int8", 1, limits=(-128, 127))

FLOATS = (F32, F16, BF16)
CODES = (I8,)
ELEMENTS = {element.name: element for element in (*FLOATS, *CODES)}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    element: Element

    @staticmethod
    def of(value: ir.Value) -> "Tensor":
        """The type of a value that a verifier has accepted."""
        return Tensor(shape_of(value.type), ELEMENTS[str(value.type.element_type)])

    @property
    def type(self) -> ir.Type:
        return tensor_type(self.shape, self.element.type)

    def __str__(self) -> str:
        return f"tensor<{'x'.join([*_sizes(self.shape), self.element.name])}>"


def is_supported(type_: ir.Type) -> bool:
    """Whether `type_` is a plain ranked tensor of an element type in the table."""
    return (
        isinstance(type_, ir.RankedTensorType)
        and type_.encoding is None
        and str(type_.element_type) in ELEMENTS
    )


def shape_of(type_: ir.Type) -> Shape:
    return tuple(None if size < 0 else size for size in type_.shape)


def tensor_type(shape: Shape, element: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([dynamic if size is None else size for size in shape], element)


def per_row(shape: Shape) -> Shape:
    """The shape of one value for each row of `shape`."""
    return (*shape[:-1], 1)


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    """NumPy's rule, one way. A dynamic size is checked at the call, and never broadcasts."""
    return len(shape) <= len(whole) and all(
        size in (1, other, None) or other is None for size, other in zip(reversed(shape), reversed(whole))
    )


def format_shape(shape: Shape) -> str:
    return "x".join(_sizes(shape)) or "()"


def _sizes(shape: Shape) -> list[str]:
    return ["?" if size is None else str(size) for size in shape]
