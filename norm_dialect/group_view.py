"""Chooses the rows as which `norm.groupnorm` sees an image. The choice never depends on the batch."""

import math
from typing import NamedTuple

ONE_ROW = 16384
"""The longest group that stays one row, and so one launch. Any GPU holds such a row in registers."""
PIECE = 8192
"""The length to aim for when a longer group is cut into rows."""

_MOST_ROWS = 1024
"""The rows to aim for in a very long group, since each of them reads the statistics of all."""
_SHORT_CHANNEL = 1024
"""Channels of up to this length share a row."""
_VECTOR = 8
"""The 16-bit elements in the widest access. A row that is a multiple of it keeps the next one aligned."""


class GroupView(NamedTuple):
    rows: tuple[int, int, int, int]
    """The shape of one sample: the groups, two axes that count a group's rows, and the columns."""
    channels: tuple[int, int, int, int]
    """The shape in which a tensor with a value for each channel goes with those rows."""


def view_groups(groups: int, channels: int, positions: int) -> GroupView:
    """Returns the view of a sample whose groups each have `channels` channels of `positions` elements.

    A row is either some whole channels or a piece of one, so a weight changes at most between its channels.
    """
    joined, pieces, length = channels, 1, max(PIECE, channels * positions // _MOST_ROWS)
    if channels * positions > ONE_ROW:
        joined = 1
        if positions <= _SHORT_CHANNEL:
            joined = min(_divisors(channels), key=lambda count: _distance(count * positions, length))
        else:
            # A narrower access costs as much as a row that is four times too long.
            pieces = min(
                _divisors(positions),
                key=lambda count: (
                    _distance(positions // count, length)
                    - 2 * math.log2(math.gcd(positions // count, _VECTOR))
                ),
            )
    leading = groups, channels // joined
    return GroupView((*leading, pieces, joined * positions // pieces), (*leading, 1, joined))


def _distance(length: int, wanted: int) -> float:
    return abs(math.log2(length / wanted))


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return [*small, *(number // divisor for divisor in reversed(small))]
