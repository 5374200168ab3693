"""The parts that op verifiers are made of. Each raises `Invalid` with the offending value."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.errors import unknown
from norm_mlir.dialect.limits import MAX_RANK, MAX_ROW_LENGTH
from norm_mlir.dialect.types import (
    COLUMN_MAJOR,
    F32,
    FLOATS,
    I32,
    I64,
    PARTIAL_SUMS,
    SHUFFLED,
    SWIZZLED,
    Element,
    Shape,
    Tensor,
    broadcasts_to,
    format_shape,
    is_supported,
    per_row,
)


@dataclass(frozen=True)
class AttributeKind:
    """The values that an attribute may have."""

    check: Callable[[str, ir.Attribute], None]
    description: str
    base: str | None
    """MLIR's name for the class of such attributes, such as `builtin.float`, if they are all of one."""
    default: float | str | None = None
    """The value that means the same as leaving the attribute out."""
    choices: tuple[str, ...] = ()


class Invalid(Exception):
    pass


def count(what: str, found: int, allowed: Sequence[int], roles: Sequence[str]) -> None:
    if found not in allowed:
        forms = " or ".join(f"({', '.join(roles[:number])})" for number in allowed)
        raise Invalid(f"takes the {what} {forms}, but has {found}")


def tensor(
    role: str,
    value: ir.Value,
    elements: Collection[Element],
    shape: Shape | None = None,
    laid_out: bool = False,
) -> Tensor:
    if isinstance(value.type, ir.RankedTensorType) and isinstance(value.type.encoding, ir.StringAttr):
        one_of(COLUMN_MAJOR, SHUFFLED, SWIZZLED).check("layout", value.type.encoding)
    if isinstance(value.type, ir.RankedTensorType) and value.type.rank > MAX_RANK:
        raise Invalid(f"{role} has {value.type.rank} axes, but the limit is {MAX_RANK}")
    if not is_supported(value.type) or (found := Tensor.of(value)).element not in elements:
        names = " or ".join(element.name for element in elements)
        raise Invalid(f"{role} must be a ranked tensor of {names}, but is {value.type}")
    if found.layout and not laid_out:
        raise Invalid(f"{role} cannot have a layout, but is {found}")
    if shape is not None and found.shape != shape:
        raise Invalid(f"{role} must have shape {format_shape(shape)}, but is {found}")
    return found


def rows(role: str, value: ir.Value, elements: Collection[Element] = FLOATS) -> Tensor:
    found = tensor(role, value, elements)
    if not found.shape or found.shape[-1] == 0:
        raise Invalid(f"{role} must have a last axis of at least one element, but is {found}")
    return found


def mapped_length(length: int) -> None:
    """Checks the limit on a row's length, for a verifier that goes on to evaluate a map on every column."""
    if length > MAX_ROW_LENGTH:
        raise Invalid(f"has rows of {length} elements, but the limit is {MAX_ROW_LENGTH}")


def static_rows(role: str, value: ir.Value) -> tuple[Tensor, int]:
    """Checks rows of floats whose length is static, and returns that length too."""
    found = rows(role, value)
    if found.shape[-1] is None:
        raise Invalid(f"{role} must have a static row length, but is {found}")
    return found, found.shape[-1]


def spans_columns(shape: Shape, x: Tensor) -> bool:
    return bool(shape) and broadcasts_to(shape, x.shape) and (shape[-1] != 1 or x.shape[-1] == 1)


def columns(role: str, value: ir.Value, x: Tensor) -> None:
    """One value for each column of x, shared by all its rows or by some (a weight for each head)."""
    if not spans_columns(tensor(role, value, FLOATS).shape, x):
        raise Invalid(
            f"{role} must have x's row length and broadcast to x's shape {format_shape(x.shape)}, "
            f"but is {value.type}"
        )


def partial_sums(role: str, value: ir.Value) -> Shape:
    """Checks a workspace, and gives the shape of the sum that it holds the parts of."""
    found = Tensor.of(value) if is_supported(value.type) else None
    if not found or found != Tensor((*found.shape[:-1], None), F32, PARTIAL_SUMS) or len(found.shape) < 2:
        raise Invalid(f'{role} must be a tensor<...x?xf32, "{PARTIAL_SUMS}">, but is {value.type}')
    return found.shape[:-1]


