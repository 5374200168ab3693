"""The counts of instructions, bytes and barriers that a simulated launch returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Counts:
    """Totals over every wave. `Counts()` is zero, so `sum(many, Counts())` works."""

    mnemonics: Mapping[str, int] = field(default_factory=dict)
    """Wave instructions executed, by mnemonic without `_e32` or `_e64`."""
    read_by_region: Mapping[str, int] = field(default_factory=dict)
    written_by_region: Mapping[str, int] = field(default_factory=dict)
    barriers: int = 0
    """How many times a workgroup passed a barrier."""
    waves: int = 0
    workgroups: int = 0

    @property
    def instructions(self) -> int:
        return sum(self.mnemonics.values())

    @property
    def bytes_read(self) -> int:
        return sum(self.read_by_region.values())

    @property
    def bytes_written(self) -> int:
        return sum(self.written_by_region.values())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            Counter(self.mnemonics) + Counter(other.mnemonics),
            Counter(self.read_by_region) + Counter(other.read_by_region),
            Counter(self.written_by_region) + Counter(other.written_by_region),
            self.barriers + other.barriers,
            self.waves + other.waves,
            self.workgroups + other.workgroups,
        )
