"""The observer that keeps histograms. `range_search` reads ranges from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from nbquant._arithmetic.histogram import HISTOGRAM_UNIT, Add, Histogram, Range, Rebin, Widening
from nbquant._backend.device import Device
from nbquant._backend.job import Array, Job
from nbquant._base import checks
from nbquant._base.blocks import Granularity, Grid, Shape, grid_of
from nbquant._base.dtypes import INT64
from nbquant._base.typing import ClipMethod
from nbquant._interop.arrays import Source
from nbquant._observers.observer import MergeableObserver
from nbquant._observers.range_search import METHODS, search_ranges
from nbquant._observers.state import State
from nbquant._values.scheme import Scheme
from nbquant.cpu._device import HOST


class HistogramObserver(MergeableObserver):
    """Keeps a histogram of each block, and clips its range by `method`:

    - `"mse"`: for the least squared error. For 8-bit integers this is PyTorch's search.
    - `"percentile"`: to the middle `percentile` percent of the values.
    - `"entropy"`: for the least KL divergence between the data and their quantized form.

    `min` and `max` are the extremes before clipping. The search runs on the host.

    Raises `ValueError` unless `bins` is from 2 to 2**20, and `percentile` above 0 and at most 100.
    For `scheme`, see `Observer`.

    >>> observer = nq.HistogramObserver(nq.Scheme("int8"), bins=4, method="percentile")
    >>> observer.update([0.0, 0.5, 2.5, 4.0]).histogram
    array([2., 0., 1., 1.])
    """

    def __init__(
        self,
        scheme: Scheme,
        bins: int = 2048,
        method: ClipMethod = "mse",
        *,
        percentile: float = 99.99,
    ) -> None:
        super().__init__(scheme)
        self._bins = checks.integer("bins", bins, 2, 1 << 20)
        self._method = cast(ClipMethod, checks.choice("method", method, METHODS))
        self._percentile = checks.finite("percentile", percentile)
        if not 0 < percentile <= 100:
            raise ValueError(f"percentile must be above 0 and at most 100, not {percentile}")

    @property
    def bins(self) -> int:
        return self._bins

    @property
    def method(self) -> ClipMethod:
        return self._method

    @property
    def percentile(self) -> float:
        return self._percentile

    @property
    def histogram(self) -> np.ndarray:
        """How many values fell in each of `bins` equal parts of the range, as float64."""
        return np.asarray(self._ledger.device.download(self._current().histogram) / HISTOGRAM_UNIT)

    def _options(self) -> dict[str, Any]:
        return {"bins": self._bins, "method": self._method, "percentile": self._percentile}

    def _empty_state(self, shape: Shape) -> State:
        return super()._empty_state(shape)._replace(histogram=np.zeros((*shape, self._bins), INT64))

    def _after_batch(self, before: State, after: State, source: Source, grid: Grid) -> State:
        device, order = source.device, source.order
        ends = Range(*(device.dense(end.reshape(grid.block_shape), order) for end in after[:2]))
        (counts,) = device.run(Job(Histogram(self._bins), (source.array,), per_block=ends), grid)
        counts = device.dense(source.per_block(counts, grid, self._bins))
        return self._with_sum(device, after, self._rebinned(device, before, after), counts)

    def _after_chunks(self, before: State, after: State, reread: Callable[[State], State]) -> State:
        # Chunks are counted in the final range: merging histograms of different ranges blurs them.
        return self._after_merge(HOST, before, reread(after), after)

    def _after_merge(self, device: Device, first: State, second: State, union: State) -> State:
        parts = (self._rebinned(device, part, union) for part in (first, second))
        return self._with_sum(device, union, *parts)

    def _rebinned(self, device: Device, old: State, new: State) -> Array:
        grid = grid_of((old.min.size, self._bins), Granularity(axis=0), None, True)
        job = Job(Rebin(self._bins), (old.histogram,), per_block=Widening(*old[:2], *new[:2]))
        return device.run(job, grid)[0]

    def _with_sum(self, device: Device, state: State, *counts: Array) -> State:
        total = device.empty((*state.min.shape, self._bins), INT64)
        device.map(Job(Add(), counts, (total,)))
        return state._replace(histogram=total)

    def _range(self, state: State) -> tuple[Array, Array]:
        lo, hi = (self._ledger.device.download(end) for end in state[:2])
        lo, hi = search_ranges(self.histogram, lo, hi, self._scheme, self._method, self._percentile)
        return self._ledger.device.upload(lo), self._ledger.device.upload(hi)
