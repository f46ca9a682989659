"""float16 and bfloat16, which exist only in memory: as uint16 bits, to and from float32."""

import functools
from collections.abc import Callable

import numpy as np

from nbquant._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, unsigned
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.values import Lanes, isnan, minimum, where

_REBIAS = (127 - 15) << 23


def narrowed(dtype: np.dtype, x: Lanes, portable: Callable[[Lanes], Lanes]) -> Lanes:
    """`portable(x)`, or the target's own conversion to `dtype`: see `Emitter.narrow`."""
    bits = unsigned(dtype)
    return Lanes(
        current_emitter().narrow(dtype.name, x.value, lambda: portable(x).to(bits).value), bits
    )


def widen_float16(bits: Lanes) -> Lanes:
    emitter = current_emitter()
    if emitter.converts_half:
        return Lanes(emitter.widen_half(bits.value), FLOAT32)
    bits = bits.to(UINT32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    normal = where(magnitude >= 0x7C00, normal + _REBIAS, normal)
    subnormal = (magnitude.to(FLOAT32) * 2.0**-24).bits
    return (where(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(FLOAT32)


def _narrow_float16(x: Lanes) -> Lanes:
    magnitude = abs(x)
    normal = minimum(_shift_to_nearest_even(magnitude.bits - _REBIAS, 13), 0x7C00)
    # One unit in the last place of 0.5 is the smallest float16, so the sum does the rounding.
    subnormal = (magnitude + 0.5).bits & 0x7FF
    bits = where(isnan(x), 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return bits | (x.bits >> 16) & 0x8000


def widen_bfloat16(bits: Lanes) -> Lanes:
    return (bits.to(UINT32) << 16).view(FLOAT32)


def _narrow_bfloat16(x: Lanes) -> Lanes:
    return where(isnan(x), 0x7FC0, _shift_to_nearest_even(x.bits, 16))


def _shift_to_nearest_even(bits: Lanes, shift: int) -> Lanes:
    return (bits + ((1 << shift - 1) - 1) + ((bits >> shift) & 1)) >> shift


WIDEN = {FLOAT16: widen_float16, BFLOAT16: widen_bfloat16}
NARROW = {
    dtype: functools.partial(narrowed, dtype, portable=portable)
    for dtype, portable in ((FLOAT16, _narrow_float16), (BFLOAT16, _narrow_bfloat16))
}


def round_to(dtype: np.dtype, x: Lanes) -> Lanes:
    """The nearest float16 or bfloat16, as a float32."""
    return WIDEN[dtype](NARROW[dtype](x))
