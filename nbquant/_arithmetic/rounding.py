"""The rounding modes, and the noise for the stochastic one."""

import hashlib
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant import _checks
from nbquant._dtypes import INT32, UINT32
from nbquant._lanes import Lanes, ceil, copysign, floor, rint, trunc, where


def _nearest_away(x: Lanes, noise: Any) -> Lanes:
    # Adding exactly one half would carry the float just below 0.5 up to 1.
    almost_half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
    return trunc(x + copysign(almost_half, x))


def _nearest_up(x: Lanes, noise: Any) -> Lanes:
    below = floor(x)
    return where(x - below >= 0.5, below + 1, below)


def _stochastic(x: Lanes, noise: Lanes) -> Lanes:
    below = floor(x)
    return where(x - below > noise.to(x.dtype), below + 1, below)


#: Each mode rounds to a whole number, given noise in [0, 1). Infinities and NaN pass through.
#: Every format derives its rounding from these.
ROUNDINGS: dict[str, Callable[[Lanes, Any], Lanes]] = {
    "nearest_even": lambda x, noise: rint(x),
    "nearest_away": _nearest_away,
    "nearest_up": _nearest_up,
    "toward_zero": lambda x, noise: trunc(x),
    "floor": lambda x, noise: floor(x),
    "ceil": lambda x, noise: ceil(x),
    "stochastic": _stochastic,
}


def noise_key(seed: int | None) -> int:
    """Spreads a seed over 64 bits, so that neighbouring seeds give unrelated noise."""
    if seed is None:
        return secrets.randbits(63)
    data = _checks.integer("seed", seed, 0, 2**64 - 1).to_bytes(8, "little")
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def uniform_noise(key: Lanes, index: Lanes, dtype: np.dtype) -> Lanes:
    """A multiple of 2**-24 in [0, 1), hashed from a 64-bit key and a 64-bit index."""
    state = (index.to(UINT32) + key.to(UINT32)) * 0x9E3779B1
    state = (state ^ state >> 16) * 0x21F0AAAD
    state = state ^ ((index >> 32).to(UINT32) * 0x85EBCA6B + (key >> 32).to(UINT32))
    state = (state ^ state >> 15) * 0x735A2D97
    state = (state ^ state >> 15) * 0xC2B2AE35
    return (state >> 8).to(INT32).to(dtype) * 2.0**-24
