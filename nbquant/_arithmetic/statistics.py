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
from nbquant._base.dtypes import INT64, signed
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
