"""Chooses the part of a histogram to keep. Each method returns the first and last bin of it."""

import numpy as np

from nbquant._apply import fake_quantize
from nbquant._choose import choose_qparams
from nbquant._formats import Int
from nbquant._scheme import Scheme

METHODS = ("mse", "percentile", "entropy")

#: The share of the values that each step of PyTorch's search trims from a tail.
_TRIM_STEP = 1e-5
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
    clipped_lo, clipped_hi = lo.copy(), hi.copy()
    for block in np.ndindex(lo.shape):
        counts, start, end = histograms[block], lo[block], hi[block]
        if not start < end:
            continue
        if method == "percentile":
            first, last = _central(counts, (100 - percentile) / 200)
        elif method == "mse" and isinstance(scheme._rule.format, Int):
            first, last = _trim_tails(counts, scheme._rule.format)
        else:
            first, last = _best_candidate(counts, float(start), float(end), scheme, method)
        with np.errstate(over="ignore"):
            width = (end - start) / counts.size
            ends = (start + width * first, start + width * (last + 1))
        if not np.isfinite(ends).all():
            width = float(end) / counts.size - float(start) / counts.size
            ends = (float(start) + width * first, float(end) - width * (counts.size - 1 - last))
        clipped_lo[block], clipped_hi[block] = ends
    return clipped_lo, clipped_hi


def _central(counts: np.ndarray, tail: float) -> tuple[int, int]:
    """The bins that remain when at most `tail` of the values is dropped at each end."""
    allowed = tail * counts.sum()
    first = int(np.searchsorted(np.cumsum(counts), allowed, "right"))
    return first, counts.size - 1 - int(np.searchsorted(np.cumsum(counts[::-1]), allowed, "right"))


def _trim_tails(counts: np.ndarray, format: Int) -> tuple[int, int]:
    """Trims whichever tail gives up more bins for the next step, until the error grows."""
    cumulative = np.cumsum(counts)
    # All the quantiles that a tail can pass, and the bin that each would make it end at.
    steps = np.full(round(1 / _TRIM_STEP), _TRIM_STEP)
    firsts = np.searchsorted(cumulative, np.cumsum(steps) * cumulative[-1], "left")
    uppers = np.subtract.accumulate(np.append(1.0, steps))[1:]
    lasts = np.searchsorted(cumulative, uppers * cumulative[-1], "right") - 1
    first, last, least = 0, counts.size - 1, np.inf
    low_steps = high_steps = 0
    while low_steps + high_steps < steps.size:
        next_first = min(max(int(firsts[low_steps]), first), last)
        next_last = max(min(int(lasts[high_steps]), last), first)
        if next_first - first > last - next_last:
            candidate = next_first, last
            low_steps += 1
        else:
            candidate = first, next_last
            high_steps += 1
        if candidate != (first, last):
            error = _uniform_error(counts, *candidate, format.max - format.min + 1)
            if error > least:
                break
            (first, last), least = candidate, error
    return first, last


def _uniform_error(counts: np.ndarray, first: int, last: int, levels: int) -> float:
    """The squared error of `levels` equal cells over those bins, if each bin is filled evenly."""
    cell = (last - first + 1) / levels
    edges = np.arange(counts.size + 1) - first
    cells = np.clip(edges // cell, 0, levels - 1)
    # Three times the integral of the squared error, up to each edge.
    integral = cells * cell**3 / 4 + (edges - (cells + 0.5) * cell) ** 3
    return float(counts @ np.diff(integral))


def _best_candidate(
    counts: np.ndarray, lo: float, hi: float, scheme: Scheme, method: str
) -> tuple[int, int]:
    """Quantizes the bins' middles with the scheme itself, for ranges shrunk toward zero."""
    unit = max(-lo, hi)
    edges = np.linspace(lo / unit, hi / unit, counts.size + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    limits = np.linspace(1, 0, _CANDIDATES, endpoint=False)
    firsts = np.clip(np.searchsorted(edges, -limits, "right") - 1, 0, counts.size - 1)
    lasts = np.clip(np.searchsorted(edges, limits, "left") - 1, firsts, counts.size - 1)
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
