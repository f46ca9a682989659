"""The steps that turn a range into a scale and a zero point."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbquant._arithmetic.codes import FloatCodes, is_wide
from nbquant._arithmetic.statistics import to_float
from nbquant._arithmetic.step import Site, Step, as_operand, from_operand
from nbquant._base.dtypes import BFLOAT16, E8M0, FLOAT32, FLOAT64, INT32, unsigned
from nbquant._base.formats import Float, Format, Int, as_format
from nbquant._lanes import (
    Lanes,
    ceil,
    clamp,
    constant,
    isfinite,
    maximum,
    minimum,
    rint,
    static,
    where,
)
from nbquant._lanes.halves import NARROW, round_to

MAPPINGS = ("affine", "symmetric", "float")
SCALE_RULES = ("floor", "ceil", "even", "rceil")
SCALE_SOURCES = ("range", "mean_magnitude")

_FLOAT32_MAX = float(np.finfo(FLOAT32).max)
_FLOAT32_EPSILON = 2.0**-23


def reach(format: Format) -> float:
    """The distance from the middle of a format to its ends, in steps of the scale."""
    if isinstance(format, Int):
        return (format.max - format.min) / 2
    return max(-format.min, format.max)


def middle(format: Format) -> float:
    """The zero point of the symmetric mapping: a code, unless that would leave one side none."""
    if not isinstance(format, Int):
        return 0
    return format.min + 0.5 if format.max - format.min == 1 else (format.min + format.max + 1) // 2


def zero_dtype(format: Format, mapping: str) -> np.dtype | None:
    """That of the zero points that a mapping chooses. None if they are all 0."""
    if mapping == "symmetric" and middle(format) == 0:
        return None
    is_float = mapping == "float" or (mapping == "symmetric" and middle(format) % 1)
    return FLOAT32 if is_float else zero_point_dtype(format)


class Limits(NamedTuple):
    """The operands of `Choose`: ints on the host, and `Lanes` in a kernel."""

    #: A value of the scale format.
    min_scale: Any
    #: The steps of the scale from one end of the format to the other, and `reach` or half of those.
    span: Any
    half_span: Any
    #: The lowest level, or for the symmetric mapping the middle.
    origin: Any
    #: For power-of-two scales: the one that covers a magnitude of 1.
    unit_power: Any
    #: The rest are integers. Adding `carry` to the bits of a float rounds up its exponent.
    carry: Any
    lowest_zero: Any
    highest_zero: Any

    @classmethod
    @np.errstate(over="ignore")
    def of(cls, format: Format, choose: "Choose", min_scale: float, dtype: np.dtype) -> "Limits":
        """For statistics of `dtype`."""
        span = format.max - format.min
        if choose.mapping == "symmetric":
            half_span, origin, zeros = reach(format), middle(format), [middle(format)] * 2
        else:
            half_span, origin, zeros = span / 2, format.min, [format.min, format.max]
        top_exponent = math.frexp(reach(format))[1] - 1
        floats = (min_scale, span, half_span, origin, 2.0**-top_exponent)
        ulps_in_binade = 1 << np.finfo(dtype).nmant
        precision = format.mantissa_bits if isinstance(format, Float) else top_exponent
        carries = {"floor": 0, "even": ulps_in_binade >> max(precision, 0) + 1}
        carry = carries.get(choose.scale_rule, ulps_in_binade - 1)
        zeros = zeros if isinstance(format, Int) else [0, 0]
        return cls._make([*(as_operand(n, dtype) for n in floats), carry, *map(int, zeros)])

    def read(self, dtype: np.dtype) -> "Limits":
        """In a kernel, with the floats as floats."""
        *floats, carry, lowest_zero, highest_zero = self
        floats = [from_operand(operand, dtype) for operand in floats]
        return Limits._make([*floats, carry.to(unsigned(dtype)), lowest_zero, highest_zero])


class Choosing(NamedTuple):
    tensor_scale: Any
    #: The fraction of each range to keep, as a float32 operand. None keeps all of it.
    kept: Any = None


@static
class Choose(Step):
    """Takes each block's extremes, or its largest magnitude, as floats or keys.

    Its site has `Choosing` and `Limits`. The outputs are the block's scale and, unless it is always
    0, its zero point.
    """

    mapping: str
    scale_format: np.dtype
    scale_rule: str
    zero_dtype: np.dtype | None
    #: Whether an affine zero point needs float64.
    is_wide: bool

    @classmethod
    def of(cls, format: Format, mapping: str, scale_format: np.dtype, scale_rule: str) -> "Choose":
        wide = mapping == "affine" and isinstance(format, Int) and is_wide(format)
        return cls(mapping, scale_format, scale_rule, zero_dtype(format, mapping), wide)

    def apply(self, site: Site, *statistics: Lanes) -> tuple[Lanes, ...]:
        tensor_scale, kept = site.uniform
        lo, hi = self.range(statistics)
        if kept is not None:
            share = from_operand(kept, FLOAT32).to(lo.dtype)
            lo, hi = self.narrowed(lo, hi, share, share)
        return self.of_range(lo, hi, tensor_scale, site.operands, len(statistics) == 1)

    def of_range(
        self, lo: Lanes, hi: Lanes, tensor_scale: Lanes | None, limits: Limits, is_magnitude: bool
    ) -> tuple[Lanes, ...]:
        """The outputs. `is_magnitude` says that the range came from the largest magnitude."""
        limits = limits.read(lo.dtype)
        half_range, ideal = self._ideal_scale(lo, hi, limits)
        if self.scale_format == E8M0:
            scale = self._power_of_two(half_range, ideal, tensor_scale, limits)
        elif tensor_scale is None:
            scale = self._rounded(ideal, limits)
        else:
            # Rounding adds an eighth at most, and the whole scale must stay finite.
            ideal = minimum(ideal, 0.875 * _FLOAT32_MAX) / tensor_scale.to(lo.dtype)
            scale = self._rounded(ideal, limits)
        if is_magnitude:
            # Only MX blocks let NaN and infinities into their statistic.
            scale = where(isfinite(hi), scale, math.nan)
        if self.zero_dtype is None:
            return (scale,)
        whole_scale = scale if tensor_scale is None else tensor_scale * scale
        return scale, self._zero_point(lo, whole_scale.to(lo.dtype), limits, self.zero_dtype)

    def range(self, statistics: Sequence[Lanes]) -> tuple[Lanes, Lanes]:
        statistics = [to_float(statistic) for statistic in statistics]
        if len(statistics) == 1:
            return -statistics[0], statistics[0]
        lo, hi = statistics
        if self.mapping == "float":
            return where(lo <= hi, lo, 0.0), where(lo <= hi, hi, 0.0)
        return minimum(lo, 0.0), maximum(hi, 0.0)

    def narrowed(self, lo: Lanes, hi: Lanes, low: Lanes, high: Lanes) -> tuple[Lanes, Lanes]:
        """Keeps a share of the way to each end: from 0, or with a float zero from the middle."""
        if self.mapping != "float":
            return lo * low, hi * high
        half = hi * 0.5 - lo * 0.5
        return lo + half * (1.0 - low), hi - half * (1.0 - high)

    def _ideal_scale(self, lo: Lanes, hi: Lanes, limits: Limits) -> tuple[Lanes, Lanes]:
        """Half of the range to cover, and the scale that covers it exactly."""
        if self.mapping == "symmetric":
            magnitude = maximum(-lo, hi)
            return magnitude, magnitude / limits.half_span
        half_range = hi * 0.5 - lo * 0.5
        ideal = where(isfinite(hi - lo), (hi - lo) / limits.span, half_range / limits.half_span)
        if self.mapping == "float":
            # PyTorch's test, which is too coarse for a caller who asks for smaller scales.
            ideal = where(ideal > minimum(limits.min_scale, _FLOAT32_EPSILON), ideal, 1.0)
        return half_range, ideal

    def _rounded(self, ideal: Lanes, limits: Limits) -> Lanes:
        largest = float(ml_dtypes.finfo(self.scale_format).max)
        scale = clamp(ideal, limits.min_scale, largest).to(FLOAT32)
        if self.scale_format == FLOAT32:
            return scale
        if self.scale_rule == "rceil":
            return _rounded_up(scale, self.scale_format)
        if self.scale_format in NARROW:
            return round_to(self.scale_format, scale)
        return _scale_codes(self.scale_format).round(scale, "nearest_even", None).level

    def _power_of_two(
        self, half_range: Lanes, ideal: Lanes, tensor_scale: Lanes | None, limits: Limits
    ) -> Lanes:
        """The scale rules of the MX formats."""
        is_direct = self.scale_rule == "rceil"
        target, factor = (ideal, 1.0) if is_direct else (half_range, limits.unit_power)
        # Rounding by bits needs a normal number with room above it.
        lift = where(target < 1.0, constant(2.0**32, target.dtype), 2.0**-32)
        target *= lift
        if tensor_scale is not None:
            target /= tensor_scale.to(target.dtype)
        ulps_in_binade = 1 << np.finfo(target.dtype).nmant
        power = (target.bits + limits.carry & -ulps_in_binade).view(target.dtype)
        return clamp(power * factor * (1.0 / lift), limits.min_scale, 2.0**127).to(FLOAT32)

    def _zero_point(self, lo: Lanes, scale: Lanes, limits: Limits, dtype: np.dtype) -> Lanes:
        if self.mapping == "symmetric":
            return (limits.origin if dtype == FLOAT32 else limits.lowest_zero).to(dtype)
        if self.mapping == "float":
            # An origin of 0 becomes -0, so that the result is `-(lo / scale)` even for zeros.
            return clamp(-(0.0 - limits.origin) - lo / scale, -_FLOAT32_MAX, _FLOAT32_MAX)
        exact = FLOAT64 if self.is_wide else lo.dtype
        lowest, highest = (n.to(dtype).to(exact) for n in (limits.lowest_zero, limits.highest_zero))
        return clamp(lowest - rint(lo / scale).to(exact), lowest, highest).to(dtype)


def _rounded_up(scale: Lanes, scale_format: np.dtype) -> Lanes:
    """For a positive float32 within the range of the format."""
    limits = ml_dtypes.finfo(scale_format)
    dropped = (1 << 23 - limits.nmant) - 1
    normal = (scale.view(INT32) + dropped & ~dropped).view(FLOAT32)
    if scale_format == BFLOAT16:
        return normal
    step = float(limits.smallest_subnormal)
    return where(scale < float(limits.smallest_normal), ceil(scale * (1 / step)) * step, normal)


def zero_point_dtype(format: Format) -> np.dtype:
    return np.dtype(np.int64 if isinstance(format, Int) and format.max >= 2**31 else np.int32)


def _scale_codes(scale_format: np.dtype) -> FloatCodes:
    format = as_format(scale_format)
    assert isinstance(format, Float)
    return FloatCodes(format)


class TensorLimits(NamedTuple):
    #: The largest code times the largest block scale.
    divisor: Any
    smallest: Any


@static
class ChooseTensorScale(Step):
    """Divides the tensor's largest magnitude as its `TensorLimits` say."""

    def apply(self, site: Site, *statistics: Lanes) -> tuple[Lanes]:
        magnitude = to_float(statistics[0])
        if len(statistics) == 2:
            magnitude = maximum(magnitude, to_float(statistics[1]))
        divisor, smallest = (from_operand(operand, magnitude.dtype) for operand in site.operands)
        return (clamp(magnitude / divisor, smallest, _FLOAT32_MAX),)


@static
class StoreScale(Step):
    """Writes a scale as `scale_format`, which holds it exactly."""

    scale_format: np.dtype

    def apply(self, site: Site, scale: Lanes) -> tuple[Lanes]:
        if self.scale_format == E8M0:
            return (scale.bits >> 23,)
        if self.scale_format.itemsize > 1:
            return (scale,)
        return (_scale_codes(self.scale_format).round(scale, "nearest_even", None).code,)


def read_scale(scale_format: np.dtype, stored: Lanes) -> Lanes:
    """The inverse of `StoreScale`."""
    if scale_format == E8M0:
        power = maximum(stored.to(INT32) << 23, 1 << 22).view(FLOAT32)
        return where(isfinite(power), power, math.nan)
    return (
        stored if scale_format.itemsize > 1 else _scale_codes(scale_format).decode(stored, FLOAT32)
    )


@static
class WholeScale(Step):
    """The product of a block's scale and the tensor scale."""

    def apply(self, site: Site, block_scale: Lanes) -> tuple[Lanes]:
        return (site.uniform.tensor_scale * block_scale,)
