"""Fits a line, from levels to values, to one part of a block by weighted least squares.

One pass rounds the part's values to levels, by a trial line, and takes a few sums. These give the
error of those levels under any line, and so the best line that the layout can store.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from nbquant._base.dtypes import FLOAT32
from nbquant._lanes import Lanes, clamp, constant, fma, maximum, minimum, rint, where
from nbquant._lanes.items import Cells, Items
from nbquant._layouts.levels import Levels

#: Give the nearest scale, and the nearest minimum, that a layout can store.
Storable: TypeAlias = tuple[Callable[[Lanes], Lanes], Callable[[Lanes], Lanes]]
#: Sums take turns, so that an addition need not wait for the last one.
_CHAINS = 2
#: Keeps the two factors from running off together, where one value outweighs all others.
_DAMPING = 1 - 2.0**-10


class Line(NamedTuple):
    """A level stands for `level * scale + minimum`."""

    scale: Lanes
    minimum: Lanes


class Summary(NamedTuple):
    """Of a part's values. The last two are 0 for a line without a minimum."""

    lo: Lanes
    hi: Lanes
    #: The weighted mean, and the sum of the weights.
    mean: Lanes
    weight: Lanes


class Moments(NamedTuple):
    """Of the levels that a trial gave. They decide the error of those levels under any line."""

    #: The weighted mean, or 0 for a line without a minimum. The sums are taken around it.
    mean: Lanes
    squares: Lanes
    #: With the values.
    products: Lanes


class Part:
    """Values whose line has no minimum."""

    def __init__(
        self, levels: Levels, x: Cells, weights: Cells | None, start: Lanes | int, length: int
    ) -> None:
        self._levels, self._x, self._weights = levels, x, weights
        self._indices = [start + i for i in range(length)]

    def prepare(self) -> Summary:
        """Comes once, before all else."""
        values, zero = [self._x[i] for i in self._indices], constant(0, FLOAT32)
        return Summary(in_chains(values, minimum), in_chains(values, maximum), zero, zero)

    def spanning(self, summary: Summary, *places: Lanes) -> Line:
        """The line that puts the value of the largest magnitude at a level, or else the lowest."""
        peak = where(-summary.lo > summary.hi, summary.lo, summary.hi)
        (place,) = places or (self._levels.lowest,)
        return Line(peak / place, constant(0, FLOAT32))

    def moments(self, summary: Summary, trial: Line) -> Moments:
        inverse = _reciprocal(trial.scale)
        _, squares, products = self._sums(lambda x: self._levels.near(x * inverse))
        return Moments(constant(0, FLOAT32), squares, products)

    def fitted(self, summary: Summary, levels: Moments, storable: Storable) -> tuple[Lanes, Line]:
        """The best line for these levels, after its error less a constant."""
        scale = storable[0](levels.products / levels.squares)
        return _scatter(levels, scale), Line(scale, constant(0, FLOAT32))

    def encode(self, summary: Summary, line: Line, codes: Cells) -> None:
        inverse = _reciprocal(line.scale)
        for i in self._indices:
            codes[i] = self._levels.code(self._x[i] * inverse)

    def _weight(self, index: Lanes | int) -> Lanes:
        return constant(1, FLOAT32) if self._weights is None else self._weights[index]

    def _sums(self, level_of: Callable[[Lanes], Lanes]) -> tuple[Lanes, ...]:
        """The weighted sums of the levels, of their squares, and of their products with values."""
        chains: list[tuple[Lanes, ...]] = []
        for i in self._indices:
            x = self._x[i]
            level = level_of(x)
            term = self._weight(i) * level
            if len(chains) < _CHAINS:
                chains.append((term, term * level, term * x))
            else:
                total, squares, products = chains.pop(0)
                chains.append((total + term, fma(term, level, squares), fma(term, x, products)))
        return tuple(in_chains(sums) for sums in zip(*chains, strict=True))


