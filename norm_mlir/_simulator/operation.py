"""Defines an ALU operation by its signature, its NumPy function and how undefined bits spread through it."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from norm_mlir._simulator.values import Array, Value, if_any, raw

Compute = Callable[..., Any]


class Spread(Enum):
    """Which bits of a result an undefined bit of a source can change."""

    ALL = auto()
    UPWARD = auto()
    """An undefined bit affects its own position and the higher ones, as in a sum or a product."""
    BITWISE = auto()
    """Each result bit depends on at most one bit of each source that does not steer."""
    PAIR = auto()
    """The first source makes the low half, the second the high half, and any other both."""


class Slot(NamedTuple):
    """A result or a source, written `type[!][@place]`.

    The type is `f32`, `i24`, `u16` and so on, `mask` for a bit in each lane, or `bit` for one in each wave.
    `!` marks a source that steers bits, as a shift count does. A place (`scc`, `vcc`, `exec`, or `dst` for
    the first result) stands for an operand that the assembly does not spell out.
    """

    type: str
    dtype: str
    width: int
    steers: bool
    place: str | None


def _slot(text: str) -> Slot:
    name, _, place = text.replace("!", "").partition("@")
    width = int(re.sub(r"\D", "", name) or 1)
    dtype = "?" if width == 1 else f"{name[0]}{4 if width == 24 else width // 8}"
    return Slot(name, dtype, width, "!" in text, place or None)


@dataclass(frozen=True)
class Operation:
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    compute: Compute
    """Maps typed arrays to an array or a tuple of them, which are then cast to the result types."""
    spread: Spread = Spread.ALL
    tests_result: bool = False
    """Whether SCC becomes `last result != 0`."""

    def evaluate(self, sources: Sequence[Array]) -> list[Array]:
        computed = self.compute(*[bits.view(slot.dtype) for bits, slot in zip(sources, self.sources)])
        results = computed if isinstance(computed, tuple) else (computed,)
        return [raw(array.astype(slot.dtype, copy=False)) for array, slot in zip(results, self.results)]

    def apply(self, sources: Sequence[Value]) -> list[Value]:
        results = self.evaluate([bits for bits, _ in sources])
        masks = {index: mask for index, (_, mask) in enumerate(sources) if mask is not None}
        if not masks:
            return [(bits, None) for bits in results]
        if self.spread is Spread.BITWISE:
            undefined = self._varying(sources, masks, results)
        elif self.spread is Spread.PAIR:
            half = 4 * results[0].itemsize
            low = (1 << half) - 1
            reach = (low, low << half, low << half | low)
            undefined = [reduce(or_, (_all_bits(masks[i] != 0, results[0]) & reach[i] for i in masks))]
        else:
            anywhere = reduce(or_, (mask != 0 for mask in masks.values()))
            undefined = [_all_bits(anywhere, bits) for bits in results]
            if self.spread is Spread.UPWARD:
                lowest = reduce(or_, (mask.astype(results[0].dtype) for mask in masks.values()))
                undefined[0] = lowest | -lowest
        return [(bits, if_any(mask)) for bits, mask in zip(results, undefined)]

    def _varying(
        self, sources: Sequence[Value], masks: dict[int, Array], results: list[Array]
    ) -> list[Array]:
        """Returns the result bits that change as the undefined bits of each source are flipped, or not."""
        steering = [mask != 0 for index, mask in masks.items() if self.sources[index].steers]
        varying = [_all_bits(reduce(or_, steering, np.zeros((1, 1), bool)), bits) for bits in results]
        choices = [
            [bits] if mask is None or slot.steers else [bits, bits ^ mask]
            for (bits, mask), slot in zip(sources, self.sources)
        ]
        for flipped in itertools.islice(itertools.product(*choices), 1, None):
            varying = [seen | a ^ b for seen, a, b in zip(varying, results, self.evaluate(flipped))]
        return varying


def _all_bits(where: Array, like: Array) -> Array:
    return where if like.dtype == bool else -where.astype(like.dtype)


def define(signature: str, compute: Compute, spread: Spread = Spread.ALL, scc: bool = False) -> Operation:
    """Creates an operation from a signature `results = sources`, where each side lists `Slot`s."""
    results, sources = (tuple(map(_slot, side.split())) for side in signature.split("="))
    return Operation(results, sources, compute, spread, scc)


class Table(dict[str, Operation]):
    def add(
        self, names: str, signature: str, compute: Compute, spread: Spread = Spread.ALL, scc: bool = False
    ) -> None:
        """Defines an instruction under each of its `names`."""
        self.update(dict.fromkeys(names.split(), define(signature, compute, spread, scc)))


_ORDERED: dict[str, Compute] = {
    "lt": np.less,
    "eq": np.equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
}


def _negation(condition: Compute) -> Compute:
    return lambda a, b: ~condition(a, b)


INTEGER_CONDITIONS: dict[str, Compute] = {**_ORDERED, "ne": np.not_equal}
FLOAT_CONDITIONS: dict[str, Compute] = {
    **_ORDERED,
    **{f"n{name}": _negation(condition) for name, condition in _ORDERED.items()},
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
