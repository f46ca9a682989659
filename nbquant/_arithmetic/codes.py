"""Rounding to each kind of format, and reading its codes back."""

import math
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.rounding import ROUNDINGS, Gaps
from nbquant._dtypes import FLOAT32, FLOAT64, INT32, UINT32, signed
from nbquant._formats import Codebook, Float, Format, Int
from nbquant._lanes import (
    Lanes,
    clamp,
    constant,
    copysign,
    current_emitter,
    isfinite,
    isnan,
    lookup,
    maximum,
    minimum,
    where,
)
from nbquant._lanes.halves import narrowed

#: Adding this to a small float32 rounds it to a whole number.
_WHOLE_IN_LOW_BITS = 1.5 * 2**23


class Rounded(NamedTuple):
    """A number rounded to a format. The compiler drops the fields that a kernel does not use."""

    code: Lanes
    #: The number that the code stands for.
    level: Lanes
    #: False where the number was clamped or is NaN.
    inside: Lanes


class IntCodes:
    def __init__(self, format: Int) -> None:
        self.format = format

    def exact_dtype(self, dtype: np.dtype) -> np.dtype:
        """A dtype, `dtype` if possible, that holds all codes and their differences."""
        return FLOAT64 if max(-self.format.min, self.format.max) >= 2**23 else dtype

    def round(self, x: Lanes, rounding: str, noise: Any, offset: Lanes | None = None) -> Rounded:
        """`offset` is a whole number to add after rounding."""
        exact = self.exact_dtype(x.dtype)
        whole = ROUNDINGS[rounding].whole(x, noise).to(exact)
        if offset is not None:
            whole += offset.to(exact)
        level = clamp(whole, self.format.min, self.format.max)
        # Adding zero turns -0 into +0, which is what the integer code reads back as.
        rounded = Rounded(level.to(self.format.dtype), level + 0.0, level == whole)
        if self.rounds_by_adding(x, rounding, offset):
            offset = constant(0, INT32) if offset is None else offset
            code = (clamp(x, *self._bounds(offset)) + _WHOLE_IN_LOW_BITS).view(INT32) + offset
            return rounded._replace(code=code.to(self.format.dtype))
        return rounded

    def rounds_by_adding(self, x: Lanes, rounding: str, offset: Lanes | None) -> bool:
        """Whether a clamp and a sum give the same result, in fewer instructions."""
        is_small = x.dtype == self.exact_dtype(x.dtype) == FLOAT32 and self.format.bits <= 16
        return rounding == "nearest_even" and is_small and (offset is None or offset.dtype == INT32)

    def nearest_steps(self, x: Lanes, offset: Lanes | None) -> Lanes:
        """`level - offset`, except that NaN stays. Needs `rounds_by_adding`."""
        lowest, highest = self._bounds(constant(0, INT32) if offset is None else offset)
        return minimum(highest, maximum(lowest, x)) + _WHOLE_IN_LOW_BITS - _WHOLE_IN_LOW_BITS

    def _bounds(self, offset: Lanes) -> list[Lanes]:
        return [(end - offset).to(FLOAT32) for end in (self.format.min, self.format.max)]

    def decode(self, code: Lanes, dtype: np.dtype) -> Lanes:
        return code.to(self.exact_dtype(dtype))


