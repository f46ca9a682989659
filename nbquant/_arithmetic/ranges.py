"""The search for each block's range with the least weighted error, for blocks that lie in rows."""

from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.equation import BlockScale, Equation, Method, Shared
from nbquant._arithmetic.scales import Choose
from nbquant._arithmetic.step import Site
from nbquant._base.dtypes import E8M0, FLOAT32, UINT64
from nbquant._lanes import Buffer, Lanes, fma, isfinite, maximum, minimum, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.items import ItemProgram, Items

#: A block up to this long stays in scratch memory. A longer one is read again, from the cache.
LONGEST_TILE = 256
_NEARBY = (-0.0125, 0.0125, -0.006, 0.006, 0.04, 0.08)
_ONE_END = (-0.1, -0.06, 0.06, -0.03, 0.03, -0.015, 0.015)


def trials(choose: Choose, steps: int) -> np.ndarray:
    """A row for each: whether it starts from the best so far, and what it adds at each end.

    Those are shares of the distance from the middle to that end. The first trial is the whole.
    """
    if choose.scale_format == E8M0 and choose.mapping == "symmetric":
        return np.array([(0, kept, kept) for kept in (1, 0.5, 2)], FLOAT32)
    rows = [(0, kept, kept) for kept in np.linspace(1, 0.5, steps + 1)]
    if choose.mapping != "symmetric":
        rows += [row for more in _ONE_END for row in ((1, more, 0), (1, 0, more))]
    return np.array(rows + [(1, more, more) for more in _NEARBY], FLOAT32)


class Rows(NamedTuple):
    width: Any
    #: The values in a block, and the blocks in a row. The last may be short.
    length: Any
    blocks: Any


class Given(NamedTuple):
    #: For each column, at most 1.
    importance: Any
    trials: Any
    trial_count: Any
    #: The inputs of `Choose`, for each block.
    statistics: tuple[Any, ...]
    tensor_scale: Any
    #: The operands of `Choose`, and those of the format.
    limits: Any
    operands: tuple[Any, ...]


@static
class RangeSearch(ItemProgram):
    """An item is a row. It writes each block's scale, and any zero point."""

    choose: Choose
    method: Method
    dtype: np.dtype
    tile: int
    #: Whether a block may be longer than a tile.
    is_long: bool

    def run(self, items: Items, x: Buffer, rows: Rows, given: Given, *chosen: Buffer) -> None:
        for number in loop(0, rows.blocks):
            block = _Block(self, items, x, rows, given, number)
            least, *best = (items.variable(n, self.dtype) for n in (np.inf, 1, 1))
            for at in loop(0, 3 * given.trial_count, 3):
                follows, *more = (given.trials.load(at + i).to(self.dtype) for i in range(3))
                kept = [fma(follows, end.get(), m) for end, m in zip(best, more, strict=True)]
                error = block.error(block.scale(*kept))
                is_better = error < least.get()
                for variable, value in zip((least, *best), (error, *kept), strict=True):
                    variable.set(where(is_better, value, variable.get()))
            for array, value in zip(chosen, block.scale(*(b.get() for b in best)), strict=False):
                cells = items.scratch(array.dtype, 1)
                cells[0] = value
                items.write(array, cells, stride=rows.blocks, start=number)


class _Block:
    """One block of each item's row."""

    def __init__(
        self, search: RangeSearch, items: Items, x: Buffer, rows: Rows, given: Given, number: Lanes
    ) -> None:
        self._search, self._items, self._given = search, items, given
        self._start = number * rows.length
        self._stop = minimum(self._start + rows.length, rows.width)
        self._read = lambda at: items.read(
            x, search.tile, search.dtype, stride=rows.width, start=at
        )
        self._held = None if search.is_long else self._read(self._start)
        self._tensor_scale = None if given.tensor_scale is None else given.tensor_scale.load(0)
        own = items.index * rows.blocks + number
        self._range = search.choose.range([items.gather(a, own) for a in given.statistics])
        # Errors are measured against the range, so that their squares neither overflow nor vanish.
        self._inverse = 1 / maximum(maximum(*map(abs, self._range)), 2.0**-120)

    def scale(self, low: Lanes, high: Lanes) -> BlockScale:
        """That of those shares of the range."""
        choose, given = self._search.choose, self._given
        ends, is_magnitude = choose.narrowed(*self._range, low, high), len(given.statistics) == 1
        return BlockScale(*choose.of_range(*ends, self._tensor_scale, given.limits, is_magnitude))

    def error(self, scale: BlockScale) -> Lanes:
        search, items, given = self._search, self._items, self._given
        site = Site(items.index.to(UINT64), scale, Shared(self._tensor_scale), given.operands)
        equation, total = (
            Equation(search.method, site, search.dtype),
            items.variable(0, search.dtype),
        )
        for at in loop(self._start, self._stop, search.tile):
            values = self._held or self._read(at)
            for i in loop(0, minimum(self._stop - at, search.tile)):
                x, weight = values[i], given.importance.load(at + i).to(search.dtype)
                lost = where(isfinite(x), (equation.round_trip(x) - x) * self._inverse, 0.0)
                total.set(fma(lost * weight, lost, total.get()))
        return total.get()
