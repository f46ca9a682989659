"""The kernels of error feedback, with a row of the weight as each item.

With a Hessian `L @ diag(pivots) @ L.T`, where `L` has ones on its diagonal, a row's errors `e` cost
`sum(pivots * (e @ L) ** 2)`. Term `j` has only the errors from column `j` on. So the sweep goes
from the last column to the first, and rounds each toward the *target* that would make its term 0.

Arrays that are "by column" have a row for each column, in the order of the Hessian's factor.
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


class Factor(NamedTuple):
    """Of a damped Hessian, whose columns are in order of rising importance."""

    #: `L`, in C order.
    lower: Any
    #: These two are float64. The damping is what was added to the diagonal.
    pivots: Any
    damping: Any
    #: The weight's column at each place, and the inverse of that. Both are int64.
    columns: Any
    places: Any


class Blocks(NamedTuple):
    """An element's block is `of_rows[row] + column // length`."""

    of_rows: Any
    length: Any


class Progress(NamedTuple):
    """What the sweep has done so far. It also rounds plainly, to know if feedback was better."""

    #: By column: the weights, each of which gives way to its target.
    targets: Any
    #: By column: the errors with feedback, and then in the same row those without.
    errors: Any
    #: For each row, as float64: how much less its errors cost with feedback, without the damping.
    gains: Any


@static
class ToColumns(ItemProgram):
    dtype: np.dtype

    def run(self, items: Items, x: Buffer, y: Buffer, places: Buffer, shape: Any) -> None:
        rows, width = shape
        for start in loop(0, width, _TURNED_AT_ONCE):
            cells = items.read(x, _TURNED_AT_ONCE, self.dtype, stride=width, start=start)
            for i in loop(0, minimum(width - start, _TURNED_AT_ONCE)):
                items.put(y, cells[i], places.load(start + i) * rows)


@static
class Sweep(ItemProgram):
    rounder: Rounder
    dtype: np.dtype

    def run(
        self,
        items: Items,
        state: Progress,
        carried: Buffer,
        factor: Factor,
        blocks: Blocks,
        params: Any,
        span: Any,
    ) -> None:
        """`carried` is `errors @ L` of the columns beyond this tile, laid out like `errors`."""
        start, count, rows, width = (number.to(INT64) for number in span)
        weights, steered, plain = (items.scratch(self.dtype, TILE) for _ in range(3))
        for i in loop(0, count):
            weights[i] = items.get(state.targets, (start + i) * rows)
            steered[i], plain[i] = (items.get(carried, (2 * i + k) * rows) for k in range(2))
        first_block, gain = (
            items.get(blocks.of_rows),
            items.variable(items.get(state.gains), FLOAT64),
        )
        for turn in loop(0, count):
            i = count - 1 - turn
            place, weight = start + i, weights[i]
            column = factor.columns.load(place)
            block, position = first_block + column // blocks.length, items.index * width + column
            rounded = self.rounder.at(items, params, block, position, self.dtype)
            target, errors = _steer(rounded, weight, steered[i])
            items.put(state.targets, target, place * rows)
            for k, error in enumerate(errors):
                items.put(state.errors, error, (2 * place + k) * rows)
            costs = [
                _cost(factor, place, e, c[i]) for e, c in zip(errors, (steered, plain), strict=True)
            ]
            gain.set(gain.get() + (costs[1] - costs[0]))
            for earlier in loop(0, i):
                share = factor.lower.load(place * width + start + earlier)
                for carry, error in zip((steered, plain), errors, strict=True):
                    carry[earlier] = fma(error, share, carry[earlier])
        items.put(state.gains, gain.get())


def _steer(
    rounded: Callable[[Lanes], Lanes], weight: Lanes, carry: Lanes
) -> tuple[Lanes, tuple[Lanes, Lanes]]:
    """The target, and the errors with and without it. What is not finite passes no error on."""
    target = where(carry == 0, weight, weight + carry)
    error, plain = weight - rounded(target), weight - rounded(weight)
    is_usable = isfinite(error) & isfinite(plain) & isfinite(target)
    plain = where(isfinite(plain), plain, 0.0)
    return where(is_usable, target, weight), (where(is_usable, error, plain), plain)


def _cost(factor: Factor, place: Lanes, error: Lanes, carry: Lanes) -> Lanes:
    own, term = error.to(FLOAT64), error.to(FLOAT64) + carry.to(FLOAT64)
    return factor.pivots.load(place) * term * term - factor.damping.load(place) * own * own


@static
class FromColumns(ItemProgram):
    """Gives each row its targets if they gained anything, and otherwise its weights."""

    dtype: np.dtype

    def run(
        self, items: Items, x: Buffer, y: Buffer, state: Progress, places: Buffer, shape: Any
    ) -> None:
        (rows, width), has_gained = shape, items.get(state.gains) > 0
        for start in loop(0, width, _TURNED_AT_ONCE):
            cells = items.read(x, _TURNED_AT_ONCE, self.dtype, stride=width, start=start)
            for i in loop(0, minimum(width - start, _TURNED_AT_ONCE)):
                target = items.get(state.targets, places.load(start + i) * rows)
                cells[i] = where(has_gained, target, cells[i])
            items.write(y, cells, stride=width, start=start)
