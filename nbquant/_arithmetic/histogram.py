"""The steps that fill histograms and move them to a wider range."""

from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally
from nbquant._base.dtypes import INT32, INT64
from nbquant._lanes import Lanes, clamp, constant, isfinite, maximum, static, where

#: What one value adds to a histogram. Counts are fixed-point numbers, so that they can be split
#: when the range grows and still add up exactly in any order.
HISTOGRAM_UNIT = 1 << 16


class Range(NamedTuple):
    lo: Any
    hi: Any


class Widening(NamedTuple):
    old_lo: Any
    old_hi: Any
    lo: Any
    hi: Any


def _overflow_guard(lo: Lanes, hi: Lanes) -> Lanes:
    """A power of two to multiply by, so that `(hi - lo) * bins` is finite."""
    huge = maximum(-lo, hi) > float(np.finfo(lo.dtype).max) * 2.0**-30
    return where(huge, constant(2.0**-32, lo.dtype), 1.0)


def _bin_of(x: Lanes, lo: Lanes, hi: Lanes, bins: int) -> Lanes:
    return clamp((x - lo) * bins / (hi - lo), 0, bins - 1).to(INT32)


@static
class Histogram(Tally):
    """Counts the finite values in equal bins of the block's `Range`."""

    bins: int
    is_brief = True

    def apply(self, site: Site, x: Lanes) -> tuple[tuple[Lanes, Lanes]]:
        lo, hi = site.block
        guard = _overflow_guard(lo, hi)
        bin = _bin_of(x.to(lo.dtype) * guard, lo * guard, hi * guard, self.bins)
        return ((bin, where(isfinite(x), constant(HISTOGRAM_UNIT, INT64), 0)),)


@static
class Rebin(Tally):
    """Moves each block's counts from the old range of its `Widening` to the new one.

    As in PyTorch, a bin is cut into 16 parts, and each goes to the new bin that holds its middle.
    The new range contains the old, so a bin reaches two new ones at most.
    """

    bins: int

    @property
    def indexed(self) -> bool:
        return True

    def apply(self, site: Site, count: Lanes) -> tuple[tuple[Lanes, Lanes], ...]:
        guard = _overflow_guard(site.block.lo, site.block.hi)
        old_lo, old_hi, lo, hi = (param.to(guard.dtype) * guard for param in site.block)
        bin = (site.position % self.bins).to(INT32)
        part_width = (old_hi - old_lo) / (16 * self.bins)
        first_part = (16 * bin).to(lo.dtype)
        targets = [
            _bin_of(old_lo + (first_part + (part + 0.5)) * part_width, lo, hi, self.bins)
            for part in range(16)
        ]
        parts_in_first = sum(((t == targets[0]).to(INT32) for t in targets), constant(0, INT32))
        unchanged = (old_lo == lo) & (old_hi == hi)
        moved = where(unchanged, count, count * parts_in_first.to(INT64) >> 4)
        return (where(unchanged, bin, targets[0]), moved), (targets[-1], count - moved)


@static
class Add(Step):
    def apply(self, site: Site, a: Lanes, b: Lanes) -> tuple[Lanes]:
        return (a + b,)
