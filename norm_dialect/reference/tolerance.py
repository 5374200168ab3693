"""Reads a kernel's results back from their arrays, and judges them against the reference."""

from dataclasses import dataclass

import numpy as np

from norm_mlir.dialect.reference.interval import Array, Estimate
from norm_mlir.dialect.types import CODES, TILINGS, Element, Tensor

BIT_EQUAL_SHARE = 0.995
BIT_EQUAL_SAMPLE = 100_000
"""The share of 16-bit and 8-bit outputs that must equal the reference, in a sample of at least this size."""


def unpack(stored: Array, type_: Tensor, rows: int) -> Array:
    """Returns `stored` in the type's own shape. `rows` is its first size, without the padding of tiles."""
    if type_.element.per_byte > 1:
        nibbles = np.stack([stored & 15, stored >> 4], axis=-1)
        return nibbles.reshape(*stored.shape[:-1], 2 * stored.shape[-1]).view(type_.element.dtype)
    if tiling := TILINGS.get(type_.layout):
        starts = tiling.row_offset(np.arange(rows), stored.shape[1])
        found: Array = stored.ravel()[starts[:, None] + tiling.column_offset(np.arange(type_.shape[1] or 0))]
        return found
    return stored


@dataclass(frozen=True)
class Verdict:
    """The outcome of comparing one result with the reference. Verdicts on its parts can be added."""

    elements: int
    equal: int
    wrong: int
    narrow: bool
    """Whether the elements have fewer than 32 bits, and so must mostly be bit-equal."""
    example: str = ""
    is_loose: bool = False
    """Whether the reference bounds roundings that it cannot repeat, so that `narrow` is false regardless."""

    def __add__(self, other: "Verdict") -> "Verdict":
        counts = self.elements + other.elements, self.equal + other.equal, self.wrong + other.wrong
        return Verdict(*counts, self.narrow, self.example or other.example)

    @property
    def passed(self) -> bool:
        sampled = self.narrow and self.elements >= BIT_EQUAL_SAMPLE
        return not self.wrong and (not sampled or self.equal >= BIT_EQUAL_SHARE * self.elements)

    def __str__(self) -> str:
        if self.wrong:
            return f"{self.wrong} of {self.elements} elements are wrong; {self.example}"
        if self.narrow and self.elements:
            return f"{self.equal / self.elements:.3%} bit-equal"
        return "within the error bound" if self.is_loose else "within f32 noise"


def judge(actual: Array, expected: Estimate, element: Element) -> Verdict:
    # A broadcast's dynamic sizes are still open in the reference.
    expected = expected.rearranged(lambda values: np.broadcast_to(values, actual.shape))
    with np.errstate(all="ignore"):
        wrong = ~expected.admits(actual, holds_nan=element.has_nan or element not in CODES)
        equal = (actual.astype(np.float64) == expected.value) | np.isnan(expected.value)
    example = ""
    if wrong.any():
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        example = f"at {list(at)} found {float(actual[at]):.9g}, expected {expected.value[at]:.9g}"
    return Verdict(actual.size, int(equal.sum()), int(wrong.sum()), actual.itemsize < 4, example)
