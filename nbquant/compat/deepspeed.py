"""DeepSpeed's fake quantizer for groups."""

from typing import Any, NamedTuple

from nbquant._arithmetic.codes import IntCodes
from nbquant._arithmetic.equation import Shared
from nbquant._arithmetic.rounding import noise_key, uniform_noise
from nbquant._arithmetic.statistics import Extremes, LargestMagnitude, to_float
from nbquant._arithmetic.step import Site, Step
from nbquant._backend.job import Job
from nbquant._base import checks
from nbquant._base.blocks import Granularity, grid_of
from nbquant._base.dtypes import FLOAT64
from nbquant._base.eager import eager
from nbquant._base.formats import Int
from nbquant._base.typing import AnyArray, ArrayT
from nbquant._interop.arrays import Source
from nbquant._lanes import Lanes, isnan, static, where

__all__ = ["ds_quantize"]

#: DeepSpeed widens each range by 1e-5. Everything here is halved, so that no range overflows.
_HALF_MARGIN = 0.5e-5


@eager
def ds_quantize(
    x: AnyArray[ArrayT],
    groups: int,
    bits: int,
    *,
    asymmetric: bool = False,
    stochastic: bool = False,
    seed: int | None = None,
) -> ArrayT:
    """Rounds each of `groups` equal slices of `x`, in C order, to `2**bits` levels, in place.

    Returns `x`. A group's range comes from its finite values; infinities saturate and NaN stays.

    `asymmetric` spans a group's minimum to its maximum, and not its largest magnitude about zero.
    `stochastic` rounds at random, repeatably with a `seed`. Raises `ValueError` unless `groups`
    divides the size of `x` and `x` is writable.

    >>> x = np.float32([-2, 0.3, 1.2])
    >>> nq.compat.deepspeed.ds_quantize(x, groups=1, bits=2).round(3)
    array([-2.,  0.,  1.], dtype=float32)
    """
    source = Source("x", x, keep_order=False)
    groups, size = checks.integer("groups", groups, 1), source.array.size
    if size % groups:
        raise ValueError(f"groups must divide the {size} elements of x, not be {groups}")
    asymmetric = checks.flag("asymmetric", asymmetric)
    stochastic = checks.flag("stochastic", stochastic)
    format, key = Int(bits, signed=not asymmetric), noise_key(seed)
    if stochastic and seed is None:
        source.device.check_can_draw_seed()
    try:
        y = source.result(source.array.dtype, x)
    except (TypeError, ValueError) as error:
        raise type(error)(f"x is changed in place, so it must be fit for out=: {error}") from None
    if size:
        device, dtype = source.device, source.compute_dtype
        statistic = Extremes(dtype) if asymmetric else LargestMagnitude(dtype)
        arrays = (device.empty((groups,), dtype) for _ in statistic.totals)
        per_group = (_Unsigned if asymmetric else _Signed)(*arrays)
        job = Job(_Round(format, stochastic), (source.array,), (y,), per_group, Shared(key=key))
        grid = grid_of((groups, size // groups), Granularity(axis=0), None, stochastic)
        device.run_dynamic(statistic, Job(_Choose(format), (), per_group), job, grid)
    return source.deliver(y, x)


class _Signed(NamedTuple):
    #: The steps in 1.
    per_unit: Any


class _Unsigned(NamedTuple):
    half_step: Any
    half_lo: Any


@static
class _Choose(Step):
    """Gives the fields of `_Signed` or of `_Unsigned`."""

    format: Int

    def apply(self, site: Site, *keys: Lanes) -> tuple[Lanes, ...]:
        lo, hi, levels = to_float(keys[0]), to_float(keys[-1]), 2**self.format.bits
        if self.format.signed:
            return (levels / 2 / (hi.to(FLOAT64) + _HALF_MARGIN),)
        half_lo, half_hi = (where(lo <= hi, end * 0.5, 0.0) for end in (lo, hi))
        return (half_hi - half_lo + _HALF_MARGIN) / levels, half_lo


@static
class _Round(Step):
    format: Int
    stochastic: bool

    @property
    def indexed(self) -> bool:
        return self.stochastic

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        def rounded(steps: Lanes, nearest: str) -> Lanes:
            noise = uniform_noise(site.uniform.key, site.position, x.dtype)
            rounding = "stochastic" if self.stochastic else nearest
            return IntCodes.of(self.format).round(steps, rounding, noise).level.to(x.dtype)

        if self.format.signed:
            per_unit = site.block.per_unit
            y = rounded(x * per_unit, "nearest_even") * (1.0 / per_unit)
        else:
            half_step, half_lo = site.block
            level = rounded((x * 0.5 - half_lo) * (1.0 / half_step), "nearest_away")
            y = (level * half_step + half_lo) * 2.0
        return (where(isnan(x), x, y),)