class OffsetPart(Part):
    """Values whose line has a minimum.

    Sums are taken around the weighted mean and its level. Otherwise they would cancel, where one
    value outweighs the rest or all are far from 0.
    """

    def prepare(self) -> Summary:
        """Also takes the mean from each value."""
        lo, hi, _, _ = super().prepare()
        weight = in_chains([self._weight(i) for i in self._indices])
        mean = in_chains([self._weight(i) * self._x[i] for i in self._indices]) / weight
        for i in self._indices:
            self._x[i] = self._x[i] - mean
        return Summary(lo, hi, mean, weight)

    def spanning(self, summary: Summary, *places: Lanes) -> Line:
        """The line that puts the extremes at two levels, or else at the lowest and highest."""
        first, last = places or (constant(0, FLOAT32), constant(self._levels.highest, FLOAT32))
        scale = (summary.hi - summary.lo) / (last - first)
        return Line(scale, fma(-first, scale, summary.lo))

    def moments(self, summary: Summary, trial: Line) -> Moments:
        inverse = _reciprocal(trial.scale)
        place = (summary.mean - trial.minimum) * inverse
        origin = self._levels.near(place)
        shift, lowest, highest = place - origin, -origin, self._levels.highest - origin
        total, squares, products = self._sums(
            lambda x: rint(clamp(fma(x, inverse, shift), lowest, highest))
        )
        drift = total / summary.weight
        return Moments(origin + drift, maximum(fma(-drift, total, squares), 0), products)

    def fitted(self, summary: Summary, levels: Moments, storable: Storable) -> tuple[Lanes, Line]:
        (_, _, mean, weight), (as_scale, as_minimum) = summary, storable
        least = as_minimum(fma(-as_scale(levels.products / levels.squares), levels.mean, mean))
        # The scale then makes up for what the minimum lost to rounding.
        moment = weight * levels.mean
        products = fma(moment, mean - least, levels.products)
        scale = as_scale(products / fma(moment, levels.mean, levels.squares))
        bias = fma(scale, levels.mean, least - mean)
        return fma(weight * bias, bias, _scatter(levels, scale)), Line(scale, least)

    def encode(self, summary: Summary, line: Line, codes: Cells) -> None:
        inverse = _reciprocal(line.scale)
        place = (summary.mean - line.minimum) * inverse
        for i in self._indices:
            codes[i] = self._levels.code(fma(self._x[i], inverse, place))


class Stretch:
    """Finds the two factors, for all scales and for all minima, that best fit several parts."""

    def __init__(self, items: Items) -> None:
        self._sums = [items.variable(0, FLOAT32) for _ in range(5)]

    def add(self, summary: Summary, levels: Moments, line: Line) -> None:
        (_, _, mean, weight), (scale, least) = summary, line
        lifted = scale * levels.mean
        shortfall = weight * (mean - least - lifted)
        terms = (
            fma(weight * lifted, lifted, scale * scale * levels.squares),
            weight * lifted * least,
            weight * least * least,
            fma(lifted, shortfall, scale * fma(-scale, levels.squares, levels.products)),
            least * shortfall,
        )
        for total, term in zip(self._sums, terms, strict=True):
            total.set(total.get() + term)

    def of_scales(self) -> Lanes:
        """Less 1, and on the understanding that the minima will follow."""
        scales, both, minima, along_scales, along_minima = (total.get() for total in self._sums)
        share = _DAMPING * both * _reciprocal(minima)
        return fma(-share, along_minima, along_scales) * _reciprocal(fma(-share, both, scales))

    def of_minima(self, of_scales: Lanes) -> Lanes:
        _, both, minima, _, along_minima = (total.get() for total in self._sums)
        return fma(-of_scales, both, along_minima) * _reciprocal(minima)


def in_chains(
    terms: Sequence[Lanes], combine: Callable[[Lanes, Lanes], Lanes] = operator.add
) -> Lanes:
    """Reduces them in four chains, which neither wait for each other nor need many registers."""
    chains = [functools.reduce(combine, terms[i::4]) for i in range(min(len(terms), 4))]
    return functools.reduce(combine, chains)


def _scatter(levels: Moments, scale: Lanes) -> Lanes:
    """The squared error around the means, less a constant."""
    return scale * fma(scale, levels.squares, -2 * levels.products)


def _reciprocal(x: Lanes) -> Lanes:
    return where(x == 0, 0.0, 1 / x)
