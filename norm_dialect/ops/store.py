"""The op that writes rows into a cache, at places that are picked by index."""

from dataclasses import dataclass

from norm_mlir.dialect import checks
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp, Role
from norm_mlir.dialect.types import CODES, FLOATS, I32, I64, broadcasts_to, format_shape, per_row, shape_of

STORED = tuple(element for element in (*FLOATS, *CODES) if element.per_byte == 1)
"""The element types that a cache may have."""


@dataclass(frozen=True)
class Placement:
    """How the axes of a cache correspond to those of the rows that are stored into it."""

    axis: int
    """The axis of x that the slots replace, which is also the cache's first axis of slots."""
    count: int
    """How many axes of the cache a slot is split over, such as two for a page and a place in it."""
    rank: int
    """The rank of x."""
    in_runs: bool
    """Whether a row takes the cache's last two axes, and so is cut into runs of adjacent columns."""
    wraps: bool = False
    """Whether a negative slot counts from the end."""

    @property
    def slot_axes(self) -> range:
        return range(self.axis, self.axis + self.count)

    @property
    def followed(self) -> dict[int, int]:
        """Maps each other leading axis of x to the axis of the cache that has the same index."""
        others = (axis for axis in range(self.rank - 1) if axis != self.axis)
        return {axis: axis + (self.count - 1) * (axis > self.axis) for axis in others}


class Store(NormOp, name="store"):
    """Returns the cache with each row of x written at its slot. A slot outside the cache is skipped.

    The cache has x's shape, but with one or more axes of slots in the place of `axis`, which a slot counts
    through in row-major order. If its last size is not x's static row length, its last two axes together hold
    a row. With `negative = "wrap"`, a negative slot counts from the end.

        %new = "norm.store"(%k, %cache, %slots) : (tensor<?x8x64xbf16>, tensor<?x16x8x64xbf16>,
            tensor<?x1x1xi64>) -> tensor<?x16x8x64xbf16>
    """

    roles = {"x": Role.STREAMED, "cache": Role.DESTINATION, "slots": Role.SHARED}
    result_roles = ("updated",)
    operand_counts = (3,)
    same_types = {"updated": "cache"}
    known = {
        "axis": checks.whole(least=0, default=0),
        "negative": checks.one_of("skip", "wrap", default="skip"),
    }

    @property
    def placement(self) -> Placement:
        x, cache = (shape_of(self.operands[position].type) for position in (0, 1))
        in_runs = cache[-1] != x[-1]
        count = len(cache) - len(x) + 1 - in_runs
        return Placement(self.option("axis") or 0, count, len(x), in_runs, self.option("negative") == "wrap")

    def check(self) -> None:
        x = checks.rows("x", self.operands[0], STORED)
        cache, placement = checks.rows("cache", self.operands[1], [x.element]), self.placement
        if (x.shape[-1] or 0) < 2:
            raise Invalid(f"x must have a static row length of at least 2, but is {x}")
        if placement.axis >= len(x.shape) - 1:
            raise Invalid(f"'axis' must be a leading axis of {x}, but is {placement.axis}")
        if placement.count < 1 or (
            placement.in_runs and (cache.shape[-2] or 0) * (cache.shape[-1] or 0) != x.shape[-1]
        ):
            raise Invalid(f"the last axis or the last two of {cache} must hold a row of {x}, after the slots")
        if any(x.shape[own] != cache.shape[theirs] for own, theirs in placement.followed.items()):
            raise Invalid(f"{cache} must have the sizes of {x} on each leading axis but {placement.axis}")
        slots = checks.tensor("slots", self.operands[2], [I32, I64])
        if slots.shape[-1:] != (1,) or not broadcasts_to(slots.shape, per_row(x.shape)):
            raise Invalid(f"slots must broadcast to {format_shape(per_row(x.shape))}, but is {slots}")
        if any(cache.shape[axis] == 0 for axis in placement.slot_axes):
            raise Invalid(f"cache must have at least one slot, but is {cache}")
        checks.tensor("updated", self.results[0], [x.element], cache.shape)
