"""The steps that measure data.

Extremes are reduced as *keys*: integers that sort like the floats that they stand for. Integer
minima are cheap and have GPU atomics, and they put -0 below +0, so the result does not depend on
the order of the reduction.
"""

import math

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally, Total, from_operand
from nbquant._dtypes import INT32, INT64, signed
from nbquant._lanes import Lanes, clamp, constant, isfinite, maximum, minimum, static, where


def _flip_negatives(bits: Lanes) -> Lanes:
    width = 8 * bits.dtype.itemsize
    return bits ^ ((bits >> width - 1) & ((1 << width - 1) - 1))


def to_key(x: Lanes) -> Lanes:
    """NaNs get the keys beyond the infinities."""
    return _flip_negatives(x.view(signed(x.dtype)))


def to_float(x: Lanes) -> Lanes:
    """The float that a key stands for. A float stands for itself."""
    return x if x.dtype.kind == "f" else _flip_negatives(x).view(np.dtype(f"f{x.dtype.itemsize}"))


def _infinity_key(dtype: np.dtype) -> int:
    return int(np.array(math.inf, dtype).view(signed(dtype)))


@static
class Extremes(Step):
    """The keys of the smallest and largest value: +inf and -inf in a block that has none."""

    dtype: np.dtype
    finite_only: bool = True
    #: Adds a third total: the number of values that are not finite.
    counting: bool = False

    @property
    def totals(self) -> tuple[Total, ...]:
        key, infinity = signed(self.dtype), _infinity_key(self.dtype)
        extremes = Total(key, "min", infinity), Total(key, "max", ~infinity)
        return (*extremes, Total(INT64, "add")) if self.counting else extremes

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, ...]:
        key, finite = to_key(x.to(self.dtype)), isfinite(x)
        if not self.finite_only:
            return key, key
        extremes = tuple(where(finite, key, total.identity) for total in self.totals[:2])
        return (*extremes, (~finite).to(INT64)) if self.counting else extremes


@static
class LargestMagnitude(Step):
    """The key of `max(abs(x))`, which is all that a symmetric scale needs."""

    dtype: np.dtype
    finite_only: bool = True

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(signed(self.dtype), "max"),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        key = abs(to_float(x)).view(signed(self.dtype))
        return (where(key < _infinity_key(self.dtype), key, 0) if self.finite_only else key,)


@static
class IntegerExtremes(Step):
    dtype: np.dtype

    @property
    def totals(self) -> tuple[Total, ...]:
        limits = np.iinfo(self.dtype)
        return Total(self.dtype, "min", limits.max), Total(self.dtype, "max", limits.min)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, Lanes]:
        return x, x


@static
class KeysToFloats(Step):
    def apply(self, site: Site, *keys: Lanes) -> tuple[Lanes, ...]:
        return tuple(to_float(key) for key in keys)


@static
class Observe(Step):
    """Takes one range, as floats or keys, and its count of skipped values into another."""

    dtype: np.dtype

    def apply(self, site: Site, *states: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        lo, hi, skipped, new_lo, new_hi, newly_skipped = states
        lo, hi, new_lo, new_hi = (to_float(end).to(self.dtype) for end in (lo, hi, new_lo, new_hi))
        wider_lo = to_float(minimum(to_key(lo), to_key(new_lo)))
        wider_hi = to_float(maximum(to_key(hi), to_key(new_hi)))
        skipped += newly_skipped
        if not site.params:
            return wider_lo, wider_hi, skipped
        # With an averaging constant, the ranges are averaged wherever neither is empty.
        weight = from_operand(site.params[0], self.dtype)
        both = (lo <= hi) & (new_lo <= new_hi)
        lo = where(both, _move_toward(lo, new_lo, weight), wider_lo)
        # Rounding can leave the ends crossed, which would read as an empty range.
        hi = where(both, maximum(lo, _move_toward(hi, new_hi, weight)), wider_hi)
        return lo, hi, skipped


def _move_toward(old: Lanes, new: Lanes, weight: Lanes) -> Lanes:
    moved = old + weight * (new - old)
    return where(isfinite(moved), moved, (old - weight * old) + weight * new)


#: What one value adds to a histogram. Counts are fixed-point numbers, so that they can be split
#: when the range grows and still add up exactly in any order.
HISTOGRAM_UNIT = 1 << 16


def _overflow_guard(lo: Lanes, hi: Lanes) -> Lanes:
    """A power of two to multiply by, so that `(hi - lo) * bins` is finite."""
    huge = maximum(-lo, hi) > float(np.finfo(lo.dtype).max) * 2.0**-30
    return where(huge, constant(2.0**-32, lo.dtype), 1.0)


def _bin_of(x: Lanes, lo: Lanes, hi: Lanes, bins: int) -> Lanes:
    return clamp((x - lo) * bins / (hi - lo), 0, bins - 1).to(INT32)


@static
class Histogram(Tally):
    """Counts the finite values in equal bins between the block's params `lo` and `hi`."""

    bins: int

    def apply(self, site: Site, x: Lanes) -> tuple[tuple[Lanes, Lanes]]:
        lo, hi = site.params
        guard = _overflow_guard(lo, hi)
        bin = _bin_of(x.to(lo.dtype) * guard, lo * guard, hi * guard, self.bins)
        return ((bin, where(isfinite(x), constant(HISTOGRAM_UNIT, INT64), 0)),)


@static
class Rebin(Tally):
    """Moves each block's counts from the range of its first two params to that of the next two.

    As in PyTorch, a bin is cut into 16 parts, and each goes to the new bin that holds its middle.
    The new range contains the old, so a bin reaches two new ones at most.
    """

    bins: int

    @property
    def indexed(self) -> bool:
        return True

    def apply(self, site: Site, count: Lanes) -> tuple[tuple[Lanes, Lanes], ...]:
        guard = _overflow_guard(*site.params[2:])
        old_lo, old_hi, lo, hi = (param.to(guard.dtype) * guard for param in site.params)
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
