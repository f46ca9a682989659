"""A GPU as a `Device`. Every method but `download` and `encode` only queues work on a stream."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally, Total
from nbquant._blocks import Granularity, Grid, Shape, grid_of
from nbquant._device import Bags, Device, Job
from nbquant._dtypes import INT64, unsigned
from nbquant._lanes import Lanes, constant, static
from nbquant._layouts.bits import RowStep
from nbquant._layouts.layout import Layout
from nbquant.cuda import _codec, _copy, _driver, _sweep
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._compiler import Kernel, bind
from nbquant.cuda._divisor import Divisor
from nbquant.cuda._plan import Seating, plan, team_size
from nbquant.cuda._target import SHARED_BYTES, THREADS
from nbquant.cuda._team import exchange_bytes

#: Kernels loop over whatever this many CTAs leave.
_MOST_CTAS = 1 << 16
#: A piece of a block must bring this many values for each of its totals to be worth merging.
_VALUES_PER_TOTAL = 16


@static
class _Fill(Step):
    value: float
    dtype: np.dtype

    def apply(self, site: Site) -> tuple[Lanes]:
        return (constant(self.value, self.dtype),)


@static
class _Merge(Step):
    """Reduces the totals of a block's pieces."""

    merged: tuple[Total, ...]

    @property
    def totals(self) -> tuple[Total, ...]:
        return self.merged

    def apply(self, site: Site, *partial: Lanes) -> tuple[Lanes, ...]:
        return partial


