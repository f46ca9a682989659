"""Every call into the CUDA driver. A stream is its handle, and 0 is the legacy default stream."""

import array
import collections
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any, SupportsInt

import numpy as np
from cuda.bindings import driver

from nbquant._backend.device import not_capturable
from nbquant._backend.planner import Slot
from nbquant._base.dtypes import UINT32
from nbquant.cuda import _graph
from nbquant.cuda._compiler import ENTRY, Program, machine_code
from nbquant.cuda._graph import Graph
from nbquant.cuda._target import THREADS

_OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
#: The tags that tell `cuLaunchKernel` where all of a kernel's parameters are, and their size.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_PORTABLE_AND_MAPPED = 1 | 2
_MAILBOX_WORDS = 4
#: What DLPack and the CUDA array interface call stream 0.
LEGACY_STREAM = 1
_BARRED = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
#: The one flag of `cuUserObjectCreate`, and that which gives the object away to a graph.
_NO_DESTRUCTOR_SYNC = _MOVE = 1
#: The first driver with `cuCtxRecordEvent`.
_CUDA_12_5 = 12050


def _call(name: str, *arguments: Any) -> Any:
    """Returns the function's result, if it has one, or a list if it has several."""
    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise _error(name, status)
    return results[0] if len(results) == 1 else results


def _error(name: str, status: Any) -> Exception:
    kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
    return kind(f"{name} failed with {status.name}")


@functools.cache
def start() -> None:
    try:
        _call("cuInit", 0)
    except RuntimeError as error:
        raise RuntimeError(
            "CUDA arrays need an NVIDIA driver: install one for CUDA 12 or later, and do not "
            f"fork a process that has used it ({error})"
        ) from None


def ordinal_of(address: int) -> int:
    """The GPU that an address is on. An empty array has none, and gets the current GPU."""
    if address:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_call("cuPointerGetAttribute", attribute, address))
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


class Allocation:
    """Memory from the driver, which it goes back to with this object."""

    def __init__(self, gpu: "Gpu", size: int, stream: SupportsInt | None) -> None:
        """`stream` is where it will be used. None is the legacy stream, and then any other."""
        self.address = gpu.allocate(size, stream)
        weakref.finalize(self, gpu.free, self.address, stream).atexit = False


class Message:
    """What the driver needs to launch a kernel, with gaps for the values of a call."""

    def __init__(
        self, function: Any, ctas: int, shared_bytes: int, words: list[Any], on_host: set[int]
    ) -> None:
        self.sizes = (function, ctas, 1, 1, THREADS, 1, 1, shared_bytes)
        # The first two zeros are for the addresses of the parameters and of their size.
        words = [_BUFFER_POINTER, 0, _BUFFER_SIZE, 0, _END, 8 * len(words), *words]
        self.words = array.array("q", [0 if type(word) is Slot else word for word in words])
        #: Each gap's position, and the index of its value.
        self.arrays: list[tuple[int, int]] = []
        self._others: list[tuple[int, int]] = []
        for position, word in enumerate(words):
            if type(word) is Slot:
                is_address = word.dtype is not None and word.index not in on_host
                (self.arrays if is_address else self._others).append((position, word.index))

    def filled(self, values: list[Any]) -> tuple[array.array, int]:
        """The words, and their address."""
        words = self.words[:]
        for position, index in self.arrays:
            words[position] = values[index].address
        for position, index in self._others:
            value = values[index]
            if type(value) is not int:
                value = int.from_bytes(value.tobytes(), "little", signed=True)
            words[position] = value
        address = words.buffer_info()[0]
        words[1], words[3] = address + 48, address + 40
        return words, address


