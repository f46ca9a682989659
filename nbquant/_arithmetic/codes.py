"""Rounding to integers and floats, and reading their codes back."""

import math
from typing import Any, Self

import numpy as np

from nbquant._arithmetic import division
from nbquant._arithmetic.rounding import ROUNDINGS, Rounded
from nbquant._base.dtypes import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT32,
    signed,
    unsigned,
)
from nbquant._base.formats import Float, Int
from nbquant._lanes import (
    Lanes,
    clamp,
    constant,
    copysign,
    current_emitter,
    isfinite,
    isnan,
    maximum,
    minimum,
    saturate,
    shrink,
    where,
)
from nbquant._lanes.halves import narrowed

#: Adding this to a small float32 rounds it to a whole number.
_WHOLE_IN_LOW_BITS = 1.5 * 2**23
_ITS_BITS = 0x4B400000


def is_wide(format: Int) -> bool:
    """Whether float32 is too short for its codes, or for their differences."""
    return max(-format.min, format.max) >= 2**23


class IntCodes:
    """The integers from `lowest` to `highest`, two int64 scalars, as codes of `dtype`."""

    ignores_extremes = True

    def __init__(self, dtype: np.dtype, is_wide: bool, lowest: Lanes, highest: Lanes) -> None:
        self.dtype = dtype
        self._is_wide = is_wide
        self._ends = [end if is_wide else end.to(INT32) for end in (lowest, highest)]

    @classmethod
    def of(cls, format: Int) -> Self:
        ends = (constant(end, INT64) for end in (format.min, format.max))
        return cls(format.dtype, is_wide(format), *ends)

    def exact_dtype(self, dtype: np.dtype) -> np.dtype:
        """A dtype, `dtype` if possible, that holds all codes and their differences."""
        return FLOAT64 if self._is_wide else dtype

    def round(self, x: Lanes, rounding: str, noise: Any, offset: Lanes | None = None) -> Rounded:
        """`offset` is a whole number to add after rounding."""
        exact = self.exact_dtype(x.dtype)
        whole = ROUNDINGS[rounding].whole(x, noise).to(exact)
        if offset is not None:
            whole += offset.to(exact)
        level = clamp(whole, *(end.to(exact) for end in self._ends))
        # Adding zero turns -0 into +0, which is what the integer code reads back as.
        rounded = Rounded(level.to(self.dtype), level + 0.0, level == whole)
        if self.rounds_by_adding(x, rounding, offset):
            offset = constant(0, INT32) if offset is None else offset
            bits = (maximum(x, self._bounds(offset)[0]) + _WHOLE_IN_LOW_BITS).view(INT32)
            # The bits rise with the number, and NEON compares integers in half the instructions.
            code = minimum(bits + (offset - _ITS_BITS), self._ends[1])
            return rounded._replace(code=shrink(code, self.dtype))
        return rounded

    def rounds_by_adding(self, x: Lanes, rounding: str, offset: Lanes | None) -> bool:
        """Whether a clamp and a sum give the same result, in fewer instructions."""
        is_small = x.dtype == FLOAT32 and self.dtype.itemsize <= 2
        return rounding == "nearest_even" and is_small and (offset is None or offset.dtype == INT32)

    def nearest_steps(self, x: Lanes, offset: Lanes | None) -> Lanes:
        """`level - offset`, except that NaN stays. Needs `rounds_by_adding`."""
        lowest, highest = self._bounds(constant(0, INT32) if offset is None else offset)
        return minimum(highest, maximum(lowest, x)) + _WHOLE_IN_LOW_BITS - _WHOLE_IN_LOW_BITS

    def _bounds(self, offset: Lanes) -> list[Lanes]:
        return [(end - offset).to(FLOAT32) for end in self._ends]

    def decode(self, code: Lanes, dtype: np.dtype) -> Lanes:
        return code.to(self.exact_dtype(dtype))


def _fits_float32(format: Float) -> bool:
    """Whether the step between any two neighbours, and its reciprocal, are normal numbers."""
    return 2.0**-120 < format.smallest_subnormal <= 1 and format.max < 2.0**100


def _ignores_extremes(format: Float) -> bool:
    return format.smallest_subnormal > 4 * division.SMALLEST and 4 * format.max < division.LARGEST


def is_moderate(format: Float) -> bool:
    """Whether its range is far enough inside float32's for the usual arithmetic."""
    return _fits_float32(format) and _ignores_extremes(format)


