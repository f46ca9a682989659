"""The kernels of error feedback, with a row of the weight as each item.

With a Hessian `L @ L.T`, a row's errors `e` cost `sum((e @ L) ** 2)`. Term `j` has only the errors
from column `j` on. So the sweep goes from the last column to the first, and rounds each toward the
*target* that would make its term 0.

Arrays that are "by column" have a row for each column, in the order of the Hessian's factor. Those
of `Progress` are padded to a *pitch*.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.equation import BlockScale, Equation, Method, Shared
from nbquant._arithmetic.step import Site
from nbquant._base.dtypes import FLOAT64, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, Static, fma, isfinite, minimum, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.items import ItemProgram, Items

#: A kernel sweeps so many columns. A matrix product carries their errors to all the others.
TILE = 128
_TURNED_AT_ONCE = 32


def pitch_for(rows: int) -> int:
    """An odd number of cache lines, or the columns would compete for a few sets of each cache."""
    return (-(-rows // 16) | 1) * 16


class Rounder(Static):
    """The values that each element of a weight can be given."""

    def at(
        self, items: Items, params: Any, block: Lanes, position: Lanes, dtype: np.dtype
    ) -> Callable[[Lanes], Lanes]:
        """From a number to the value of its code, for elements of those blocks and C positions."""
        raise NotImplementedError


class RuleParams(NamedTuple):
    scale: Any
    zero: Any
    tensor_scale: Any
    key: Any
    operands: tuple[Any, ...]


@static
class ByRule(Rounder):
    """That of `QParams`."""

    method: Method

    def at(
        self, items: Items, params: RuleParams, block: Lanes, position: Lanes, dtype: np.dtype
    ) -> Callable[[Lanes], Lanes]:
        own = BlockScale(*(None if a is None else items.gather(a, block) for a in params[:2]))
        tensor_scale = None if params.tensor_scale is None else params.tensor_scale.load(0)
        site = Site(position.to(UINT64), own, Shared(tensor_scale, params.key), params.operands)
        return Equation(self.method, site, dtype).round_trip


class Tile(NamedTuple):
    """The columns that one kernel sweeps."""

    start: Any
    count: Any
    #: Their square of `L`.
    lower: Any
    #: By column: `errors @ L` of the columns beyond them.
    carried: Any


class Blocks(NamedTuple):
    """An element's block is `of_rows[row] + column // length`."""

    of_rows: Any
    length: Any


class Progress(NamedTuple):
    """What the sweep has done so far."""

    #: By column: the weights, each of which gives way to its target.
    targets: Any
    #: By column: the errors with feedback, and those of plain rounding.
    errors: Any
    plain: Any
    #: For each row, as float64: feedback was better if `sum((plain @ L) ** 2)` is above this.
    bars: Any


@static
class ToColumns(ItemProgram):
    dtype: np.dtype

    def run(self, items: Items, x: Buffer, y: Buffer, places: Buffer, shape: Any) -> None:
        pitch, width = shape
        for start in loop(0, width, _TURNED_AT_ONCE):
            cells = items.read(x, _TURNED_AT_ONCE, self.dtype, stride=width, start=start)
            for i in loop(0, minimum(width - start, _TURNED_AT_ONCE)):
                items.put(y, cells[i], places.load(start + i) * pitch)


@static
class Sweep(ItemProgram):
    rounder: Rounder
    dtype: np.dtype

    def run(
        self,
        items: Items,
        state: Progress,
        tile: Tile,
        columns: Buffer,
        damping: Buffer,
        blocks: Blocks,
        params: Any,
        sizes: Any,
    ) -> None:
        """`sizes` are the weight's shape, and the `pitch_for` its rows."""
        start, count, rows, width, pitch = (n.to(INT64) for n in (tile.start, tile.count, *sizes))
        weights, carries, errors, plain = (items.scratch(self.dtype, TILE) for _ in range(4))
        for i in loop(0, count):
            weights[i] = items.get(state.targets, (start + i) * pitch)
            carries[i] = items.get(tile.carried, i * rows)
        first_block, bar = items.get(blocks.of_rows), items.variable(items.get(state.bars), FLOAT64)
        for turn in loop(0, count):
            i = count - 1 - turn
            place, root = start + i, tile.lower.load(i * count + i)
            column = columns.load(place)
            block, position = first_block + column // blocks.length, items.index * width + column
            rounded = self.rounder.at(items, params, block, position, self.dtype)
            weights[i], error, plain[i] = _steer(rounded, weights[i], carries[i] * (1 / root))
            errors[i] = error
            bar.set(bar.get() + _bar(root, carries[i], error, plain[i], damping.load(place)))
            for earlier in loop(0, i):
                share = tile.lower.load(i * count + earlier)
                carries[earlier] = fma(error, share, carries[earlier])
        # In the loop above, each of these stores would miss the cache and hold up the carries.
        for i in loop(0, count):
            for array, cells in zip(state, (weights, errors, plain), strict=False):
                items.put(array, cells[i], (start + i) * pitch)
        items.put(state.bars, bar.get())


def _steer(
    rounded: Callable[[Lanes], Lanes], weight: Lanes, shift: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """The target, and the errors with and without it. What is not finite passes no error on."""
    target = where(shift == 0, weight, weight + shift)
    error, plain = weight - rounded(target), weight - rounded(weight)
    is_usable = isfinite(error) & isfinite(plain) & isfinite(target)
    plain = where(isfinite(plain), plain, 0.0)
    return where(is_usable, target, weight), where(is_usable, error, plain), plain


def _bar(*numbers: Lanes) -> Lanes:
    """A column's term, with the damping's cost for the plain error in place of that for its own."""
    root, carry, error, plain, damping = (number.to(FLOAT64) for number in numbers)
    term = error * root + carry
    return term * term + damping * (plain * plain - error * error)


@static
class FromColumns(ItemProgram):
    """Gives each row its targets if they gained anything, and otherwise its weights."""

    dtype: np.dtype

    def run(
        self,
        items: Items,
        x: Buffer,
        y: Buffer,
        targets: Buffer,
        gains: Buffer,
        places: Buffer,
        shape: Any,
    ) -> None:
        (pitch, width), has_gained = shape, items.get(gains) > 0
        for start in loop(0, width, _TURNED_AT_ONCE):
            cells = items.read(x, _TURNED_AT_ONCE, self.dtype, stride=width, start=start)
            for i in loop(0, minimum(width - start, _TURNED_AT_ONCE)):
                target = items.get(targets, places.load(start + i) * pitch)
                cells[i] = where(has_gained, target, cells[i])
            items.write(y, cells, stride=width, start=start)
