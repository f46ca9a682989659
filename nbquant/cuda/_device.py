"""A GPU as a `Device`. Its methods only queue work, unless they must tell the host something."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally, Total
from nbquant._backend.device import Array, Bags, Device, Job, not_capturable
from nbquant._base.blocks import Granularity, Grid, Shape, grid_of
from nbquant._base.dtypes import INT64, unsigned
from nbquant._lanes import Lanes, constant, static
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout
from nbquant.cuda import _codec, _copy, _driver, _launches
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._graph import Graph
from nbquant.cuda._launches import placements
from nbquant.cuda._operands import flatten

#: A CTA that holds more would leave its multiprocessor with too few others.
_MOST_HELD_BYTES = 100 << 10
_COLUMNS = Granularity(axis=1)
_NO_FAULT = 1 << 62


@static
class _Fill(Step):
    value: float
    dtype: np.dtype

    def apply(self, site: Site) -> tuple[Lanes]:
        return (constant(self.value, self.dtype),)


@static
class _Keep(Step):
    def apply(self, site: Site, *values: Lanes) -> tuple[Lanes, ...]:
        return values


@static
class _Merge(_Keep):
    """Reduces the totals of a block's pieces."""

    merged: tuple[Total, ...]

    @property
    def totals(self) -> tuple[Total, ...]:
        return self.merged


