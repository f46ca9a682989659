"""The rounding modes, and the noise for the stochastic one."""

import hashlib
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbquant._base import checks
from nbquant._base.dtypes import INT32, UINT32
from nbquant._base.typing import Integer
from nbquant._lanes import Lanes, ceil, copysign, floor, rint, trunc, where


class Rounded(NamedTuple):
    """A number rounded to a format. The compiler drops the fields that a kernel does not use."""

    code: Lanes
    #: The number that the code stands for.
    level: Lanes
    #: False where the number was clamped or is NaN.
    inside: Lanes


class Gaps(NamedTuple):
    """The intervals between a codebook's neighbouring entries."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def middle(self) -> np.ndarray:
        return self.lower / 2 + self.upper / 2

    @property
    def before_middle(self) -> np.ndarray:
        return np.nextafter(self.middle, self.lower)

    @property
    def before_upper(self) -> np.ndarray:
        return np.nextafter(self.upper, self.lower)


class Rounding(NamedTuple):
    """All that the formats need to know of a mode. No field has a default, so none is forgotten."""

    #: Rounds to a whole number, given noise in [0, 1). Infinities and NaN pass through.
    whole: Callable[[Lanes, Any], Lanes]
    #: The largest number in each gap that goes to its lower end. None if the noise decides.
    thresholds: Callable[[Gaps], np.ndarray] | None
    #: The open interval whose numbers always go toward zero, and so cannot overflow a float format.
    inward: tuple[float, float]


_NOWHERE = (0, 0)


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


ROUNDINGS: dict[str, Rounding] = {
    "nearest_even": Rounding(lambda x, noise: rint(x), lambda gap: gap.middle, _NOWHERE),
    "nearest_away": Rounding(
        _nearest_away, lambda gap: np.where(gap.middle < 0, gap.middle, gap.before_middle), _NOWHERE
    ),
    "nearest_up": Rounding(_nearest_up, lambda gap: gap.before_middle, _NOWHERE),
    "toward_zero": Rounding(
        lambda x, noise: trunc(x),
        lambda gap: np.where(gap.middle < 0, gap.lower, gap.before_upper),
        (-math.inf, math.inf),
    ),
    "floor": Rounding(lambda x, noise: floor(x), lambda gap: gap.before_upper, (0, math.inf)),
    "ceil": Rounding(lambda x, noise: ceil(x), lambda gap: gap.lower, (-math.inf, 0)),
    "stochastic": Rounding(_stochastic, None, _NOWHERE),
}


def checked_seed(seed: Any) -> int:
    return checks.integer("seed", seed, 0, 2**64 - 1)


def noise_key(seed: Integer | None) -> int:
    """Spreads a seed over 64 bits, so that neighbouring seeds give unrelated noise."""
    if seed is None:
        return secrets.randbits(63)
    data = checked_seed(seed).to_bytes(8, "little")
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def uniform_noise(key: Lanes, index: Lanes, dtype: np.dtype) -> Lanes:
    """A multiple of 2**-24 in [0, 1), hashed from a 64-bit key and a 64-bit index."""
    state = (index.to(UINT32) + key.to(UINT32)) * 0x9E3779B1
    state = (state ^ state >> 16) * 0x21F0AAAD
    state = state ^ ((index >> 32).to(UINT32) * 0x85EBCA6B + (key >> 32).to(UINT32))
    state = (state ^ state >> 15) * 0x735A2D97
    state = (state ^ state >> 15) * 0xC2B2AE35
    return (state >> 8).to(INT32).to(dtype) * 2.0**-24