def table(value: ir.Value, positions: ir.Value, shape: Shape) -> int:
    """Checks a table, and the position in it of each row of `shape`. Gives the table's row length."""
    found = tensor("table", value, FLOATS)
    if len(found.shape) != 2 or not found.shape[1] or found.shape[0] == 0:
        raise Invalid(f"table must have two axes, at least one row and a static row length, but is {found}")
    places = tensor("positions", positions, [I32, I64])
    if places.shape[-1:] != (1,) or not broadcasts_to(places.shape, per_row(shape)):
        raise Invalid(f"positions must broadcast to {format_shape(per_row(shape))}, but is {places}")
    return found.shape[1]


def attributes(op: ir.OpView, known: Mapping[str, AttributeKind], required: Collection[str]) -> None:
    """MLIR accepts undeclared attributes, so without this a misspelt one would change the result."""
    for name, attribute in op.attributes.items():
        if name in known:
            known[name].check(name, attribute)
        elif "." not in name:  # A dotted name belongs to some dialect, and may be discarded.
            raise Invalid(f"has {unknown('attribute', name, known)}")
    for name in required:
        if name not in op.attributes:
            raise Invalid(f"needs the attribute '{name}'")


def f32(least: float = -math.inf, default: float | None = None) -> AttributeKind:
    def check(name: str, attribute: ir.Attribute) -> None:
        if not isinstance(attribute, ir.FloatAttr) or not isinstance(attribute.type, ir.F32Type):
            raise Invalid(f"'{name}' must be an f32, such as 1.0e-6 : f32, but is {attribute}")
        if not (math.isfinite(attribute.value) and attribute.value >= least):
            bound = f" and at least {least:g}" if math.isfinite(least) else ""
            raise Invalid(f"'{name}' must be finite{bound}, but is {attribute.value:g}")

    shown = f"2^{math.log2(least):g}" if least > 0 else f"{least:g}"
    return AttributeKind(check, f"f32≥{shown}" if math.isfinite(least) else "f32", "builtin.float", default)


def whole(least: int, default: int | None = None) -> AttributeKind:
    def check(name: str, attribute: ir.Attribute) -> None:
        if not isinstance(attribute, ir.IntegerAttr) or attribute.value < least:
            raise Invalid(f"'{name}' must be a whole number of at least {least}, but is {attribute}")

    return AttributeKind(check, f"integer≥{least}", "builtin.integer", default)


def one_of(*choices: str, default: str | None = None) -> AttributeKind:
    def check(name: str, attribute: ir.Attribute) -> None:
        if not isinstance(attribute, ir.StringAttr):
            raise Invalid(f"'{name}' must be a string, but is {attribute}")
        if attribute.value not in choices:
            raise Invalid(f"has {unknown(name, attribute.value, choices)}")

    return AttributeKind(check, "|".join(f'"{each}"' for each in choices), "builtin.string", default, choices)


def _number(name: str, attribute: ir.Attribute) -> None:
    if not isinstance(attribute, ir.FloatAttr | ir.IntegerAttr):
        raise Invalid(f"'{name}' must be a number, but is {attribute}")


def _unit(name: str, attribute: ir.Attribute) -> None:
    if not isinstance(attribute, ir.UnitAttr):
        raise Invalid(f"'{name}' takes no value, and is either there or left out, but is {attribute}")


def _float_type(name: str, attribute: ir.Attribute) -> None:
    names = [element.name for element in FLOATS]
    if not isinstance(attribute, ir.TypeAttr) or str(attribute.value) not in names:
        raise Invalid(f"'{name}' must be the type {' or '.join(names)}, but is {attribute}")


def _column_map(name: str, attribute: ir.Attribute) -> None:
    if not isinstance(attribute, ir.AffineMapAttr) or (
        attribute.value.n_inputs,
        len(attribute.value.results),
    ) != (1, 1):
        raise Invalid(f"'{name}' must be an affine map from one column to another, but is {attribute}")


number = AttributeKind(_number, "number", None)
unit = AttributeKind(_unit, "unit", "builtin.unit")
float_type = AttributeKind(_float_type, "|".join(element.name for element in FLOATS), "builtin.type")
column_map = AttributeKind(_column_map, "affine_map", "builtin.affine_map")
