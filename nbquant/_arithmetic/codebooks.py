"""Rounding to a codebook, by a binary search of one flat table.

For a codebook of `n` entries and `N = 2**bits`, that table has these parts:

    1       the last code, `n - 1`
    2       the limits of the numbers that are inside
    N + 2   the entries, between two more that continue each end at its last spacing
    N - 1   the thresholds between entries, a level of the search after another
            (or `2N - 1`: with stochastic rounding the entries themselves are searched)
"""

import math
from typing import Any

import numpy as np

from nbquant._arithmetic.rounding import ROUNDINGS, Gaps, Rounded
from nbquant._base.dtypes import INT32, UINT32
from nbquant._base.formats import Codebook
from nbquant._lanes import Buffer, Lanes, Table, clamp, constant, current_emitter, minimum, where

_LAST_CODE, _LOWEST, _HIGHEST, _ENTRIES = range(4)


def search_table(format: Codebook, rounding: str, dtype: np.dtype) -> np.ndarray:
    values, thresholds = np.array(format.values, dtype), ROUNDINGS[rounding].thresholds
    with np.errstate(over="ignore"):
        entries = np.hstack([2 * values[0] - values[1], values, 2 * values[-1] - values[-2]])
    if thresholds is None:
        limits, levels = entries, format.bits + 1
    else:
        gaps = Gaps(entries[:-1], entries[1:])
        limits, levels = np.clip(thresholds(gaps), gaps.lower, gaps.before_upper), format.bits
    searched = _padded(limits[1:-1], (1 << levels) - 1)
    tree = [searched[(1 << level) - 1 :: 2 << level] for level in reversed(range(levels))]
    head = np.array([values.size - 1, limits[0], limits[-1]], dtype)
    return np.concatenate([head, _padded(entries, (1 << format.bits) + 2), *tree])


def _padded(numbers: np.ndarray, length: int) -> np.ndarray:
    return np.pad(numbers, (0, length - numbers.size), constant_values=math.inf)


class CodebookCodes:
    """Entries have no parity, so `nearest_even` sends a tie to the lower one, as NF4 does.

    A number is inside if it would round to an entry even were the table to go on at each end, at
    its last spacing. `source` is a codebook to compile in, or an operand with its `search_table`.
    """

    ignores_extremes = False

    def __init__(self, bits: int, source: Codebook | Buffer) -> None:
        self._bits, self._size, self._source = bits, 1 << bits, source

    def _table(self, rounding: str, dtype: np.dtype) -> Table:
        if isinstance(self._source, Codebook):
            return Table(search_table(self._source, rounding, dtype))
        return Table(self._source, _ENTRIES + 3 * self._size + 1)

    def round(self, x: Lanes, rounding: str, noise: Any) -> Rounded:
        table = self._table(rounding, x.dtype)
        if ROUNDINGS[rounding].thresholds is None:
            below = self._count_below(table, self._bits + 1, x)
            lower, upper = (table.part(_ENTRIES + i, self._size + 1)[below] for i in (0, 1))
            place = where((x - lower) / (upper - lower) > noise, below, below - 1)
            code = clamp(place, 0, table[_LAST_CODE].to(INT32))
            inside = code == place
        else:
            code = self._count_below(table, self._bits, x)
            inside = (x > table[_LOWEST]) & (x <= table[_HIGHEST])
        return Rounded(code, self._entry(table, code), inside)

    def decode(self, code: Lanes, dtype: np.dtype) -> Lanes:
        """An index beyond the table reads as NaN."""
        table = self._table("nearest_even", dtype)
        index = minimum(code.to(UINT32), table[_LAST_CODE].to(INT32).bits)
        return where(index == code.to(UINT32), self._entry(table, index.to(INT32)), math.nan)

    def _entry(self, table: Table, code: Lanes) -> Lanes:
        return table.part(_ENTRIES + 1, self._size)[code]

    def _count_below(self, table: Table, levels: int, x: Lanes) -> Lanes:
        """How many of the searched numbers are below `x`. None is below NaN."""
        count, length = constant(0, INT32), (1 << levels) - 1
        if length <= current_emitter().most_compared:
            searched = table.part(_ENTRIES + self._size + 2, length)
            return sum(((x > searched[i]).to(INT32) for i in range(length)), count)
        for level in range(levels):
            candidates = table.part(_ENTRIES + self._size + 1 + (1 << level), 1 << level)
            count = where(x > candidates[count], 2 * count + 1, 2 * count)
        return count
