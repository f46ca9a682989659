"""How far quantized values are from the originals."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

#: Small enough for a chunk's temporaries to stay in cache.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Distortion:
    """Sums of squares, so that those of parts add up to that of the whole."""

    signal: float = 0.0
    noise: float = 0.0
    max_error: float = 0.0

    def __add__(self, other: Distortion) -> Distortion:
        largest = max(self.max_error, other.max_error)
        return Distortion(self.signal + other.signal, self.noise + other.noise, largest)

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio in decibels, which is infinite if nothing changed."""
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def distortion(original: np.ndarray, restored: np.ndarray) -> Distortion:
    """`restored` is float32 or float64. If `original` is not finite, neither is the signal."""
    x, y = original.reshape(-1), restored.reshape(-1)
    total = Distortion()
    with np.errstate(all="ignore"):
        for start in range(0, x.size, _CHUNK):
            chunks = x[start : start + _CHUNK], y[start : start + _CHUNK]
            part = _measure(*chunks, y.dtype)
            squares_fit = part.noise > 1e-25 and part.signal + part.noise < 1e35
            total += part if squares_fit else _measure(*chunks, np.dtype(np.float64))
    return total


def _measure(original: np.ndarray, restored: np.ndarray, dtype: np.dtype) -> Distortion:
    work = original.astype(dtype)
    signal = float(work.dot(work))
    work -= restored
    return Distortion(signal, float(work.dot(work)), float(max(work.max(), -work.min())))
