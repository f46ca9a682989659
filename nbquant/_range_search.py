"""Chooses the part of a histogram to keep. Each method returns the first and last bin of it."""

import functools

import numpy as np

from nbquant._apply import fake_quantize
from nbquant._choose import choose_qparams
from nbquant._formats import Int
from nbquant._scheme import Scheme

METHODS = ("mse", "percentile", "entropy")

#: Each step of PyTorch's search trims one of this many equal shares of the values from a tail.
_TRIM_STEPS = 100_000
#: It takes every 8-bit format to have this many codes, even with `reduce_range`.
_TRIM_LEVELS = 256
#: How many ranges the other searches try.
_CANDIDATES = 128


def search_ranges(
    histograms: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    scheme: Scheme,
    method: str,
    percentile: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The clipped range of each block, whose histogram spans `lo` to `hi`."""
    # PyTorch's search stops at the first rise in error, which with fewer bits is far too early.
    like_pytorch = isinstance(scheme.format, Int) and scheme.format.bits == 8
    clipped_lo, clipped_hi = lo.copy(), hi.copy()
    for block in np.ndindex(lo.shape):
        counts, start, end = histograms[block], lo[block], hi[block]
        if not start < end:
            continue
        if method == "percentile":
            first, last = _central(counts, (100 - percentile) / 200)
        elif method == "mse" and like_pytorch:
            first, last = _trim_tails(counts)
        else:
            first, last = _best_candidate(counts, float(start), float(end), scheme, method)
        with np.errstate(over="ignore", invalid="ignore"):
            width = (end - start) / counts.size
            ends = (start + width * first, start + width * (last + 1))
        if not np.isfinite(ends).all():
            width = float(end) / counts.size - float(start) / counts.size
            ends = (float(start) + width * first, float(end) - width * (counts.size - 1 - last))
        clipped_lo[block], clipped_hi[block] = ends
    return clipped_lo, clipped_hi


def _central(counts: np.ndarray, tail: float) -> tuple[int, int]:
    """The bins that remain when at most `tail` of the values is dropped at each end."""
    allowed = round(tail * counts.sum(), 6)
    first = int(np.searchsorted(np.cumsum(counts), allowed, "right"))
    return first, counts.size - 1 - int(np.searchsorted(np.cumsum(counts[::-1]), allowed, "right"))


def _trim_tails(counts: np.ndarray) -> tuple[int, int]:
    """Trims whichever tail gives up more bins for the next step, until the error grows."""
    # Quantiles often fall exactly on a count, and PyTorch settles that in float32.
    cumulative = np.cumsum(counts).astype(np.float32)
    lowers, uppers = ((shares * float(cumulative[-1])).astype(np.float32) for shares in _shares())
    first, last, least = 0, counts.size - 1, np.inf
    low, high = 0, _TRIM_STEPS - 1
    while low <= high and first < last:
        next_first = min(max(int(cumulative.searchsorted(lowers[low], "left")), first), last)
        next_last = max(min(int(cumulative.searchsorted(uppers[high], "right")) - 1, last), first)
        if (next_first, next_last) == (first, last):
            # Skips the steps that would move nothing.
            high = int(uppers.searchsorted(cumulative[last], "left")) - 1
            continue
        if next_first - first > last - next_last:
            candidate, low = (next_first, last), low + 1
        else:
            candidate, high = (first, next_last), high - 1
        error = _uniform_error(counts, *candidate)
        if error > least:
            break
        (first, last), least = candidate, error
    return first, last


@functools.cache
def _shares() -> tuple[np.ndarray, np.ndarray]:
    """The quantiles that each tail can pass, both rising, summed step by step as PyTorch does."""
    steps = np.full(_TRIM_STEPS, 1 / _TRIM_STEPS)
    return np.cumsum(steps), np.subtract.accumulate(np.append(1.0, steps))[:0:-1].copy()


def _uniform_error(counts: np.ndarray, first: int, last: int) -> float:
    """The squared error of equal cells over those bins, if each bin is filled evenly."""
    cell = (last - first + 1) / _TRIM_LEVELS
    edges = np.arange(counts.size + 1) - first
    cells = np.clip(edges // cell, 0, _TRIM_LEVELS - 1)
    # Three times the integral of the squared error, up to each edge.
    integral = cells * cell**3 / 4 + (edges - (cells + 0.5) * cell) ** 3
    return float(counts @ np.diff(integral))


def _best_candidate(
    counts: np.ndarray, lo: float, hi: float, scheme: Scheme, method: str
) -> tuple[int, int]:
    """Quantizes the bins' middles with the scheme itself, for ever narrower ranges."""
    unit = max(-lo, hi)
    edges = np.linspace(lo / unit, hi / unit, counts.size + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    median = middles[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    center = 0 if scheme.mapping == "symmetric" else median
    # Squaring gives finer steps to the narrow ranges that remain when outliers are dropped.
    radii = abs(edges - center).max() * np.linspace(1, 0, _CANDIDATES, endpoint=False) ** 2
    firsts = np.clip(np.searchsorted(edges, center - radii, "right") - 1, 0, counts.size - 1)
    lasts = np.clip(np.searchsorted(edges, center + radii, "left") - 1, firsts, counts.size - 1)
    per_candidate = Scheme(scheme._rule.format, scheme.mapping, axis=0)
    qparams = choose_qparams(np.stack([edges[firsts], edges[lasts + 1]], axis=1), per_candidate)
    values = fake_quantize(np.tile(middles, (_CANDIDATES, 1)), qparams)
    if method == "mse":
        scores = (values - middles) ** 2 @ counts
    else:
        scores = [_divergence(counts, *row) for row in zip(values, firsts, lasts, strict=True)]
    best = np.argmin(scores)
    return int(firsts[best]), int(lasts[best])


def _divergence(counts: np.ndarray, values: np.ndarray, first: int, last: int) -> float:
    """KL divergence from the clipped histogram to one whose occupied bins share codes evenly."""
    kept = counts[first : last + 1]
    clipped = kept.copy()
    clipped[0] += counts[:first].sum()
    clipped[-1] += counts[last + 1 :].sum()
    occupied = clipped > 0
    codes = np.unique(values[first : last + 1][occupied], return_inverse=True)[1]
    shared = (np.bincount(codes, kept[occupied]) / np.bincount(codes))[codes]
    # Dividing both by all the values, not by those kept, makes every clipped value cost something.
    p, q = clipped[occupied] / counts.sum(), np.maximum(shared, 1e-4) / counts.sum()
    return float(p @ np.log(p / q))