class CudaDevice(Device):
    """A subclass for each array library supplies its stream, its memory and its arrays."""

    is_host = False

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.gpu = _driver.gpu(ordinal)

    @abstractmethod
    def stream(self) -> int:
        """The stream that the library would now use for its own work."""

    @abstractmethod
    def reserve(self, size: int) -> tuple[Any, int]:
        """The owner and the address of `size` new bytes, ready for use on `stream`."""

    def run(self, job: Job, grid: Grid) -> tuple[DeviceArray, ...]:
        step = job.step
        if isinstance(step, Tally):
            return (self._tally(step, job, grid),)
        if not grid.size:
            return tuple(self._full(grid.blocks, t.identity, t.dtype) for t in step.totals)
        vectors, shares = plan(grid, job, _VALUES_PER_TOTAL)
        totals = tuple(self.allocate((shares.pieces * grid.blocks,), t.dtype) for t in step.totals)
        shared_bytes = exchange_bytes(step, vectors.blocks)
        self._launch(_sweep.sweep, shares.all_batches, shared_bytes, vectors, shares, job, totals)
        if shares.pieces == 1 or not totals:
            return totals
        by_block = grid_of((shares.pieces, grid.blocks), Granularity(axis=1))
        return self.run(Job(_Merge(step.totals), totals), by_block)

    def run_dynamic(self, statistic: Step, choose: Step, job: Job, grid: Grid) -> None:
        if grid.size:
            vectors, shares = plan(grid, job, None)
            turns = -(-shares.windows >> shares.seating.size_bits)
            held_bytes = turns * THREADS * vectors.width * job.inputs[0].dtype.itemsize
            shared_bytes = exchange_bytes(statistic, vectors.blocks) + held_bytes
            if shared_bytes <= SHARED_BYTES:
                operands = (vectors, shares, statistic, choose, job)
                return self._launch(_sweep.dynamic, shares.all_batches, shared_bytes, *operands)
        return super().run_dynamic(statistic, choose, job, grid)

    def _tally(self, step: Tally, job: Job, grid: Grid) -> DeviceArray:
        counts = self._full(grid.blocks * step.bins, 0, INT64)
        if grid.size:
            vectors, shares = plan(grid, job, _VALUES_PER_TOTAL * step.bins)
            kernel, shared_bytes = _sweep.tally_in_shared, step.bins * INT64.itemsize
            fills_cta = not vectors.across and 1 << shares.seating.size_bits == THREADS
            if not fills_cta or shared_bytes > SHARED_BYTES:
                kernel, shared_bytes = _sweep.tally, 0
            self._launch(kernel, shares.all_batches, shared_bytes, vectors, shares, job, counts)
        return counts

    def transcode(
        self, step: RowStep, source: DeviceArray, destination: DeviceArray, rows: int, columns: int
    ) -> None:
        if rows and columns:
            pieces = _codec.pieces_of(step, columns, _codec.row_width(source, destination))
            operands = (step, rows, columns, Divisor.of(pieces), source, destination)
            self._launch(_codec.transcode, _ctas_for(rows * pieces), 0, *operands)

    def encode(
        self, layout: Layout, x: DeviceArray, data: DeviceArray | None, blocks: int, length: int
    ) -> int | None:
        if not blocks:
            return None
        seating = Seating.of(team_size(_codec.pieces_of(layout, length), _codec.WIDTH))
        batches, first_bad = seating.batches(blocks), self.upload(np.array(blocks, INT64))
        operands = (layout, seating, batches, blocks, length, x, data, first_bad)
        self._launch(_codec.encode, batches, exchange_bytes(layout.statistic), *operands)
        first = int(self.download(first_bad))
        return None if first == blocks else first

    def embedding_bag(
        self,
        layout: Layout,
        data: DeviceArray,
        bags: Bags,
        y: DeviceArray,
        length: int,
        blocks_per_row: int,
    ) -> None:
        sizes = (bags.offsets.size, bags.indices.size, length)
        pieces = _codec.pieces_of(layout, length)
        operands = (layout, sizes, Divisor.of(blocks_per_row), Divisor.of(pieces), data, bags, y)
        ctas = _ctas_for(bags.offsets.size * blocks_per_row * pieces)
        self._launch(_codec.embedding_bag, ctas, 0, *operands)

    def allocate(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        owner, address = self.reserve(max(math.prod(shape), 1) * dtype.itemsize)
        return DeviceArray(Memory(owner, self), address, shape, dtype, None)

    def owned(self, array: DeviceArray) -> DeviceArray:
        """`array`, or a copy of it if another library holds it, as it may a cached scale."""
        if array.memory.home is self:
            return array
        result = self.allocate(array.shape, array.dtype)
        self.copy(result, array)
        return result

    def _full(self, size: int, value: float, dtype: np.dtype) -> DeviceArray:
        result = self.allocate((size,), dtype)
        self.run(Job(_Fill(value, dtype), (), (result,)), grid_of((size,)))
        return result

    def copy(self, destination: DeviceArray, source: DeviceArray) -> None:
        if source.size:
            strides, bits = _copy.strides_of(destination, source), unsigned(source.dtype)
            operands = (strides, destination.view(bits), source.view(bits))
            self._launch(_copy.copy, _ctas_for(source.size), 0, source.size, *operands)

    def address(self, array: DeviceArray) -> int:
        return array.address

    def upload(self, array: np.ndarray) -> DeviceArray:
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        result = self.allocate(array.shape, array.dtype)
        if array.size:
            self.gpu.write(result.address, array, self.stream())
        return result

    def download(self, array: DeviceArray) -> np.ndarray:
        array, result = self.dense(array), np.empty(array.shape, array.dtype)
        if array.size:
            self.gpu.read(result, array.address, array.memory.home.stream())
        return result

    def _launch(self, kernel: Kernel, ctas: int, shared_bytes: int, *operands: Any) -> None:
        """Runs after the work on its arrays' streams, and before whatever they get next."""
        program, words, memories = bind(kernel, *operands)
        stream = self.stream()
        others = {m.home.stream() for m in memories if m.home is not self} - {stream}
        for other in others:
            self.gpu.order(other, stream)
        self.gpu.launch(program, words, min(ctas, _MOST_CTAS), shared_bytes, stream)
        for other in others:
            self.gpu.order(stream, other)
        if borrowed := [memory for memory in memories if memory.borrowed]:
            self.gpu.hold(borrowed, stream)


def _ctas_for(threads: int) -> int:
    return -(-threads // THREADS)
