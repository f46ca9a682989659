"""Chooses the part of a histogram to keep. Each method returns the first and last bin of it."""

import functools

import numpy as np

from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Int
from nbquant._ops.apply import fake_quantize
from nbquant._ops.choose import choose_qparams
from nbquant._values.scheme import Scheme, recipe_of

METHODS = ("mse", "percentile", "entropy")

#: Each step of PyTorch's search trims one of this many equal shares of the values from a tail.
_TRIM_STEPS = 100_000
#: It takes every 8-bit format to have this many codes, even with `reduce_range`.
_TRIM_LEVELS = 256
#: How many ranges the other searches try.
_CANDIDATES = 128


@with_subnormals()
def search_ranges(
    histograms: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    scheme: Scheme,
    method: str,
    percentile: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The clipped range of each block, whose histogram spans `lo` to `hi`."""
    clipped_lo, clipped_hi = lo.copy(), hi.copy()
    for block in np.ndindex(lo.shape):
        counts, start, end = histograms[block], lo[block], hi[block]
        if not start < end:
            continue
        if method == "percentile":
            first, last = _central(counts, (100 - percentile) / 200)
        elif method == "mse" and _suits_pytorch(scheme):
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


def _suits_pytorch(scheme: Scheme) -> bool:
    """Its search stops at the first rise in error, which with fewer than 8 bits is far too early.

    It also takes any scale to be possible, and each value to go to the nearest code.
    """
    is_free = recipe_of(scheme).scale_format.itemsize > 1 and scheme.min_scale is None
    is_directed = scheme.rounding in ("toward_zero", "floor", "ceil")
    is_byte = isinstance(scheme.format, Int) and scheme.format.bits == 8
    return is_byte and is_free and not is_directed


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
    ranges = np.stack([edges[firsts], edges[lasts + 1]], axis=1)
    qparams = choose_qparams(ranges * unit, _for_candidates(scheme))
    values = fake_quantize(np.tile(middles * unit, (_CANDIDATES, 1)), qparams) / unit
    if method == "mse":
        scores = (values - middles) ** 2 @ counts
    else:
        scores = [_divergence(counts, *row) for row in zip(values, firsts, lasts, strict=True)]
    best = np.argmin(scores)
    return int(firsts[best]), int(lasts[best])


@functools.lru_cache(maxsize=16)
def _for_candidates(scheme: Scheme) -> Scheme:
    """The scheme for a row of each candidate, with the same result each time and no overflow."""
    rounding = "nearest_even" if scheme.rounding == "stochastic" else scheme.rounding
    scheme = scheme.replace(axis=0, block=None, rounding=rounding, saturate=True)
    if scheme.tensor_scale is True:
        # It is chosen from the ranges of all the blocks, so no block's grid of scales is known yet.
        return scheme.replace(tensor_scale=False, scale_format="float32", min_scale=None)
    return scheme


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