class FloatCodes:
    """`shift` multiplies all the values of the format by `2**shift`. Both ranges are moderate."""

    def __init__(self, format: Float, saturate: bool = True, shift: Lanes | None = None) -> None:
        self.format = format
        self.saturate = saturate
        self.ignores_extremes = _ignores_extremes(format)
        self._is_shifted = shift is not None
        self._shift = constant(0, INT32) if shift is None else shift.to(INT32)
        self.sign_bit = 1 << format.bits - 1
        self.nan_code = {
            "ieee": format.max_code + 1 + (1 << format.mantissa_bits) // 2,
            "fn": format.max_code + 1,
            "fnuz": self.sign_bit,
        }.get(format.specials, format.max_code)

    def _shifted(self, value: float, dtype: np.dtype) -> Lanes:
        if not self._is_shifted:
            return constant(value, dtype)
        return (constant(value, FLOAT32).view(INT32) + (self._shift << 23)).view(FLOAT32).to(dtype)

    def round(self, x: Lanes, rounding: str, noise: Any, sign: Lanes | None = None) -> Rounded:
        """`sign` has the sign of `x`, except that it decides that of a NaN."""
        format, fits = self.format, _fits_float32(self.format)
        code, magnitude = self._round_magnitude(x if fits else x.to(FLOAT64), rounding, noise)
        largest = self._shifted(format.max, magnitude.dtype)
        inside = magnitude <= largest
        invalid = isnan(x)
        is_nearest = rounding == "nearest_even" and x.dtype == FLOAT32
        if is_nearest and fits and format.mantissa_bits:
            code, level = self._nearest_magnitude(x)
        else:
            code = where(invalid, self.nan_code, minimum(code, format.max_code))
            level = minimum(magnitude, largest).to(x.dtype)
        if not self.saturate:
            overflows = ~inside & ~invalid & self._rounds_outward(x, rounding)
            code = where(overflows, format.max_code + 1, code)
            level = where(overflows, math.inf if format.has_infinity else math.nan, level)
        if format.has_nan:
            sign, level = x if sign is None else sign, where(invalid, math.nan, level)
        else:
            sign, level = where(invalid, -1.0, x), where(invalid, largest.to(x.dtype), level)
        if format.specials == "fnuz":
            sign = where(code == 0, 0.0, sign)
        code = self._signed(code, sign)
        converts = is_nearest and self.saturate and not self._is_shifted
        if converts and format.dtype.name in current_emitter().small_floats:
            nan = self._signed(constant(self.nan_code, INT32), sign)
            code = where(invalid, nan, narrowed(format.dtype, x, lambda x: code))
        return Rounded(code, copysign(level, sign), inside & ~invalid)

    def _signed(self, code: Lanes, sign: Lanes) -> Lanes:
        if self.format.bits <= 8 and sign.dtype == FLOAT32 and current_emitter().saturates:
            # Saturation keeps a sign, so that four vectors get theirs at once.
            is_negative = saturate(sign.view(INT32), INT8) < 0
            return shrink(code, UINT8) | where(is_negative, constant(self.sign_bit, UINT8), 0)
        shifted = sign.bits >> (8 * sign.dtype.itemsize - self.format.bits)
        return (code | shifted.to(INT32) & self.sign_bit).to(unsigned(self.format.dtype))

    def _round_magnitude(self, x: Lanes, rounding: str, noise: Any) -> tuple[Lanes, Lanes]:
        """The code and value of `abs(round(x))`, as if the exponent had one more value."""
        mantissa_bits = self.format.mantissa_bits
        shift, bias = np.finfo(x.dtype).nmant, np.finfo(x.dtype).maxexp - 1
        binades = max(math.frexp(self.format.max)[1] + self.format.bias - 1, 0)
        lowest = self._shift.to(signed(x.dtype)) + (bias + 1 - self.format.bias)
        exponent = clamp(abs(x).view(signed(x.dtype)) >> shift, lowest, lowest + binades)
        step = ((exponent - mantissa_bits) << shift).view(x.dtype)
        steps = x * ((2 * bias + mantissa_bits - exponent) << shift).view(x.dtype)
        binade = (exponent - lowest).to(INT32)
        if mantissa_bits == 0 and rounding == "nearest_even":
            # Without a mantissa, it is the exponent that must come out even.
            odd = (binade & 1).to(x.dtype)
            whole = ROUNDINGS[rounding].whole(abs(steps) - odd, noise) + odd
        else:
            whole = abs(ROUNDINGS[rounding].whole(steps, noise))
        whole = minimum(whole, 2 << mantissa_bits)
        return (binade << mantissa_bits) + whole.to(INT32), whole * step

    def _nearest_magnitude(self, x: Lanes) -> tuple[Lanes, Lanes]:
        """The saturated code and value in fewer instructions. NaN gets its code, and any value.

        Adding a power of two whose last place is the format's step rounds into the low bits.
        """
        format, dropped = self.format, 23 - self.format.mantissa_bits
        lowest = self._shift + (128 - format.bias) << 23
        # NaN passes the first limit. The second is what its code would be worth as a number.
        clamped = minimum(self._shifted(format.max, FLOAT32), abs(x))
        bits = minimum(clamped.view(INT32), lowest + ((self.nan_code << dropped) - (1 << 23)))
        exponent = maximum(bits & 0x7F800000, lowest)
        power = (exponent + (dropped << 23)).view(FLOAT32)
        total = bits.view(FLOAT32) + power
        steps = total.view(INT32) - power.view(INT32)
        return steps + (exponent >> dropped) - (lowest >> dropped), total - power

    @staticmethod
    def _rounds_outward(x: Lanes, rounding: str) -> Lanes:
        """As in IEEE 754, a finite number that is rounded toward zero cannot overflow."""
        lowest, highest = ROUNDINGS[rounding].inward
        return ~(isfinite(x) & (x > lowest) & (x < highest))

    def decode(self, code: Lanes, dtype: np.dtype) -> Lanes:
        format = self.format
        code = code.to(INT32)
        magnitude = code & (self.sign_bit - 1)
        normal = (magnitude << 23 - format.mantissa_bits) + (
            self._shift + (127 - format.bias) << 23
        )
        subnormal = magnitude.to(FLOAT32) * self._shifted(format.smallest_subnormal, FLOAT32)
        level = where(magnitude < 1 << format.mantissa_bits, subnormal, normal.view(FLOAT32))
        if format.specials == "fnuz":
            level = where(code == self.nan_code, math.nan, level)
        elif format.has_nan:
            level = where(magnitude > format.max_code, math.nan, level)
        if format.has_infinity:
            level = where(magnitude == format.max_code + 1, math.inf, level)
        sign = (code.to(UINT32) << 32 - format.bits).view(FLOAT32)
        return copysign(level, sign).to(dtype)
