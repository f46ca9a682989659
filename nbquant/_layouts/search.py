"""The search for the scales and minima of a `Graded` layout.

Each part of a block tries a dozen ways to round its values. For each, the best line that the layout
can store is solved for, so the error that decides is the one that the bytes will have.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbquant._base.dtypes import FLOAT16, FLOAT32, INT32
from nbquant._lanes import Lanes, copysign, fma, isfinite, maximum, minimum, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.halves import round_to
from nbquant._lanes.items import Cells, Items
from nbquant._lanes.tables import constant_buffer
from nbquant._layouts.encoders import Fit, Search
from nbquant._layouts.fitting import (
    Line,
    Moments,
    OffsetPart,
    Part,
    Storable,
    Stretch,
    Summary,
    in_chains,
)
from nbquant._layouts.kquants import Parted
from nbquant._layouts.levels import Graded, Integers
from nbquant._layouts.trials import TRIALS

#: The smallest float16.
_FINEST_UNIT = 2.0**-24
_VALUES_A_TURN = 8


@static
class LineSearch(Search):
    """For a block that is one part, whose scale and minimum are float16."""

    layout: Graded

    def fit(self, items: Items, x: Cells, importance: Cells | None) -> Fit:
        is_finite = _is_finite(items, x)
        part, codes = self._part(x, importance, 0, x.length), items.scratch(INT32, x.length)
        summary = part.prepare()
        line, _ = self._search(items, part, summary, (_to_half, _to_half))
        part.encode(summary, line, codes)
        return Fit(line._asdict(), codes, is_finite & isfinite(line.scale) & isfinite(line.minimum))

    def _part(self, x: Cells, weights: Cells | None, start: Lanes | int, length: int) -> Part:
        kind = OffsetPart if self.layout.has_minimum else Part
        return kind(self.layout.levels, x, weights, start, length)

    def _search(
        self, items: Items, part: Part, summary: Summary, storable: Storable
    ) -> tuple[Line, Moments]:
        """The part's best line, and the levels that it was fitted to."""
        trials = np.array(TRIALS[self.layout.levels].places, FLOAT32)
        places, ends = constant_buffer(trials.ravel()), trials[0].size
        # This stands if no trial has an error, as when all values are equal.
        plain = [stored(n) for stored, n in zip(storable, part.spanning(summary), strict=True)]
        firsts: list[Lanes | float] = [math.inf, *plain, 0, 0, 0]
        kept = [items.variable(n, FLOAT32) for n in firsts]
        for at in loop(0, trials.size, ends):
            trial = part.spanning(summary, *(places.load(at + end) for end in range(ends)))
            levels = part.moments(summary, trial)
            error, line = part.fitted(summary, levels, storable)
            is_better = error < kept[0].get()
            for variable, value in zip(kept, (error, *line, *levels), strict=True):
                variable.set(where(is_better, value, variable.get()))
        _, scale, least, *best = (variable.get() for variable in kept)
        return Line(scale, least), Moments(*best)


@static
class PartedSearch(LineSearch):
    """Takes the block's units from its extremes, searches each part, and fits the units again."""

    layout: Parted

    def fit(self, items: Items, x: Cells, importance: Cells | None) -> Fit:
        layout, is_finite = self.layout, _is_finite(items, x)
        count = layout.block // layout.part
        summaries = [items.scratch(FLOAT32, count) for _ in Summary._fields]

        def parts() -> Iterator[tuple[Lanes, Part]]:
            for i in loop(0, count):
                yield i, self._part(x, importance, i * layout.part, layout.part)

        widest, deepest = items.variable(0, FLOAT32), items.variable(-0.0, FLOAT32)
        for i, part in parts():
            summary = part.prepare()
            # No part can have a minimum above 0.
            summary = summary._replace(lo=minimum(summary.lo, 0))
            _store(summaries, i, summary)
            scale, least = part.spanning(summary)
            widest.set(where(abs(scale) > abs(widest.get()), scale, widest.get()))
            deepest.set(minimum(least, deepest.get()))
        reaches = zip((widest, deepest), TRIALS[layout.levels].room, layout.multiples, strict=False)
        rulers = [_ruler(most.get() * room, multiples.levels) for most, room, multiples in reaches]

        multiples, stretch = [items.scratch(INT32, count) for _ in rulers], Stretch(items)
        for i, part in parts():
            summary = Summary(*(cells[i] for cells in summaries))
            line, levels = self._search(
                items, part, summary, (rulers[0].nearest, rulers[-1].nearest)
            )
            stretch.add(summary, levels, line)
            _store(multiples, i, [ruler.code(n) for ruler, n in zip(rulers, line, strict=False)])

        scale = rulers[0].stretched(stretch.of_scales())
        least = rulers[-1].stretched(stretch.of_minima(fma(scale, rulers[0].inverse, -1)))
        codes = items.scratch(INT32, x.length)
        for i, part in parts():
            line = Line(
                scale * rulers[0].levels.of(multiples[0][i]),
                least * rulers[-1].levels.of(multiples[-1][i]),
            )
            part.encode(Summary(*(cells[i] for cells in summaries)), line, codes)
        return Fit(
            {"scale": scale, "minimum": -least, "parts": layout.packed_parts(multiples)},
            codes,
            is_finite & isfinite(scale) & isfinite(least),
        )


def search_for(layout: Graded) -> LineSearch:
    return PartedSearch(layout) if isinstance(layout, Parted) else LineSearch(layout)


class _Ruler(NamedTuple):
    """The multiples of a unit that a part can store."""

    unit: Lanes
    inverse: Lanes
    levels: Integers

    def nearest(self, x: Lanes) -> Lanes:
        return self.levels.near(x * self.inverse) * self.unit

    def code(self, x: Lanes) -> Lanes:
        return self.levels.code(x * self.inverse)

    def stretched(self, by: Lanes) -> Lanes:
        """The unit, `1 + by` times as large, unless that is far off or does not fit."""
        unit = _to_half(fma(self.unit, by, self.unit))
        return where((by > -0.9) & isfinite(unit), unit, self.unit)


def _ruler(reach: Lanes, levels: Integers) -> _Ruler:
    """One whose furthest multiple is about `reach`."""
    exact = reach / max(levels.lowest, levels.highest, key=abs)
    unit = copysign(_to_half(maximum(abs(exact), _FINEST_UNIT)), exact)
    return _Ruler(unit, 1 / unit, levels)


def _is_finite(items: Items, x: Cells) -> Lanes:
    """A block whose magnitudes overflow this sum would overflow its scale too."""
    total = items.variable(0, FLOAT32)
    for at in loop(0, x.length, _VALUES_A_TURN):
        total.set(total.get() + in_chains([abs(x[at + i]) for i in range(_VALUES_A_TURN)]))
    return isfinite(total.get())


def _to_half(x: Lanes) -> Lanes:
    return round_to(FLOAT16, x)


def _store(arrays: list[Cells], index: Lanes, values: Summary | list[Lanes]) -> None:
    for cells, value in zip(arrays, values, strict=True):
        cells[index] = value