class CudaDevice(Device):
    """A subclass for each array library supplies its stream, its memory and its arrays."""

    is_host = False
    #: Whether the library sets aside, for a graph's replays, what it allocates during the capture.
    has_graph_pools = False

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.gpu = _driver.gpu(ordinal)

    @abstractmethod
    def stream(self) -> int:
        """The stream that the library would now use for its own work."""

    def graph(self) -> Graph | None:
        return self.gpu.graph(self.stream())

    def is_replayed(self, array: DeviceArray) -> bool:
        graph = array.memory.graph
        return graph is not None and graph.is_alive()

    def _allocated(self, owner: Any, address: int, shape: Shape, dtype: np.dtype) -> DeviceArray:
        """What `allocate` returns, for the memory that it got from the library."""
        graph = self.gpu.graph(stream := self.stream())
        if graph and not self.has_graph_pools:
            graph.keep(owner)
        return DeviceArray(Memory(owner, self, True, False, stream, graph), address, shape, dtype)

    def run(self, job: Job, grid: Grid) -> tuple[DeviceArray, ...]:
        step = job.step
        if isinstance(step, Tally):
            counts = self.allocate((grid.blocks * step.bins,), INT64)
            self.gpu.clear(counts.address, counts.size * INT64.itemsize, self.stream())
            if grid.size:
                self._launch(_launches.tally(step, grid, placements(job)), job, counts)
            return (counts,)
        totals = step.totals
        if not grid.size:
            return tuple(self._full(grid.blocks, t.identity, t.dtype) for t in totals)
        if not totals:
            self._launch(_launches.mapping(grid, placements(job), len(job.inputs)), job)
            return ()
        results = tuple([self.allocate((grid.blocks,), total.dtype) for total in totals])
        self.reduce(job, grid, Job(_Keep(), (), results))
        return results

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        if not grid.size:
            return super().reduce(job, grid, finish)
        launch, pieces = _launches.reduction(job.step, grid, placements(job), len(job.inputs))
        if pieces == 1:
            return self._launch(launch, job, finish)
        merge, shape = _Merge(job.step.totals), (pieces, grid.blocks)
        partial = self._scratch(shape, [total.dtype for total in merge.totals])
        self._launch(launch, job, Job(_Keep(), (), partial))
        self.reduce(Job(merge, partial), grid_of(shape, _COLUMNS), finish)

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        if grid.size:
            launch = _launches.dynamic(statistic, grid, placements(job))
            if launch.shared_bytes <= min(self.gpu.shared_bytes, _MOST_HELD_BYTES):
                return self._launch(launch, choose._replace(outputs=()), job)
        return super().run_dynamic(statistic, choose, job, grid)

    def run_items(self, program: ItemProgram, count: int, size: int, *operands: Any) -> int | None:
        if not count:
            return None
        if program.can_refuse:
            return self._first_fault(_launches.items(program, count), operands)
        self._launch(_launches.items(program, count), operands, None)
        return None

    def transcode(
        self, step: RowStep, source: DeviceArray, destination: DeviceArray, rows: int, columns: int
    ) -> None:
        if rows and columns:
            width = _codec.row_width(step, source.dtype, destination.dtype)
            self._launch(_launches.transcode(step, rows, columns, width), source, destination)

    def encode(
        self, encoder: OnePass, x: DeviceArray, data: DeviceArray | None, blocks: int, length: int
    ) -> int | None:
        if not blocks:
            return None
        return self._first_fault(_launches.encode(encoder, blocks, length), x, data)

    def embedding_bag(
        self,
        layout: Layout,
        data: DeviceArray,
        bags: Bags,
        y: DeviceArray,
        length: int,
        blocks_per_row: int,
    ) -> bool:
        launch = _launches.embedding_bag(layout, bags.offsets.size, length, blocks_per_row)
        return self._first_fault(launch, data.shape[0], bags.indices.size, data, bags, y) is None

    def _first_fault(self, launch: _driver.Launch, *operands: Any) -> int | None:
        """Runs a kernel that lowers its last operand, a verdict, to the number of each bad item."""
        self.gpu.check_can_wait(self.stream())
        with self.gpu.mailbox() as words:
            words[0] = _NO_FAULT
            self._launch(launch, *operands, self._in_mailbox(words))
            self.wait()
            return None if words[0] == _NO_FAULT else int(words[0])

    def read_totals(self, job: Job) -> list[Any]:
        totals = job.step.totals
        self.gpu.check_can_wait(self.stream())
        with self.gpu.mailbox() as words:
            slots = [words[i:].view(total.dtype) for i, total in enumerate(totals)]
            outputs = tuple([self._in_mailbox(slot) for slot in slots])
            self.reduce(job, grid_of((job.inputs[0].size,)), Job(_Keep(), (), outputs))
            self.wait()
            return [slot.item(0) for slot in slots]

    def _in_mailbox(self, slot: np.ndarray) -> DeviceArray:
        return DeviceArray(Memory(None, self), slot.ctypes.data, (1,), slot.dtype)

    def owned(self, array: DeviceArray) -> DeviceArray:
        """`array`, or a copy of it if another library holds it, as it may a cached scale."""
        return array if array.memory.home is self else self.clone(array)

    def _scratch(self, shape: Shape, dtypes: list[np.dtype]) -> tuple[DeviceArray, ...]:
        """Arrays that share one allocation, since each takes as long as a launch."""
        words = math.prod(shape) + 1 & -2
        whole = self.allocate((len(dtypes), words), INT64)
        starts = range(whole.address, whole.address + whole.size * 8, words * 8)
        pairs = zip(starts, dtypes, strict=True)
        return tuple([DeviceArray(whole.memory, start, shape, dtype) for start, dtype in pairs])

    def _full(self, size: int, value: float, dtype: np.dtype) -> DeviceArray:
        result = self.allocate((size,), dtype)
        self.run(Job(_Fill(value, dtype), (), (result,)), grid_of((size,)))
        return result

    def copy(self, destination: DeviceArray, source: DeviceArray) -> None:
        if source.size:
            bits = unsigned(source.dtype)
            launch = _launches.copy(source.size, _copy.strides_of(destination, source))
            self._launch(launch, destination.view(bits), source.view(bits))

    def overwrite(self, destination: DeviceArray, source: DeviceArray) -> None:
        self.copy(destination, source)
        memory, stream = destination.memory, self.stream()
        if memory.stream is not None and memory.stream != stream:
            self._hand_over(stream, memory.stream)
        memory.readers = ()

    def lend(self, array: DeviceArray) -> None:
        memory, stream = array.memory, self.stream()
        self._keep_for_graph([memory], stream)
        if memory.home is self and memory.stream not in (None, stream):
            self._await_writer(memory, stream)
            self._retain(memory, stream)

    def fetch(self, array: Array, home: Device) -> DeviceArray:
        if not home.is_host and home.name != self.name and self.graph():
            raise not_capturable(
                f"a copy from {home.name} to {self.name}", "make the call once before the capture"
            )
        return super().fetch(array, home)

    def address(self, array: DeviceArray) -> int:
        return array.address

    def upload(self, array: np.ndarray) -> DeviceArray:
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        result = self.allocate(array.shape, array.dtype)
        if array.size:
            self.gpu.write(result.address, array, self.stream())
        return result

    def download(self, array: DeviceArray) -> np.ndarray:
        self.gpu.check_can_wait(self.stream())
        array, result = self.dense(array), np.empty(array.shape, array.dtype)
        if array.size:
            self.gpu.check_can_wait(stream := array.memory.home.stream())
            self._await_writer(array.memory, stream)
            self.gpu.read(result, array.address, stream)
        return result

    def wait(self) -> None:
        self.gpu.wait(self.stream())

    def _launch(self, launch: _driver.Launch, *operands: Any) -> None:
        """Runs after the work on its arrays' streams, and before whatever they get next."""
        words: list[int] = []
        memories: list[Memory] = []
        kind, stream = flatten(operands, words, memories), self.stream()
        if stream:
            self._keep_for_graph(memories, stream)
        foreign = [
            memory
            for memory in memories
            if memory.home is not self or memory.borrowed or memory.stream not in (None, stream)
        ]
        if not foreign:
            return self.gpu.launch(launch, kind, words, stream)
        others = {memory.home.stream() for memory in foreign} - {stream}
        strays = [memory for memory in foreign if memory.stream not in (None, stream, *others)]
        for other in others:
            self.gpu.order(other, stream)
        for memory in strays:
            self._await_writer(memory, stream)
        self.gpu.launch(launch, kind, words, stream)
        for other in others:
            self._hand_over(stream, other)
        for memory in foreign:
            if memory.borrowed or memory in strays:
                self._retain(memory, stream)

    def _keep_for_graph(self, memories: list[Memory], stream: int) -> None:
        """A graph may outlive the qparams or the observer whose arrays it reads."""
        if graph := self.gpu.graph(stream):
            for memory in memories:
                if memory.stream is not None and memory.graph is not graph:
                    graph.keep(memory.owner)

    def _await_writer(self, memory: Memory, stream: int) -> None:
        """Once is enough for each stream, unless the wait is only captured."""
        if memory.stream is not None and stream not in (memory.stream, *memory.readers):
            self.gpu.order(memory.stream, stream)
            if not self.gpu.graph(stream):
                memory.readers += (stream,)

    def _hand_over(self, stream: int, other: int) -> None:
        """Makes the other stream wait for our work, unless that would draw it into a capture."""
        if self.gpu.graph(stream) is self.gpu.graph(other):
            self.gpu.order(stream, other)

    def _retain(self, memory: Memory, stream: int) -> None:
        """Stops the memory's library from reusing it before the stream's present work is done."""
        self.gpu.hold(memory, stream)
