"""GGUF's blocks of 32 values, and their reference encoders.

Codes are computed with the scale before it is rounded to float16, as ggml does.
"""

import functools
import math
import operator

import numpy as np

from nbquant._arithmetic.codebooks import CodebookCodes
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._arithmetic.statistics import LargestMagnitude, to_float
from nbquant._arithmetic.step import Site, Step, Total
from nbquant._base.dtypes import FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, UINT32
from nbquant._base.formats import Codebook
from nbquant._lanes import Lanes, Table, clamp, constant, isfinite, maximum, shrink, static, where
from nbquant._lanes.halves import round_to
from nbquant._layouts.encoders import Choice, OnePass
from nbquant._layouts.layout import Header
from nbquant._layouts.levels import Graded, Levels, Signed, Uneven, centered, from_zero
from nbquant._layouts.record import Codes, Record

_NIBBLES = Codes(4, run=16)
_CODES = {4: {"low": _NIBBLES}, 5: {"high": Codes(1, shift=4), "low": _NIBBLES}}
#: LLVM would take two instructions to clamp at +0.
_LOWEST = -0.0
_E2M1 = Codebook([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@static
class Q8(Graded):
    block = 32
    levels = Signed(-127, 127)

    @property
    def record(self) -> Record:
        return {"scale": FLOAT16, "codes": Codes(8)}


@static
class Centered(Graded):
    """`q4_0` and `q5_0`."""

    bits: int
    block = 32

    @property
    def record(self) -> Record:
        return {"scale": FLOAT16, **_CODES[self.bits]}

    @property
    def levels(self) -> Levels:
        return centered(self.bits)


@static
class Offset(Graded):
    """`q4_1` and `q5_1`."""

    bits: int
    block = 32
    has_minimum = True

    @property
    def record(self) -> Record:
        return {"scale": FLOAT16, "minimum": FLOAT16, **_CODES[self.bits]}

    @property
    def levels(self) -> Levels:
        return from_zero(self.bits)


@static
class Iq4Nl(Graded):
    block = 32
    levels = Uneven()

    @property
    def record(self) -> Record:
        return {"scale": FLOAT16, "codes": _NIBBLES}


@static
class DoubledE2M1(Levels):
    """Unlike in the MX standard, there is no -0, and ties are rounded toward zero."""

    lowest, highest = -12, 12

    def of(self, code: Lanes) -> Lanes:
        doubled = [int(2 * sign * value) for sign in (1, -1) for value in _E2M1.values]
        return Table(np.array(doubled, FLOAT32))[code.to(INT32)]

    def code(self, x: Lanes) -> Lanes:
        return _e2m1_code(x, abs(x) * 0.5).to(INT32)


def _e2m1_code(sign: Lanes, magnitude: Lanes) -> Lanes:
    code = CodebookCodes(_E2M1.bits, _E2M1).round(magnitude, "nearest_even", None).code
    return where((sign < 0) & (code != 0), code + 8, code)


@static
class Mxfp4(Graded):
    """Doubled levels and a halved scale keep the largest exponent finite: it has no NaN."""

    block, levels, is_searchable = 32, DoubledE2M1(), False

    @property
    def record(self) -> Record:
        return {"exponent": UINT8, "codes": _NIBBLES}

    def line(self, header: Header, index: Lanes) -> tuple[Lanes, Lanes]:
        exponent = header.exponent.to(INT32)
        subnormal = where(exponent == 0, constant(1 << 21, INT32), 1 << 22)
        half_scale = where(exponent < 2, subnormal, exponent - 1 << 23).view(FLOAT32)
        return half_scale, constant(0, FLOAT32)


def _choice(scale: Lanes, **others: Lanes) -> Choice:
    header = {name: round_to(FLOAT16, x) for name, x in {"scale": scale, **others}.items()}
    inverse = where(scale == 0, 0.0, 1 / scale)
    valid = functools.reduce(operator.and_, map(isfinite, header.values()))
    return Choice(header, (inverse, *others.values()), valid)


@static
class Q8Encoder(OnePass):
    statistic = LargestMagnitude(FLOAT32, False)

    def choose(self, magnitude: Lanes) -> Choice:
        return _choice(to_float(magnitude) / 127)

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        whole = ROUNDINGS["nearest_away"].whole(clamp(x * inverse, -127, 127), None)
        return shrink(whole.to(INT32), INT8).bits


@static
class FirstPeak(Step):
    """A key for the first value of the largest magnitude: its magnitude, place and sign."""

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "max", 0),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        place_and_sign = ~site.position.to(UINT32) << 1 | x.bits >> 31
        return (abs(x).bits.to(INT64) << 32 | place_and_sign.to(INT64),)


@static
class AnyPeak(Step):
    """`FirstPeak` in 32 bits, without a place. That only matters if both signs reach the peak."""

    @property
    def totals(self) -> tuple[Total, ...]:
        return Total(INT32, "max", -1), Total(UINT32, "max", 0)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, Lanes]:
        return x.view(INT32), x.bits

    def resolve(self, *totals: Lanes) -> tuple[Lanes, ...]:
        # Each magnitude is negative if no value has that sign.
        positive, negative = totals[0], (totals[1] ^ 1 << 31).view(INT32)
        key = maximum(positive, negative).to(INT64) << 32 | (negative > positive).to(INT64)
        return key, positive != negative


@static
class CenteredEncoder(OnePass):
    """The value of the largest magnitude gets code 0, whatever its sign."""

    statistic, guess = FirstPeak(), AnyPeak()

    def choose(self, key: Lanes) -> Choice:
        peak = ((key >> 32).to(UINT32) | key.to(UINT32) << 31).view(FLOAT32)
        return _choice(peak / -(1 << self.layout.code_bits - 1))

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        levels = 1 << self.layout.code_bits
        return clamp(x * inverse + (levels // 2 + 0.5), _LOWEST, levels - 1).to(INT32)


@static
class OffsetEncoder(OnePass):
    def choose(self, lo: Lanes, hi: Lanes) -> Choice:
        steps = (1 << self.layout.code_bits) - 1
        return _choice((to_float(hi) - to_float(lo)) / steps, minimum=to_float(lo))

    def code(self, x: Lanes, inverse: Lanes, lo: Lanes) -> Lanes:
        return clamp((x - lo) * inverse + 0.5, _LOWEST, (1 << self.layout.code_bits) - 1).to(INT32)


@static
class Mxfp4Encoder(OnePass):
    statistic = LargestMagnitude(FLOAT32, False)

    def choose(self, magnitude: Lanes) -> Choice:
        exponent = maximum(_floor_of_rounded_log2(magnitude) + 125, 0)
        inverse = (254 - exponent << 23).view(FLOAT32)
        return Choice({"exponent": exponent}, (inverse,), isfinite(to_float(magnitude)))

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        return _e2m1_code(x, abs(x) * inverse)


def _floor_of_rounded_log2(bits: Lanes) -> Lanes:
    """`floor(log2(x))` with a float32 logarithm, which rounds up just below a power of two."""
    above = (bits >> 23) - 126
    ulps_below = ((1 << 23) - (bits & (1 << 23) - 1)).to(FLOAT32)
    binade_of_log = ((above.to(FLOAT32) - 0.5).bits & 0x7F800000).view(FLOAT32)
    return where(ulps_below < binade_of_log * math.log(2), above, above - 1)
