"""How the rows of a weight are interleaved, so that each has a lane and no sum crosses lanes.

A *field* has some items for each row, such as its scales. A *panel* of rows holds the first item of
each, then the second of each, and so on. The last panel has only the rows that are left.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbquant._lanes import Buffer, Lanes
from nbquant.cpu._caches import aligned_empty, prefetch
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn._tiles import panels_of

#: The rows in a panel, on every CPU: the widest register tile.
PANEL = 64
_BYTES_AHEAD = 8192


class Field:
    def __init__(self, rows: int, count: int, dtype: np.dtype) -> None:
        self.count = count
        # A vector may reach past the last panel's rows.
        self.data = aligned_empty((rows * count + PANEL,), dtype, smallest=0)
        self.data[-PANEL:] = 0

    @classmethod
    def of(cls, items: np.ndarray) -> "Field":
        field = cls(len(items), items.shape[1], items.dtype)
        field.write(0, items)
        return field

    def write(self, start: int, items: np.ndarray) -> None:
        """Sets whole panels, from row `start` on."""
        for rows, panels in self._panels(start, len(items)):
            panels[...] = items[rows].reshape(panels.shape)

    def read(self, start: int, rows: int) -> np.ndarray:
        items = np.empty((rows, self.count), self.data.dtype)
        for part, panels in self._panels(start, rows):
            items[part].reshape(panels.shape)[...] = panels
        return items

    def _panels(self, start: int, rows: int) -> Iterator[tuple[slice, np.ndarray]]:
        return panels_of(self.data[start * self.count :], rows, self.count, PANEL)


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
