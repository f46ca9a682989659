"""The steps that turn a range into a scale and a zero point."""

import math
from functools import cached_property

import ml_dtypes
import numpy as np

from nbquant._arithmetic.codes import FloatCodes, IntCodes
from nbquant._arithmetic.statistics import to_float
from nbquant._arithmetic.step import Site, Step, from_operand
from nbquant._dtypes import E8M0, FLOAT32
from nbquant._formats import Float, Format, Int, as_format
from nbquant._lanes import Lanes, clamp, constant, isfinite, maximum, minimum, rint, static, where
from nbquant._lanes.halves import NARROW, round_to

MAPPINGS = ("affine", "symmetric", "float")
SCALE_RULES = ("floor", "ceil", "even", "rceil")

_FLOAT32_MAX = float(np.finfo(FLOAT32).max)
_FLOAT32_EPSILON = 2.0**-23


def reach(format: Format) -> float:
    """The distance from the middle of a format to its ends, in steps of the scale."""
    if isinstance(format, Int):
        return (format.max - format.min) / 2
    return max(-format.min, format.max)


def middle(format: Format) -> int:
    """The zero point of the symmetric mapping."""
    return (format.min + format.max + 1) // 2 if isinstance(format, Int) else 0


@static
class Choose(Step):
    """Takes each block's extremes, or its largest magnitude, as floats or keys.

    The params are the tensor scale, or None, and optionally a fraction of the range to keep.
    The outputs are the block's scale and, unless it is always 0, its zero point.
    """

    format: Format
    mapping: str
    scale_format: np.dtype
    scale_rule: str
    #: A value of `scale_format`.
    min_scale: float

    @cached_property
    def zero_dtype(self) -> np.dtype | None:
        if self.mapping == "symmetric" and middle(self.format) == 0:
            return None
        return FLOAT32 if self.mapping == "float" else zero_point_dtype(self.format)

    def apply(self, site: Site, *statistics: Lanes) -> tuple[Lanes, ...]:
        tensor_scale, *kept = site.params
        lo, hi = self._range([to_float(statistic) for statistic in statistics])
        if kept:
            lo, hi = self._shrunk(lo, hi, from_operand(kept[0], FLOAT32).to(lo.dtype))
        half_range, ideal = self._ideal_scale(lo, hi)
        if self.scale_format == E8M0:
            scale = self._power_of_two(half_range, ideal, tensor_scale)
        elif tensor_scale is None:
            scale = self._rounded(ideal)
        else:
            # Rounding adds an eighth at most, and the whole scale must stay finite.
            scale = self._rounded(minimum(ideal, 0.875 * _FLOAT32_MAX) / tensor_scale.to(lo.dtype))
        if len(statistics) == 1:
            # Only MX blocks let NaN and infinities into their statistic.
            scale = where(isfinite(hi), scale, math.nan)
        if self.zero_dtype is None:
            return (scale,)
        whole_scale = scale if tensor_scale is None else tensor_scale * scale
        return scale, self._zero_point(lo, whole_scale.to(lo.dtype))

    def _range(self, statistics: list[Lanes]) -> tuple[Lanes, Lanes]:
        if len(statistics) == 1:
            return -statistics[0], statistics[0]
        lo, hi = statistics
        if self.mapping == "float":
            return where(lo <= hi, lo, 0.0), where(lo <= hi, hi, 0.0)
        return minimum(lo, 0.0), maximum(hi, 0.0)

    def _shrunk(self, lo: Lanes, hi: Lanes, kept: Lanes) -> tuple[Lanes, Lanes]:
        if self.mapping != "float":
            return lo * kept, hi * kept
        trimmed = (hi * 0.5 - lo * 0.5) * (1.0 - kept)
        return lo + trimmed, hi - trimmed

    def _ideal_scale(self, lo: Lanes, hi: Lanes) -> tuple[Lanes, Lanes]:
        """Half of the range to cover, and the scale that covers it exactly."""
        if self.mapping == "symmetric":
            magnitude = maximum(-lo, hi)
            return magnitude, magnitude / reach(self.format)
        half_range, span = hi * 0.5 - lo * 0.5, self.format.max - self.format.min
        ideal = where(isfinite(hi - lo), (hi - lo) / span, half_range / (span / 2))
        if self.mapping == "float":
            # PyTorch's test, which is too coarse for a caller who asks for smaller scales.
            ideal = where(ideal > min(self.min_scale, _FLOAT32_EPSILON), ideal, 1.0)
        return half_range, ideal

    def _rounded(self, ideal: Lanes) -> Lanes:
        largest = float(ml_dtypes.finfo(self.scale_format).max)
        scale = clamp(ideal, self.min_scale, largest).to(FLOAT32)
        if self.scale_format == FLOAT32:
            return scale
        if self.scale_format in NARROW:
            return round_to(self.scale_format, scale)
        return _scale_codes(self.scale_format).round(scale, "nearest_even", None).level

    def _power_of_two(self, half_range: Lanes, ideal: Lanes, tensor_scale: Lanes | None) -> Lanes:
        """The scale rules of the MX formats."""
        top_exponent = math.frexp(reach(self.format))[1] - 1
        target, factor = (
            (ideal, 1.0) if self.scale_rule == "rceil" else (half_range, 2.0**-top_exponent)
        )
        # Rounding by bits needs a normal number with room above it.
        lift = where(target < 1.0, constant(2.0**32, target.dtype), 2.0**-32)
        target *= lift
        if tensor_scale is not None:
            target /= tensor_scale.to(target.dtype)
        ulps_in_binade = 1 << np.finfo(target.dtype).nmant
        precision = self.format.mantissa_bits if isinstance(self.format, Float) else top_exponent
        carry = {"floor": 0, "even": ulps_in_binade >> max(precision, 0) + 1}
        bits = target.bits + carry.get(self.scale_rule, ulps_in_binade - 1)
        power = (bits & -ulps_in_binade).view(target.dtype)
        return clamp(power * factor * (1.0 / lift), self.min_scale, 2.0**127).to(FLOAT32)

    def _zero_point(self, lo: Lanes, scale: Lanes) -> Lanes:
        format = self.format
        if self.mapping == "float":
            zero = -(lo / scale) if format.min == 0 else format.min - lo / scale
            return clamp(zero, -_FLOAT32_MAX, _FLOAT32_MAX)
        if self.mapping == "affine" and isinstance(format, Int):
            steps = rint(lo / scale).to(IntCodes(format).exact_dtype(lo.dtype))
            return clamp(format.min - steps, format.min, format.max).to(zero_point_dtype(format))
        return constant(middle(format), zero_point_dtype(format))


def zero_point_dtype(format: Format) -> np.dtype:
    return np.dtype(np.int64 if isinstance(format, Int) and format.max >= 2**31 else np.int32)


def _scale_codes(scale_format: np.dtype) -> FloatCodes:
    format = as_format(scale_format)
    assert isinstance(format, Float)
    return FloatCodes(format)


@static
class ChooseTensorScale(Step):
    """Maps the tensor's largest magnitude to the largest code times the largest block scale."""

    divisor: float
    smallest: float

    def apply(self, site: Site, *statistics: Lanes) -> tuple[Lanes]:
        magnitude = to_float(statistics[0])
        if len(statistics) == 2:
            magnitude = maximum(magnitude, to_float(statistics[1]))
        return (clamp(magnitude / self.divisor, self.smallest, _FLOAT32_MAX),)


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


@static
class WholeScale(Step):
    """The product of a block's scale and the tensor scale, which is the only param."""

    def apply(self, site: Site, block_scale: Lanes) -> tuple[Lanes]:
        return (site.params[0] * block_scale,)
