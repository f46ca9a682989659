"""How the rows of a weight are interleaved, so that each has a lane and no sum crosses lanes.

A *field* has some items for each row, such as its scales. A *panel* of rows holds the first item of
each, then the second of each, and so on. The last panel has only the rows that are left.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, concatenate, constant, minimum
from nbquant.cpu._caches import prefetch
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn._packed.regions import Room
from nbquant.nn._tiles import panels_of

#: The rows in a panel for products, on every CPU: the widest register tile.
PANEL = 64
_BYTES_AHEAD = 8192


class Field:
    """Its methods take the weight's data."""

    def __init__(
        self, room: Room, rows: int, count: int, dtype: np.dtype, panel: int = PANEL
    ) -> None:
        self.rows, self.count, self._panel = rows, count, panel
        # A vector may reach past the last panel's rows.
        self.region = room.reserve(rows * count + PANEL, dtype)

    def write(self, data: np.ndarray, start: int, items: np.ndarray) -> None:
        """Sets whole panels, from row `start` on."""
        for rows, panels in self._panels(data, start, len(items)):
            panels[...] = items[rows].reshape(panels.shape)

    def read(self, data: np.ndarray, start: int, rows: int) -> np.ndarray:
        items = np.empty((rows, self.count), self.region.items.dtype)
        for part, panels in self._panels(data, start, rows):
            items[part].reshape(panels.shape)[...] = panels
        return items

    def _panels(
        self, data: np.ndarray, start: int, rows: int
    ) -> Iterator[tuple[slice, np.ndarray]]:
        return panels_of(self.region.of(data)[start * self.count :], rows, self.count, self._panel)


class Place(NamedTuple):
    """The rows that a kernel has in its lanes: `width` of them, from `lane` on in their panel."""

    #: The panel's first row, and how many it has.
    row: Lanes
    rows: Lanes
    lane: Lanes
    width: int

    def load(self, data: Buffer, count: Lanes, index: Lanes) -> Lanes:
        """Each row's item, from a field's `data`. Lanes past the last row get other rows' items."""
        at, size = self.row * count + index * self.rows + self.lane, data.dtype.itemsize
        for line in range(0, self.width * size, CACHE_LINE):
            prefetch(data, at + (_BYTES_AHEAD + line) // size)
        return data.load(at, self.width)

    def ask_for(self, data: Buffer, count: Lanes, index: Lanes) -> None:
        """Brings those items to the second-level cache. They need not exist."""
        at = self.row * count + index * self.rows + self.lane
        for offset in range(0, self.width, CACHE_LINE // data.dtype.itemsize):
            prefetch(data, at + offset, level=2)


class Row(Place):
    """One row, of those that are read in no order."""

    @classmethod
    def at(cls, row: Lanes, rows: Lanes, panel: int) -> "Row":
        if panel == 1:
            return cls(row, constant(1, INT64), constant(0, INT64), 1)
        first = row & -panel
        return cls(first, minimum(rows - first, panel), row - first, 1)

    def load(self, data: Buffer, count: Lanes, index: Lanes) -> Lanes:
        return data.load(self.row * count + index * self.rows + self.lane)

    def load_run(self, data: Buffer, count: Lanes, index: Lanes, length: int) -> Lanes:
        """A lane for each of some items. Past the row's end, they mean nothing."""
        if self.rows.known_integer() == 1:
            return data.load(self.row * count + index, length)
        if length == 1:
            return self.load(data, count, minimum(index, count - 1))
        half = length // 2
        return concatenate(*(self.load_run(data, count, index + at, half) for at in (0, half)))
