"""Lets callers watch the launches that are made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from norm_mlir._simulator import Counts


@dataclass(frozen=True)
class Launch:
    """A kernel launch that was made. On the CPU, each thread's share of the rows is one."""

    kernel: str
    target: str
    rows: int
    grid: int
    block: int
    arguments: tuple[int, ...]
    """As the manifest lists them."""
    counts: "Counts | None"
    """What the simulator counted, if it ran the kernel."""


recorders: dict[int, list[Launch]] = {}


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collects the launches that any thread makes while the block runs."""
    launches: list[Launch] = []
    recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del recorders[id(launches)]
