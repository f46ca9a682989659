"""A stand-in for the CUDA driver, which keeps memory on the host and interprets each launch.

Everything above the driver's functions is the real back end. Kernels stop at PTX on their way to
it, as the assembler has tests of its own.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import threading
import weakref
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver
from numba.cuda.cudadrv import devices

from nbquant.cuda import _compiler, _driver
from tests.cuda.captures import Captures, DriverError
from tests.cuda.interpreter import Kernel, Traffic
from tests.cuda.memory import GlobalMemory

_SUCCESS = driver.CUresult.CUDA_SUCCESS
#: The major compute capability to pretend to have. From 10 on, NVVM is a different compiler.
_GENERATION = int(os.environ.get("NBQUANT_TEST_GENERATION", 9))
_SHARED_BYTES = 99 << 10


class Launch(NamedTuple):
    program: _compiler.Program
    ptx: str
    ctas: int
    stream: int
    traffic: Traffic


def ptx_of(program, architecture):
    def build():
        return _compiler.compile_ptx(program, architecture).encode()

    return _compiler.cached(f"ptx {architecture}", program, build).decode()


def _words_at(address, count):
    return list((ctypes.c_int64 * count).from_address(address))


def _succeeds(function):
    """Gives a method the conventions of the driver's bindings, and notes each call."""

    @functools.wraps(function)
    def call(self, *arguments):
        with self.lock:
            try:
                result = function(self, *arguments)
            except DriverError as error:
                return error.status, None
            if self.calls is not None:
                self.calls.append((function.__name__, *arguments))
        results = () if result is None else result if type(result) is list else (result,)
        return _SUCCESS, *results

    return call


