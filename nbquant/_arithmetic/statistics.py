"""The steps that measure data.

Extremes are reduced as *keys*: integers that sort like the floats that they stand for. Integer
minima are cheap and have GPU atomics, and they put -0 below +0, so the result does not depend on
the order of the reduction.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.step import Site, Step, Total, from_operand
from nbquant._base.dtypes import FLOAT64, INT32, INT64, signed, unsigned
from nbquant._lanes import Lanes, isfinite, maximum, minimum, static, where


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


def _exponent_unit(dtype: np.dtype) -> int:
    return 1 << np.finfo(dtype).nmant


@static
class Extremes(Step):
    """The keys of the smallest and largest value: +inf and -inf in a block that has none."""

    dtype: np.dtype
    finite_only: bool = True
    #: Adds a third total: the number of values that are not finite.
    counting: bool = False

    @cached_property
    def totals(self) -> tuple[Total, ...]:
        key, infinity = signed(self.dtype), _infinity_key(self.dtype)
        extremes = Total(key, "min", infinity), Total(key, "max", ~infinity)
        return (*extremes, Total(INT64, "add", 0)) if self.counting else extremes

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, ...]:
        key, finite = to_key(x.to(self.dtype)), isfinite(x)
        if not self.finite_only:
            return key, key
        extremes = tuple(where(finite, key, total.identity) for total in self.totals[:2])
        return (*extremes, (~finite).to(INT64)) if self.counting else extremes

    @property
    def sketch(self) -> Step:
        return _ExtremeBits(self)


@static
class _ExtremeBits(Step):
    """Compares bits as they are, with no keys and no test for being finite.

    As signed integers, the largest bits are the highest value that is not negative. As unsigned
    ones, they are the lowest negative value. Where either sign is missing, the value nearest to
    zero takes its place. Adding one to the exponent wraps NaN and the infinities out of the way.
    """

    extremes: Extremes

    @property
    def totals(self) -> tuple[Total, ...]:
        key, bits = signed(self.extremes.dtype), unsigned(self.extremes.dtype)
        nearest = Total(bits, "min", np.iinfo(bits).max)
        ends = Total(key, "max", np.iinfo(key).min), Total(bits, "max", 0), nearest
        # A task has far fewer than 2**31 values in one run.
        return (*ends, Total(INT32, "add", 0)) if self.extremes.counting else ends

    @property
    def _offset(self) -> int:
        return _exponent_unit(self.extremes.dtype) * self.extremes.finite_only

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, ...]:
        x = x.to(self.extremes.dtype)
        shifted = x.bits + self._offset
        ends = shifted.view(signed(x.dtype)), shifted, abs(x).bits if self._offset else x.bits
        return (*ends, (~isfinite(x)).to(INT32)) if self.extremes.counting else ends

    def resolve(self, *totals: Lanes) -> tuple[Lanes, ...]:
        top, bottom, nearest, *count = totals
        (lowest, highest, *_), sign = self.extremes.totals, 1 << 8 * top.dtype.itemsize - 1
        has_positive, has_negative = top >= self._offset, bottom >= sign + self._offset
        lo = where(has_negative, bottom - self._offset, nearest).view(top.dtype)
        hi = where(has_positive, top - self._offset, (nearest | sign).view(top.dtype))
        has_any = has_positive | has_negative
        return (
            where(has_any, _flip_negatives(lo), lowest.identity),
            where(has_any, _flip_negatives(hi), highest.identity),
            *(each.to(INT64) for each in count),
        )


@static
class LargestMagnitude(Step):
    """The key of `max(abs(x))`, which is all that a symmetric scale needs."""

    dtype: np.dtype
    finite_only: bool = True

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(signed(self.dtype), "max", 0),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        key = abs(to_float(x)).view(signed(self.dtype))
        return (where(key < _infinity_key(self.dtype), key, 0) if self.finite_only else key,)

    @property
    def sketch(self) -> Step:
        return _LargestShifted(self.dtype) if self.finite_only else self


@static
class _LargestShifted(Step):
    """Adding one to the exponent makes NaN and the infinities negative, which spares a test."""

    dtype: np.dtype

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(signed(self.dtype), "max", 0),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        return (abs(to_float(x)).view(signed(self.dtype)) + _exponent_unit(self.dtype),)

    def resolve(self, *totals: Lanes) -> tuple[Lanes, ...]:
        return (maximum(totals[0] - _exponent_unit(self.dtype), 0),)


@static
class Squares(Step):
    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(FLOAT64, "add", 0),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        return (x.to(FLOAT64) * x.to(FLOAT64),)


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
class Merge(Step):
    """Reduces the totals of a block's pieces."""

    merged: tuple[Total, ...]

    @property
    def totals(self) -> tuple[Total, ...]:
        return self.merged

    def apply(self, site: Site, *values: Lanes) -> tuple[Lanes, ...]:
        return values


@static
class KeysToFloats(Step):
    def apply(self, site: Site, *keys: Lanes) -> tuple[Lanes, ...]:
        return tuple(to_float(key) for key in keys)


class Averaging(NamedTuple):
    #: The averaging constant as an operand, or None for the union of the ranges.
    weight: Any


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
        if site.uniform.weight is None:
            return wider_lo, wider_hi, skipped
        # With an averaging constant, the ranges are averaged wherever neither is empty.
        weight = from_operand(site.uniform.weight, self.dtype)
        both = (lo <= hi) & (new_lo <= new_hi)
        lo = where(both, _move_toward(lo, new_lo, weight), wider_lo)
        # Rounding can leave the ends crossed, which would read as an empty range.
        hi = where(both, maximum(lo, _move_toward(hi, new_hi, weight)), wider_hi)
        return lo, hi, skipped


def _move_toward(old: Lanes, new: Lanes, weight: Lanes) -> Lanes:
    moved = old + weight * (new - old)
    return where(isfinite(moved), moved, (old - weight * old) + weight * new)
