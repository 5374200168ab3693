"""The rules that tie the shapes of attention's tensors together, for the verifier and for each call."""

import math
from collections.abc import Mapping

from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Shape, format_shape

HEAD_SIZES = range(16, 257, 16)
MAX_POSITIONS = 1 << 29
"""The most keys in a sequence, and the most rows of q. A kernel adds up to three such counts in 32 bits."""
STATISTICS = 4
"""The columns that follow a row in the workspace: its largest score, its sum of weights, and padding."""

RANKS = {
    **dict.fromkeys(("q", "k", "v", "mask"), 4),
    **dict.fromkeys(("lengths", "query_starts", "key_starts", "sinks"), 1),
    "pages": 2,
}
_EXCLUSIVE = (("mask", "query_starts"), ("mask", "key_starts"), ("pages", "key_starts"))


def check_sizes(shapes: Mapping[str, Shape]) -> None:
    """Raises `Invalid` unless tensors of these shapes, given by role, fit together. Unknown sizes pass."""
    for role in shapes.keys() & RANKS.keys():
        if len(shapes[role]) != RANKS[role]:
            raise Invalid(f"{role} must have {RANKS[role]} axes, but has shape {format_shape(shapes[role])}")
    for first, second in _EXCLUSIVE:
        if first in shapes and second in shapes:
            raise Invalid(f"{first} cannot be combined with {second}")
    _, queries, heads, size = q = shapes["q"]
    kv_heads, batch, keys = shapes["k"][2], sequences(shapes), most_keys(shapes)
    if size is not None and size not in HEAD_SIZES:
        raise Invalid(f"the head size must be a multiple of 16 up to {HEAD_SIZES[-1]}, but is {size}")
    if 0 in (heads, kv_heads) or (heads and kv_heads and heads % kv_heads):
        raise Invalid(f"q's {heads} heads must be a positive multiple of k's {kv_heads}")
    if batch is not None and batch < 0:
        raise Invalid("starts must have one element more than there are sequences, but is empty")
    if "pages" in shapes and not shapes["k"][1]:
        raise Invalid(f"a page must have a static size of at least 1, but k is {format_shape(shapes['k'])}")
    for name, count in (("rows in q", math.prod(each or 1 for each in q[:-1])), ("keys", keys or 0)):
        if count > MAX_POSITIONS:
            raise Invalid(f"there are {count} {name}, but the limit is {MAX_POSITIONS}")
    starts = (None if batch is None else batch + 1,)
    expected: dict[str, Shape] = {
        "q": (1 if "query_starts" in shapes else batch, *q[1:]),
        "k": (None if "pages" in shapes else 1 if "key_starts" in shapes else batch, None, None, size),
        "v": shapes["k"],
        "mask": (batch, heads, queries, keys),
        "lengths": (batch,),
        "pages": (batch, None),
        "query_starts": starts,
        "key_starts": starts,
        "sinks": (heads,),
        **dict.fromkeys(("key_scale", "value_scale"), (kv_heads,)),
    }
    for role, shape in shapes.items():
        broadcasts = role == "mask" or role.endswith("scale")
        fits = (
            None in (found, size) or found == size or (broadcasts and found == 1)
            for found, size in zip(shape, expected[role])
        )
        if len(shape) > len(expected[role]) or not all(fits):
            wanted = f"{'broadcast to' if broadcasts else 'have shape'} {format_shape(expected[role])}"
            raise Invalid(f"{role} must {wanted}, but has shape {format_shape(shape)}")


def check_call_sizes(shapes: Mapping[str, Shape]) -> None:
    """Does what `check_sizes` does for a caller, who gets a `NormError`."""
    try:
        check_sizes(shapes)
    except Invalid as reason:
        raise NormError(f"in attention, {reason}") from None


def sequences(shapes: Mapping[str, Shape]) -> int | None:
    if "query_starts" not in shapes:
        return shapes["q"][0]
    count = shapes["query_starts"][0]
    return None if count is None else count - 1


def most_keys(shapes: Mapping[str, Shape]) -> int | None:
    """Returns the most keys that one sequence can have."""
    if "pages" not in shapes:
        return shapes["k"][1]
    (pages, size, *_), width = shapes["k"], shapes["pages"][1]
    return 0 if pages == 0 else None if width is None or size is None else width * size
