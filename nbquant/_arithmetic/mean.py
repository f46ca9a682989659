"""The steps that find each block's mean magnitude, with the same bits on any device."""

from typing import Any, NamedTuple

from nbquant._arithmetic.statistics import to_float
from nbquant._arithmetic.step import Site, Step, Total
from nbquant._base.dtypes import FLOAT64, INT32, INT64
from nbquant._lanes import Lanes, isfinite, maximum, rint, static, where

#: What a block's largest magnitude counts for.
_UNIT = 2.0**30


class Largest(NamedTuple):
    #: The block's total of `LargestMagnitude`.
    key: Any


@static
class SumMagnitudes(Step):
    """The sum and the number of the finite magnitudes. As integers, they add up in any order."""

    @property
    def totals(self) -> tuple[Total, ...]:
        return Total(INT64, "add", 0), Total(INT64, "add", 0)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, Lanes]:
        share = abs(x) / to_float(site.block.key)
        units = rint(where(isfinite(share), share, 0.0) * _UNIT)
        return units.to(INT32).to(INT64), isfinite(x).to(INT64)


@static
class MeanMagnitude(Step):
    """Takes the totals of `LargestMagnitude` and of `SumMagnitudes`."""

    def apply(self, site: Site, key: Lanes, units: Lanes, count: Lanes) -> tuple[Lanes]:
        largest = to_float(key)
        share = units.to(FLOAT64) / (maximum(count, 1).to(FLOAT64) * _UNIT)
        return ((share * largest.to(FLOAT64)).to(largest.dtype),)
