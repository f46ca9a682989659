"""A GPU as a `Device`. Its methods only queue work, unless they must tell the host something."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np

from nbquant._backend.device import Device, not_capturable
from nbquant._backend.job import Array
from nbquant._backend.planner import Slot
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import UINT8, unsigned
from nbquant.cuda import _copy, _driver, _launches
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._emitter import VECTOR_BYTES
from nbquant.cuda._graph import Graph
from nbquant.cuda._planner import CudaPlanner


class CudaDevice(Device):
    """A subclass for each array library supplies its stream, its memory and its arrays."""

    is_host = False
    planner = CudaPlanner
    _no_array = DeviceArray(Memory(None, None), 0, (0,), UINT8)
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
        graph = self.gpu.graph(stream) if (stream := self.stream()) else None
        if graph and not self.has_graph_pools:
            graph.keep(owner)
        return DeviceArray(Memory(owner, self, True, False, stream, graph), address, shape, dtype)

    def _placement(self, operands: tuple[Any, ...]) -> Hashable:
        """Kernels also depend on how each array is aligned, and on which are on the host."""
        placed: list[Any] = [
            a.address % VECTOR_BYTES if type(a) is DeviceArray else type(a) for a in operands
        ]
        return self.gpu, operands[0].own_strides, *placed

    def owned(self, array: DeviceArray) -> DeviceArray:
        """`array`, or a copy of it if another library holds it, as it may a cached scale."""
        return array if array.memory.home is self else self.clone(array)

    def copy(self, destination: DeviceArray, source: DeviceArray) -> None:
        if source.size:
            self.perform(_plan_copy, (destination.strides, source.strides), destination, source)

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

    def launch(self, message: _driver.Message, values: list[Any]) -> None:
        """Runs after the work on its arrays' streams, and before whatever they get next."""
        stream, foreign = self.stream(), []
        if stream:
            self._keep_for_graph([values[index].memory for _, index in message.arrays], stream)
        for _, index in message.arrays:
            memory = values[index].memory
            if memory.home is not self or memory.borrowed or memory.stream not in (None, stream):
                foreign.append(memory)
        if not foreign:
            return self.gpu.launch(message, values, stream)
        others = {memory.home.stream() for memory in foreign} - {stream}
        strays = [memory for memory in foreign if memory.stream not in (None, stream, *others)]
        for other in others:
            self.gpu.order(other, stream)
        for memory in strays:
            self._await_writer(memory, stream)
        self.gpu.launch(message, values, stream)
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


def _plan_copy(
    planner: CudaPlanner, to_strides: Shape, from_strides: Shape, destination: Slot, source: Slot
) -> None:
    strides = _copy.strides_of(source.shape, source.dtype.itemsize, to_strides, from_strides)
    bits = unsigned(source.dtype)
    planner.launch(_launches.copy(source.size, strides), destination.view(bits), source.view(bits))