class FloatCodes:
    def __init__(self, format: Float, saturate: bool = True) -> None:
        self.format = format
        self.saturate = saturate
        self.sign_bit = 1 << format.bits - 1
        self.nan_code = {
            "ieee": format.max_code + 1 + (1 << format.mantissa_bits) // 2,
            "fn": format.max_code + 1,
            "fnuz": self.sign_bit,
        }.get(format.specials, format.max_code)

    def round(self, x: Lanes, rounding: str, noise: Any, nan_sign: Lanes | None = None) -> Rounded:
        """A NaN takes its sign from `nan_sign`: GPU arithmetic does not keep the sign of `x`."""
        format = self.format
        # The step between neighbours, and its reciprocal, must be normal numbers.
        fits = 2.0**-120 < format.smallest_subnormal <= 1 and format.max < 2.0**100
        code, magnitude = self._round_magnitude(x if fits else x.to(FLOAT64), rounding, noise)
        inside = magnitude <= format.max
        if rounding == "nearest_even" and fits and format.mantissa_bits and x.dtype == FLOAT32:
            code, level = self._nearest_magnitude(x)
        else:
            code, level = minimum(code, format.max_code), minimum(magnitude, format.max).to(x.dtype)
        invalid = isnan(x)
        if not self.saturate:
            overflows = ~inside & self._rounds_outward(x, rounding)
            code = where(overflows, format.max_code + 1, code)
            level = where(overflows, math.inf if format.has_infinity else math.nan, level)
        if format.has_nan:
            sign = x if nan_sign is None else where(invalid, nan_sign, x)
            code, level = where(invalid, self.nan_code, code), where(invalid, math.nan, level)
        else:
            sign = where(invalid, -1.0, x)
            code, level = where(invalid, format.max_code, code), where(invalid, format.max, level)
        if format.specials == "fnuz":
            sign = where(code == 0, 0.0, sign)
        sign_bit = (sign.bits >> (8 * sign.dtype.itemsize - format.bits)).to(INT32) & self.sign_bit
        code |= sign_bit
        converts = rounding == "nearest_even" and self.saturate and x.dtype == FLOAT32
        if converts and format.dtype.name in current_emitter().small_floats:
            converted = narrowed(format.dtype, x, lambda x: code).to(INT32)
            code = where(invalid, sign_bit | self.nan_code, converted)
        return Rounded(code, copysign(level, sign), inside & ~invalid)

    def _round_magnitude(self, x: Lanes, rounding: str, noise: Any) -> tuple[Lanes, Lanes]:
        """The code and value of `abs(round(x))`, as if the exponent had one more value."""
        mantissa_bits = self.format.mantissa_bits
        shift, bias = np.finfo(x.dtype).nmant, np.finfo(x.dtype).maxexp - 1
        lowest = bias + 1 - self.format.bias
        highest = max(bias + math.frexp(self.format.max)[1], lowest)
        exponent = clamp(abs(x).view(signed(x.dtype)) >> shift, lowest, highest)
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
        """The saturated code and value in fewer instructions.

        Adding a power of two whose last place is the format's step rounds into the low bits.
        """
        dropped = 23 - self.format.mantissa_bits
        lowest = 128 - self.format.bias << 23
        magnitude = minimum(abs(x), self.format.max)
        exponent = maximum(magnitude.view(INT32) & 0x7F800000, lowest)
        power = (exponent + (dropped << 23)).view(FLOAT32)
        total = magnitude + power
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
        normal = (magnitude << 23 - format.mantissa_bits) + ((127 - format.bias) << 23)
        subnormal = magnitude.to(FLOAT32) * format.smallest_subnormal
        level = where(magnitude < 1 << format.mantissa_bits, subnormal, normal.view(FLOAT32))
        if format.specials == "fnuz":
            level = where(code == self.nan_code, math.nan, level)
        elif format.has_nan:
            level = where(magnitude > format.max_code, math.nan, level)
        if format.has_infinity:
            level = where(magnitude == format.max_code + 1, math.inf, level)
        sign = (code.to(UINT32) << 32 - format.bits).view(FLOAT32)
        return copysign(level, sign).to(dtype)


class CodebookCodes:
    """Entries have no parity, so `nearest_even` sends a tie to the lower one, as NF4 does.

    A number is inside if it would round to an entry even were the table to go on at each end, at
    its last spacing.
    """

    def __init__(self, format: Codebook) -> None:
        self.values = format.values

    def round(self, x: Lanes, rounding: str, noise: Any) -> Rounded:
        with np.errstate(over="ignore"):
            table = np.array(self.values, x.dtype)
            table = np.hstack([2 * table[0] - table[1], table, 2 * table[-1] - table[-2]])
        thresholds = ROUNDINGS[rounding].thresholds
        if thresholds is None:
            below = _count_below(table[1:-1].tolist(), x)
            lower = lookup(table[:-1].tolist(), below, x.dtype)
            upper = lookup(table[1:].tolist(), below, x.dtype)
            place = where((x - lower) / (upper - lower) > noise, below, below - 1)
            code = clamp(place, 0, len(self.values) - 1)
            inside = code == place
        else:
            gaps = Gaps(table[:-1], table[1:])
            limits = np.clip(thresholds(gaps), gaps.lower, gaps.before_upper)
            first, *between, last = limits.tolist()
            code = _count_below(between, x)
            inside = (x > first) & (x <= last)
        return Rounded(code, lookup(self.values, code, x.dtype), inside)

    def decode(self, code: Lanes, dtype: np.dtype) -> Lanes:
        """An index beyond the table reads as NaN."""
        index = minimum(code.to(UINT32), len(self.values) - 1)
        level = lookup(self.values, index.to(INT32), dtype)
        return where(index == code.to(UINT32), level, math.nan)


def _count_below(thresholds: list[float], x: Lanes) -> Lanes:
    """How many of the sorted `thresholds` are below `x`, by binary search. None is below NaN."""
    levels = len(thresholds).bit_length()
    padded = thresholds + [math.inf] * ((1 << levels) - len(thresholds))
    count = constant(0, INT32)
    for level in reversed(range(levels)):
        half = 1 << level
        candidates = padded[half - 1 :: 2 * half]
        count = where(x > lookup(candidates, count, x.dtype), 2 * count + 1, 2 * count)
    return count


def codes_of(format: Format, saturate: bool = True) -> IntCodes | FloatCodes | CodebookCodes:
    if isinstance(format, Float):
        return FloatCodes(format, saturate)
    return IntCodes(format) if isinstance(format, Int) else CodebookCodes(format)
