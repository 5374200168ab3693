"""Shape arithmetic for the matcher. A dynamic size never broadcasts, as in torch-mlir's own lowerings."""

import math
from collections.abc import Collection, Sequence

from norm_mlir.dialect.types import Shape, with_rank


def count(shape: Shape) -> int | None:
    """Returns the number of elements, if it is static."""
    sizes = [size for size in shape if size is not None]
    return math.prod(sizes) if len(sizes) == len(shape) else None


def trimmed(shape: Shape) -> Shape:
    """Returns `shape` without its leading ones, which mean nothing to broadcasting."""
    while shape and shape[0] == 1:
        shape = shape[1:]
    return shape


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(
        next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)
        for sizes in zip(*(with_rank(shape, rank) for shape in shapes))
    )


def permuted(shape: Shape, axes: Sequence[int]) -> Shape:
    """Returns `shape` with its axes in the order `axes`, or unchanged if `axes` is empty."""
    return tuple(shape[axis] for axis in axes) if axes else shape


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Returns `shape` with another size on `axis`, which is counted from the end."""
    return (*shape[:axis], size, *shape[len(shape) + axis + 1 :])


def reduced(shape: Shape, axes: Collection[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def regroups(shape: Shape, other: Shape) -> bool:
    """Returns whether the shapes differ only in how they group the static axes after the last dynamic one."""
    split = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
    return shape[:split] == other[:split] and count(shape[split:]) == count(other[split:])


def row_start(shape: Shape, length: int | None) -> int | None:
    """Returns the first of the trailing axes that make rows of `length`. A dynamic row is one axis."""
    for axis in reversed(range(len(shape))):
        if count(shape[axis:]) == length:
            return axis
    return None


def as_rows(shape: Shape, per_row: Shape, length: int | None) -> Shape | None:
    """Returns `shape` with each row as one axis, if `per_row` broadcasts exactly one value to each row."""
    start = row_start(shape, length)
    if start is None or trimmed(per_row) != trimmed(reduced(shape, range(start, len(shape)))):
        return None
    return (*shape[:start], length) if length is not None or start == len(shape) - 1 else None
