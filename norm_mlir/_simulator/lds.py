"""The local data share of a batch of workgroups, with race detection."""

import math
from typing import NamedTuple

import numpy as np

from norm_mlir._simulator.faults import AccessTrap, FaultKind
from norm_mlir._simulator.values import UNSIGNED, Array, if_any, moved

_SEVERAL = -1
_WIDEST_CELL = 8


class BarrierClock(NamedTuple):
    """How many barriers a wave has signalled and passed.

    One wave's access precedes another's if the second has passed a barrier that the first signalled after it.
    """

    signalled: int = 0
    passed: int = 0


class _History:
    """The wave that last made one kind of access to each cell, and the barriers it had signalled."""

    def __init__(self, size: int, verb: str) -> None:
        self.wave = np.zeros(size, np.int32)
        self.signalled = np.full(size, -1, np.int32)
        self.verb = verb

    def split(self, parts: int) -> None:
        self.wave, self.signalled = self.wave.repeat(parts), self.signalled.repeat(parts)

    def unordered(self, cells: Array, waves: Array, clock: BarrierClock) -> Array:
        racing: Array = (self.signalled[cells] >= clock.passed) & (self.wave[cells] != waves)
        return racing

    def record(self, cells: Array, waves: Array, clock: BarrierClock) -> None:
        shared = self.unordered(cells, waves, clock)
        self.signalled[cells] = np.maximum(self.signalled[cells], clock.signalled)
        self.wave[cells] = waves
        self.wave[cells[shared | (self.wave[cells] != waves)]] = _SEVERAL


class Lds:
    """The LDS of a batch. Accesses come as flat lists of wave indices and byte addresses.

    For speed it is kept in cells of several bytes, which are split when an access covers only part of one.
    """

    def __init__(self, size: int, workgroups: int, waves_per_workgroup: int) -> None:
        self._size, self._waves_per_workgroup = size, waves_per_workgroup
        cell = UNSIGNED[8 * math.gcd(size, _WIDEST_CELL)]
        self._data: Array = np.zeros(size * workgroups, np.uint8).view(cell)
        self._undefined: Array = np.full(size * workgroups, 0xFF, np.uint8).view(cell)
        self._loads = _History(len(self._data), "read")
        self._stores = _History(len(self._data), "wrote")

    def load(
        self, waves: Array, addresses: Array, size: int, clock: BarrierClock
    ) -> tuple[Array, Array | None]:
        # Most lanes of a wave read the same partial sums, so each wave's address is looked at once.
        _, first, inverse = np.unique(waves << 33 | addresses, return_index=True, return_inverse=True)
        try:
            cells = self._cells(waves[first], addresses[first], size)
            self._check(self._stores, cells, waves[first, None], clock)
        except AccessTrap as trap:
            trap.index = int(first[trap.index])
            raise
        self._loads.record(cells, waves[first, None], clock)
        undefined = if_any(self._undefined[cells])
        return moved((self._data[cells], undefined), lambda rows: rows.take(inverse, axis=0).view(np.uint8))

    def store(
        self, waves: Array, addresses: Array, data: Array, undefined: Array, clock: BarrierClock
    ) -> None:
        cells = self._cells(waves, addresses, data.shape[1])
        self._check(self._loads, cells, waves[:, None], clock)
        self._check(self._stores, cells, waves[:, None], clock)
        self._stores.record(cells, waves[:, None], clock)
        # Waves that execute this store together meet only once it is recorded.
        self._check(self._stores, cells, waves[:, None], clock)
        data, undefined = data.view(self._data.dtype), undefined.view(self._data.dtype)
        self._data[cells], self._undefined[cells] = data, undefined
        lost = (self._data[cells] != data) | (self._undefined[cells] != undefined)
        self._race(lost, cells, "lanes of this wave store different values to it")

    def _cells(self, waves: Array, addresses: Array, size: int) -> Array:
        outside = addresses + size > self._size
        if outside.any():
            index = int(outside.argmax())
            detail = f"{size} bytes at LDS address {addresses[index]}, but the kernel has {self._size} bytes"
            raise AccessTrap(FaultKind.OUT_OF_BOUNDS, detail, index)
        width = math.gcd(self._data.itemsize, size, int(np.bitwise_or.reduce(addresses)))
        if width < self._data.itemsize:
            self._split(width)
        starts = waves // self._waves_per_workgroup * self._size + addresses
        return np.asarray(starts[:, None] // width + np.arange(size // width))

    def _split(self, width: int) -> None:
        for history in (self._loads, self._stores):
            history.split(self._data.itemsize // width)
        self._data, self._undefined = (
            each.view(UNSIGNED[8 * width]) for each in (self._data, self._undefined)
        )

    def _check(self, history: _History, cells: Array, waves: Array, clock: BarrierClock) -> None:
        racing = history.unordered(cells, waves, clock)
        if racing.any():
            other = history.wave[cells[racing][0]]
            who = "another wave" if other == _SEVERAL else f"wave {other % self._waves_per_workgroup}"
            self._race(racing, cells, f"{who} {history.verb} it with no barrier in between")

    def _race(self, racing: Array, cells: Array, reason: str) -> None:
        if racing.any():
            detail = f"LDS byte {cells[racing][0] * self._data.itemsize % self._size}: {reason}"
            raise AccessTrap(FaultKind.LDS_RACE, detail, int(racing.any(axis=1).argmax()))