class Gpu:
    """`with gpu:` makes its primary context, which all libraries share, current in the thread."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        device = _call("cuDeviceGet", ordinal)
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        self._context_address = int(self._context)
        attributes = driver.CUdevice_attribute
        self._architecture = tuple(
            _call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        #: The most that a CTA can have.
        self.shared_bytes = _call(
            "cuDeviceGetAttribute",
            attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            device,
        )
        self._functions: dict[Program, Any] = {}
        self._mailboxes: list[np.ndarray] = []
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()
        #: By the number of their capture.
        self._graphs: dict[int, Graph] = {}
        #: The addresses that wait to be freed: with their stream, and those of unknown streams.
        self._dropped: collections.deque[tuple[int, SupportsInt]] = collections.deque()
        self._given_back: collections.deque[int] = collections.deque()

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: Any) -> None:
        _call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def _outside_graphs(self) -> Iterator[None]:
        """For calls that no replay needs to repeat. The driver would end any capture for them."""
        with self:
            mode = _call("cuThreadExchangeStreamCaptureMode", _RELAXED)
            try:
                yield
            finally:
                _call("cuThreadExchangeStreamCaptureMode", mode)

    def graph(self, stream: int) -> Graph | None:
        """The graph that the stream's work now goes into, instead of running."""
        if stream <= LEGACY_STREAM or not any(driver.cuStreamIsCapturing(stream)):
            return None
        with self:
            status, number, handle, *_ = _call("cuStreamGetCaptureInfo", stream)
            if not status:
                return None
            if status != _CAPTURING:
                raise RuntimeError("an earlier error has invalidated this CUDA graph's capture")
            return self._graphs.get(int(number)) or self._new_graph(int(number), handle)

    def _new_graph(self, number: int, handle: Any) -> Graph:
        for earlier, graph in self._graphs.copy().items():
            if not graph.is_alive():
                self._graphs.pop(earlier, None)
        graph = self._graphs.setdefault(number, new := Graph())
        if graph is new:
            token = _call("cuUserObjectCreate", graph.lock, _graph.RELEASE, 1, _NO_DESTRUCTOR_SYNC)
            _call("cuGraphRetainUserObject", handle, token, 1, _MOVE)
        return graph

    def check_can_wait(self, stream: int) -> None:
        with self:
            if self.graph(stream) or _is_barred(stream):
                raise not_capturable(
                    "a call that waits for the GPU, to check or return values",
                    "make it before or after the capture",
                )

    def allocate(self, size: int, stream: SupportsInt | None) -> int:
        handle = 0 if stream is None else int(stream)
        if self.graph(handle):
            # The pool would allocate at every replay, and refuse the second.
            with self._outside_graphs():
                return int(_call("cuMemAlloc", size))
        with self:
            if _is_barred(handle):
                raise not_capturable(
                    "work on the default stream", "bind the arrays to the stream that is captured"
                )
            if stream is None and self._given_back:
                self._free_given_back()
            return int(_call("cuMemAllocAsync", size, handle))

    def free(self, address: int, stream: SupportsInt | None) -> None:
        """Python may call this at any time. What a capture holds up is freed by a later call."""
        if stream is None:
            return self._given_back.append(address)
        self._dropped.append((address, stream))
        # After a fork there is nothing to free.
        with contextlib.suppress(RuntimeError), self._outside_graphs():
            for address, stream in () if _is_barred(0) else _drain(self._dropped):
                if int(stream) > LEGACY_STREAM:
                    if _call("cuStreamIsCapturing", int(stream)):
                        self._dropped.append((address, stream))
                        continue
                    _order(int(stream), 0)
                # The legacy stream also waits for any other stream of Numba's that uses the memory.
                _call("cuMemFreeAsync", address, 0)

    def _free_given_back(self) -> None:
        """XLA gives memory back once its last use is queued, on a stream that it never names."""
        addresses = _drain(self._given_back)
        if _call("cuDriverGetVersion") < _CUDA_12_5:
            _call("cuCtxSynchronize")
        else:
            _call("cuCtxRecordEvent", self._context, event := _new_event())
            _wait_and_destroy(event, 0)
        for address in addresses:
            _call("cuMemFreeAsync", address, 0)

    def launch(self, message: Message, values: list[Any], stream: int) -> None:
        if int(driver.cuCtxGetCurrent()[1] or 0) != self._context_address:
            with self:
                return self.launch(message, values, stream)
        _words, address = message.filled(values)
        (status,) = driver.cuLaunchKernel(*message.sizes, stream, 0, address)
        if status:
            raise _error("cuLaunchKernel", status)

    def function(self, program: Program) -> Any:
        function = self._functions.get(program)
        if function is None:
            code = machine_code(program, self._architecture)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._outside_graphs():
                module = _call("cuModuleLoadData", code)
                function = _call("cuModuleGetFunction", module, ENTRY.encode())
                _call("cuFuncSetAttribute", function, limit, self.shared_bytes)
            self._functions[program] = function
        return function

    def write(self, address: int, source: np.ndarray, stream: int) -> None:
        """Queues a copy of what `source`, which is in C order, holds now."""
        with self:
            if source.size == 1 and source.itemsize == UINT32.itemsize:
                _call("cuMemsetD32Async", address, source.view(UINT32).item(), 1, stream)
                return
            if graph := self.graph(stream):
                # Each replay reads the host's memory again.
                graph.keep(source := source.copy())
            _call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        if size:
            with self:
                _call("cuMemsetD8Async", address, 0, size, stream)

    def borrow_mailbox(self) -> np.ndarray:
        """A few int64 words of host memory that kernels can write, which saves a copy."""
        try:
            return self._mailboxes.pop()
        except IndexError:
            with self._outside_graphs():
                address = _call("cuMemHostAlloc", 8 * _MAILBOX_WORDS, _PORTABLE_AND_MAPPED)
            return np.ctypeslib.as_array((ctypes.c_int64 * _MAILBOX_WORDS).from_address(address))

    def return_mailbox(self, words: np.ndarray) -> None:
        self._mailboxes.append(words)

    def read(self, destination: np.ndarray, address: int, stream: int) -> None:
        with self._outside_graphs():
            _call("cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, stream)
            _call("cuStreamSynchronize", stream)

    def wait(self, stream: int) -> None:
        with self._outside_graphs():
            _call("cuStreamSynchronize", stream)

    def order(self, first: int, then: int) -> None:
        """Makes later work on one stream wait for what is now on another."""
        with self:
            graph = self.graph(first)
            if graph is self.graph(then):
                _order(first, then)
            elif graph:
                raise outside_capture()
            # A graph cannot wait for work outside it. A stream that bars the legacy one follows it.
            elif not _is_barred(first):
                self.wait(first)

    def hold(self, owners: Any, stream: int) -> None:
        """Keeps `owners` alive until a later call finds that the stream's present work is done."""
        if graph := self.graph(stream):
            return graph.keep(owners)
        with self._outside_graphs():
            with contextlib.suppress(IndexError):
                while driver.cuEventQuery((oldest := self._held.popleft())[0])[0] == 0:
                    _call("cuEventDestroy", oldest[0])
                self._held.appendleft(oldest)
            self._held.append((_event_on(stream), owners))


def outside_capture() -> RuntimeError:
    return not_capturable(
        "a call that runs on another stream than its arrays",
        "give it torch, CuPy or Numba arrays of the stream that is captured",
    )


def _is_barred(stream: int) -> bool:
    """Whether this is the legacy stream, while a stream that it would wait for is captured."""
    return stream <= LEGACY_STREAM and driver.cuStreamIsCapturing(stream)[0] == _BARRED


def _drain(queue: collections.deque[Any]) -> list[Any]:
    """Takes the items out of a queue that other threads, and finalizers, use too."""
    items = []
    with contextlib.suppress(IndexError):
        while queue:
            items.append(queue.popleft())
    return items


def _order(first: int, then: int) -> None:
    _wait_and_destroy(_event_on(first), then)


def _wait_and_destroy(event: Any, stream: int) -> None:
    _call("cuStreamWaitEvent", stream, event, 0)
    _call("cuEventDestroy", event)


def _event_on(stream: int) -> Any:
    _call("cuEventRecord", event := _new_event(), stream)
    return event


def _new_event() -> Any:
    return _call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


gpu = functools.cache(Gpu)
