"""GGUF's blocks of 32 values: a header, then any fifth bits, then the codes.

Codes are computed with the scale before it is rounded to float16, as ggml does.
"""

import math
from collections.abc import Callable

import numpy as np

from nbquant._arithmetic.codebooks import CodebookCodes
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._arithmetic.statistics import LargestMagnitude, to_float
from nbquant._arithmetic.step import Site, Step, Total
from nbquant._base.dtypes import FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, UINT32
from nbquant._base.formats import Codebook
from nbquant._lanes import Buffer, Lanes, Table, clamp, constant, isfinite, maximum, static, where
from nbquant._lanes.halves import round_to
from nbquant._layouts.bits import load_bits, store_bits
from nbquant._layouts.layout import Choice, Layout

_HALF = 16


def _choice(scale: Lanes, *minimum: Lanes) -> Choice:
    fields = tuple(round_to(FLOAT16, field) for field in (scale, *minimum))
    inverse = where(scale == 0, 0.0, 1 / scale)
    return Choice(fields, (inverse, *minimum), isfinite(fields[0]) & isfinite(fields[-1]))


@static
class Q8(Layout):
    block = 32
    header = (FLOAT16,)
    statistic = LargestMagnitude(FLOAT32, False)

    def choose(self, magnitude: Lanes) -> Choice:
        return _choice(to_float(magnitude) / 127)

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        return ROUNDINGS["nearest_away"].whole(clamp(x * inverse, -127, 127), None).to(INT32)

    def value(self, code: Lanes, scale: Lanes) -> Lanes:
        return code.view(INT8).to(FLOAT32) * scale


class _Nibbles(Layout):
    """Byte `j` holds the low four bits of value `j`, and above them those of value `j + 16`."""

    block = 32

    @property
    def _first_nibble(self) -> int:
        return 4 * (self.bits - 4)

    def positions(self, length: Lanes) -> Lanes:
        return constant(_HALF, INT64)

    def store_codes(
        self, codes: Buffer, at: Lanes, code_at: Callable[[Lanes], Lanes], count: Lanes | None
    ) -> None:
        low, high = code_at(at), code_at(at + _HALF)
        codes.store(at + self._first_nibble, low & 15 | high << 4, count)
        if self.bits == 5:
            store_bits(codes, at, low >> 4, 1, count)
            store_bits(codes, at + _HALF, high >> 4, 1, count)

    def load_codes(
        self, codes: Buffer, at: Lanes, width: int, count: Lanes | None
    ) -> list[tuple[Lanes, Lanes]]:
        nibbles = codes.load(at + self._first_nibble, width, count)
        runs = [(at, nibbles & 15), (at + _HALF, nibbles >> 4)]
        if self.bits == 5:
            return [(i, low | load_bits(codes, i, width, 1, count) << 4) for i, low in runs]
        return runs


@static
class FirstPeak(Step):
    """A key for the first value of the largest magnitude: its magnitude, place and sign."""

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "max"),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        place_and_sign = ~site.position.to(UINT32) << 1 | x.bits >> 31
        return (abs(x).bits.to(INT64) << 32 | place_and_sign.to(INT64),)


@static
class Centered(_Nibbles):
    """`q4_0` and `q5_0`: the value of the largest magnitude gets code 0, whatever its sign."""

    header = (FLOAT16,)
    statistic = FirstPeak()

    def choose(self, key: Lanes) -> Choice:
        peak = ((key >> 32).to(UINT32) | key.to(UINT32) << 31).view(FLOAT32)
        return _choice(peak / -(1 << self.bits - 1))

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        return clamp(x * inverse + ((1 << self.bits - 1) + 0.5), 0, (1 << self.bits) - 1).to(INT32)

    def value(self, code: Lanes, scale: Lanes) -> Lanes:
        return (code.to(FLOAT32) - (1 << self.bits - 1)) * scale


@static
class Offset(_Nibbles):
    """`q4_1` and `q5_1`: a scale and a minimum."""

    header = (FLOAT16, FLOAT16)

    def choose(self, lo: Lanes, hi: Lanes) -> Choice:
        return _choice((to_float(hi) - to_float(lo)) / ((1 << self.bits) - 1), to_float(lo))

    def code(self, x: Lanes, inverse: Lanes, lo: Lanes) -> Lanes:
        return clamp((x - lo) * inverse + 0.5, 0, (1 << self.bits) - 1).to(INT32)

    def value(self, code: Lanes, scale: Lanes, lo: Lanes) -> Lanes:
        return code.to(FLOAT32) * scale + lo


_E2M1 = Codebook([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@static
class Mxfp4(_Nibbles):
    """Unlike the MX standard, it rounds ties toward zero and has no -0 and no NaN."""

    header = (UINT8,)
    statistic = LargestMagnitude(FLOAT32, False)

    def choose(self, magnitude: Lanes) -> Choice:
        exponent = maximum(_floor_of_rounded_log2(magnitude) + 125, 0)
        inverse = (254 - exponent << 23).view(FLOAT32)
        return Choice((exponent,), (inverse,), isfinite(to_float(magnitude)))

    def code(self, x: Lanes, inverse: Lanes) -> Lanes:
        code = CodebookCodes(_E2M1.bits, _E2M1).round(abs(x) * inverse, "nearest_even", None).code
        return where((x < 0) & (code != 0), code + 8, code)

    def value(self, code: Lanes, exponent: Lanes) -> Lanes:
        # Doubled values and a halved scale keep the largest exponent finite.
        doubled = [int(2 * sign * value) for sign in (1, -1) for value in _E2M1.values]
        exponent = exponent.to(INT32)
        subnormal = where(exponent == 0, constant(1 << 21, INT32), 1 << 22)
        half_scale = where(exponent < 2, subnormal, exponent - 1 << 23).view(FLOAT32)
        return Table(np.array(doubled, FLOAT32))[code.to(INT32)] * half_scale


def _floor_of_rounded_log2(bits: Lanes) -> Lanes:
    """`floor(log2(x))` with a float32 logarithm, which rounds up just below a power of two."""
    above = (bits >> 23) - 126
    ulps_below = ((1 << 23) - (bits & (1 << 23) - 1)).to(FLOAT32)
    binade_of_log = ((above.to(FLOAT32) - 0.5).bits & 0x7F800000).view(FLOAT32)
    return where(ulps_below < binade_of_log * math.log(2), above, above - 1)
