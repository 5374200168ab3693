"""Pins, the schedule fields that a tuning file fixes, and the lookup of a kernel's entry among them."""

import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from norm_mlir.dialect import ops
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div, power_of_two, round_up
from norm_mlir.dialect.types import PARTIAL_SUMS
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.schedule.linear_record import LinearSchedule
from norm_mlir.passes.schedule.record import MAX_CHUNKS, KernelSchedule, Schedule
from norm_mlir.passes.schedule.tiling import RowLayout
from norm_mlir.passes.targets import Target

Pins = Mapping[str, Any]
"""Values for some of the fields of a `Schedule`, by name."""


def pinnable(record: type[KernelSchedule]) -> dict[str, type]:
    # Lengths and the first two are facts about the call. The accuracy of a long row rests on wide_sums.
    fields = typing.get_type_hints(record).items()
    return {
        n: kind for n, kind in fields if n not in ("target", "alignment", "wide_sums") and "length" not in n
    }


ROW_PINS, ATTENTION_PINS, LINEAR_PINS = map(pinnable, (Schedule, AttentionSchedule, LinearSchedule))
PINNABLE = ROW_PINS | ATTENTION_PINS | LINEAR_PINS
LARGE_BATCH = 4096
"""Enough rows to fill any chip. Larger batches, and those of unknown size, count as this."""
_MOST_HELD = 64
"""The most elements of a row that a thread is given to hold, unless the file says so."""


def bucket(rows: int) -> int:
    return min(power_of_two(rows), LARGE_BATCH)


@dataclass(frozen=True)
class Entry:
    """One entry of a tuning file: pins, and the kernels that they apply to. A None matches anything."""

    pins: tuple[tuple[str, Any], ...]
    target: str | None = None
    kernel: str | None = None
    rows: int | None = None
    columns: int | None = None
    note: str = field(default="", compare=False)
    origin: str = field(default="", compare=False, repr=False)
    """The file and line, for errors."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.target, self.kernel, self.rows and bucket(self.rows), self.columns


@dataclass(frozen=True)
class Tuning:
    entries: tuple[Entry, ...] = ()
    """The entries, of which the last one that matches a kernel applies."""

    @staticmethod
    def of(entries: Iterable[Entry]) -> "Tuning":
        """Sorts entries from general to specific. A later entry replaces an earlier one with the same key."""
        distinct = {entry.key: entry for entry in entries}.values()
        return Tuning(tuple(sorted(distinct, key=lambda entry: -entry.key.count(None))))

    def narrowed(self, target: str, rows: int, columns: int) -> "Tuning":
        """Returns the entries that may apply to such a call. Batches with equal results share a kernel."""
        return Tuning(
            tuple(
                replace(entry, rows=None)
                for entry in self.entries
                if entry.target in (None, target)
                and entry.columns in (None, columns)
                and (entry.rows is None or bucket(entry.rows) == bucket(rows))
            )
        )

    def find(self, key: str, shared: Collection[str]) -> Entry | None:
        """Returns the entry for the kernel with this key, among those that `narrowed` left.

        An entry that names no kernel serves every kind, so only its pins that are among `shared` count.
        """
        for entry in reversed(self.entries):
            if entry.kernel is not None:
                if _words(entry.kernel) == _words(key):
                    return entry
            elif (pins := tuple(pin for pin in entry.pins if pin[0] in shared)) or not entry.pins:
                return replace(entry, pins=pins)
        return None


@contextmanager
def pins_from(entry: Entry | None) -> Iterator[Pins]:
    """Gives an entry's pins, and reports an error in the block as that entry's."""
    try:
        yield dict(entry.pins if entry else ())
    except NormError as error:
        origin = f"the tuning at {entry.origin} is impossible here: " if entry else ""
        raise NormError(f"{origin}{error}") from None


def _words(key: str) -> list[list[str]]:
    """Splits a kernel's key for comparison. Keys from release 0.1 call some amaxes `amaxnum`."""
    return [sorted(re.split("[=+]", part)) for part in key.replace("amaxnum", "amax").split()]


def kernel_key(program: RowProgram) -> str:
    """Returns a kernel's key in tuning files, such as `rows=bf16 shared=bf16 reduce=mean out=bf16`.

    Names, constants, leading axes, the order of operands and LayerNorm's test for a constant row are left
    out, as they do not bear on a schedule.
    """

    def per(grain: int) -> str:
        return {0: "/row", 1: ""}.get(grain, f"/{grain}")

    types, streamed = program.input_types, program.streamed
    reductions = [op for op in program.ops if isinstance(op, ops.Reduce) and op.option("kind") != "or"]
    parts = {
        "rows": [types[i].element.name for i in streamed],
        "shared": [
            types[i].element.name + per(program.grain(program.inputs[i]))
            for i in program.used
            if i not in streamed
        ],
        "reduce": [op.option("kind") + per(op.option("group_size") or 1) for op in reductions],
        "gather": [str(len(program.gathers))] if program.gathers else [],
        "slice": [str(len(program.slices))] if program.slices else [],
        "store": [str(len(program.stores))] if program.stores else [],
        "out": [
            type_.element.name
            + ("/batch" if type_.layout == PARTIAL_SUMS else per(program.output_grain(value)))
            for type_, value in zip(program.output_types, program.outputs)
        ],
    }
    return " ".join(f"{name}={'+'.join(sorted(words))}" for name, words in parts.items() if words)


def pinned_layout(
    default: RowLayout, pins: Pins, program: RowProgram, length: int, target: Target
) -> RowLayout:
    """Returns the layout that has the pinned fields, with the others adjusted to fit them."""
    if not pins.keys() & {"threads_per_row", "vector_width", "chunks", "resident", "passes"}:
        return default
    resident = pins.get("resident", pins["passes"] < max(program.passes, 2) if "passes" in pins else None)
    if "passes" in pins and pins["passes"] != (1 if resident else program.passes):
        raise NormError(
            f"passes must be 1 if the row is resident and {program.passes} if not, but is {pins['passes']}"
        )
    width, threads = pins.get("vector_width", default.width), pins.get("threads_per_row", default.threads)
    vectors = ceil_div(length, width)
    must_hold = length and (default.resident if resident is None else resident)
    if must_hold and target.is_gpu and "chunks" in pins and "threads_per_row" not in pins:
        least = ceil_div(vectors, pins["chunks"])
        threads = round_up(least, target.wave) if least > target.wave else power_of_two(least)
    needed = ceil_div(vectors, threads)
    if resident is None:
        room = min(_MOST_HELD // width, MAX_CHUNKS) if target.is_gpu else default.resident
        resident = 0 < needed <= pins.get("chunks", MAX_CHUNKS if program.gathers else room)
    chunks = pins.get("chunks", max(needed, 1) if resident else min(default.chunks, needed or MAX_CHUNKS))
    return RowLayout(
        threads, width, chunks, resident, default.wide_sums and not resident, default.lookahead and resident
    )