class Driver:
    """Two GPUs. Work is done at once unless it is captured, so streams only matter to graphs."""

    def __init__(self):
        self.memory, self.lock = GlobalMemory(), threading.RLock()
        self.allocations, self._thread, self._events = {}, threading.local(), itertools.count(1)
        self.calls = self.launches = None
        self._shared_limits, self._pinned = {}, []
        #: Picks the CTAs that run, given the number in a launch.
        self.only = range
        #: Whether events are reported as not yet reached.
        self.busy = False
        self.captures, self.version = Captures(), 13000

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(driver, name)
        raise AttributeError(name)

    @contextlib.contextmanager
    def recording(self):
        """Collects `calls`, and `launches` with their traffic."""
        self.calls, self.launches = [], []
        try:
            yield self.calls, self.launches
        finally:
            self.calls = self.launches = None

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    @property
    def _ordinal(self):
        assert self._contexts, "no context is current"
        return self._contexts[-1] - 1

    def _copy(self, destination, source, size, device_address):
        self.memory.snapshot()
        self.memory.check_bounds(np.array([device_address]), size)
        ctypes.memmove(destination, source, size)

    @_succeeds
    def cuInit(self, flags):
        assert flags == 0

    @_succeeds
    def cuDriverGetVersion(self):
        return self.version

    @_succeeds
    def cuDeviceGet(self, ordinal):
        return range(2)[ordinal]

    @_succeeds
    def cuDeviceGetAttribute(self, attribute, device):
        known = {
            "COMPUTE_CAPABILITY_MAJOR": _GENERATION,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": _SHARED_BYTES,
        }
        return known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_succeeds
    def cuDevicePrimaryCtxRetain(self, device):
        return device + 1

    @_succeeds
    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    @_succeeds
    def cuCtxPopCurrent(self):
        return self._contexts.pop()

    @_succeeds
    def cuCtxGetCurrent(self):
        return self._contexts[-1] if self._contexts else 0

    @_succeeds
    def cuCtxGetDevice(self):
        return self._ordinal

    def _allocate(self, size):
        assert size > 0
        block = self.memory.allocate(size)
        self.allocations[block.ctypes.data] = block, self._ordinal
        return block.ctypes.data

    def _set(self, address, values, stream):
        self.captures.queue(
            stream, lambda: self._copy(address, values.ctypes.data, values.nbytes, address)
        )

    @_succeeds
    def cuMemAlloc(self, size):
        self.captures.check_unsafe_call()
        return self._allocate(size)

    @_succeeds
    def cuMemAllocAsync(self, size, stream):
        address = self._allocate(size)
        self.captures.allocate(address, stream)
        return address

    @_succeeds
    def cuMemHostAlloc(self, size, flags):
        self.captures.check_unsafe_call()
        self._pinned.append(self.memory.allocate(size))
        return self._pinned[-1].ctypes.data

    @_succeeds
    def cuMemsetD8Async(self, address, value, count, stream):
        self._set(address, np.full(count, value, np.uint8), stream)

    @_succeeds
    def cuMemsetD32Async(self, address, value, count, stream):
        assert address % 4 == 0
        self._set(address, np.full(count, value, np.uint32), stream)

    @_succeeds
    def cuMemFreeAsync(self, address, stream):
        if self.captures.free(address, stream):
            assert self.allocations.pop(address)[1] == self._ordinal

    @_succeeds
    def cuPointerGetAttribute(self, attribute, address):
        places = self.allocations.copy().items()
        return next((n for start, (block, n) in places if 0 <= address - start < block.size), 0)

    @_succeeds
    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.captures.queue(stream, lambda: self._copy(destination, source, size, destination))

    @_succeeds
    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.captures.queue(stream, lambda: self._copy(destination, source, size, source))

    @_succeeds
    def cuModuleLoadData(self, image):
        self.captures.check_unsafe_call()
        program, ptx = image
        return program, Kernel(ptx, self.memory), self._ordinal

    @_succeeds
    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module[1].ptx
        return module

    @_succeeds
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert value <= _SHARED_BYTES
        self._shared_limits[function] = value

    @_succeeds
    def cuLaunchKernel(self, function, *arguments):
        ctas, _, _, threads, _, _, shared_bytes, stream, _, extra = arguments
        program, kernel, ordinal = function
        assert ordinal == self._ordinal
        assert 0 < ctas < 2**31
        assert re.search(rf"\.maxntid {threads}\b", kernel.ptx)
        assert shared_bytes <= self._shared_limits.get(function, 48 << 10)
        first_tag, params, second_tag, size, end = _words_at(extra, 5)
        assert (first_tag, second_tag, end) == (1, 2, 0)
        assert _words_at(size, 1) == [8 * len(kernel.params)]
        traffic = None if self.launches is None else Traffic()
        words = _words_at(params, len(kernel.params))
        operands = words, ctas, threads, shared_bytes, traffic, self.only(ctas)
        self.captures.queue(stream, lambda: kernel.launch(*operands))
        if traffic:
            self.launches.append(Launch(program, kernel.ptx, ctas, stream, traffic))

    @_succeeds
    def cuEventCreate(self, flags):
        return next(self._events)

    @_succeeds
    def cuEventQuery(self, event):
        self.captures.query(event)
        if self.busy:
            raise DriverError("NOT_READY")

    @_succeeds
    def cuEventRecord(self, event, stream):
        self.captures.record(event, stream)

    @_succeeds
    def cuEventDestroy(self, event):
        self.captures.forget(event)

    @_succeeds
    def cuStreamWaitEvent(self, stream, event, flags):
        self.captures.wait(stream, event)

    @_succeeds
    def cuStreamSynchronize(self, stream):
        self.captures.synchronize(stream)

    @_succeeds
    def cuCtxSynchronize(self):
        self.captures.check_none()

    @_succeeds
    def cuCtxRecordEvent(self, context, event):
        assert self.version >= 12050
        self.captures.check_none()

    @_succeeds
    def cuStreamIsCapturing(self, stream):
        return self.captures.status(stream)

    @_succeeds
    def cuStreamGetCaptureInfo(self, stream):
        graph = self.captures.graph(stream)
        return [self.captures.status(stream), graph and graph.number, graph, [], [], 0]

    @_succeeds
    def cuThreadExchangeStreamCaptureMode(self, mode):
        return self.captures.exchange_mode(mode)

    @_succeeds
    def cuUserObjectCreate(self, pointer, destructor, references, flags):
        assert (references, flags) == (
            1,
            driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
        )
        return functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor), pointer)

    @_succeeds
    def cuGraphRetainUserObject(self, graph, destroy, references, flags):
        assert (references, flags) == (1, driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        weakref.finalize(graph, destroy)


@functools.cache
def install():
    """Puts the stand-in under the back end, for the rest of the process."""
    _driver.driver = Driver()
    _driver.machine_code = lambda program, architecture: (program, ptx_of(program, architecture))
    # Numba's arrays only hold on to their context.
    devices.get_context = lambda: None
    return _driver.driver
