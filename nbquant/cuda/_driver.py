"""Every call into the CUDA driver. A stream is its handle, and 0 is the legacy default stream."""

import array
import collections
import contextlib
import functools
import weakref
from typing import Any, SupportsInt

import numpy as np
from cuda.bindings import driver

from nbquant.cuda._compiler import ENTRY, Program, machine_code
from nbquant.cuda._target import THREADS

_OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def _call(name: str, *arguments: Any) -> Any:
    """Returns the function's result, if it has one."""
    status, *results = getattr(driver, name)(*arguments)
    if status:
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed with {status.name}")
    return results[0] if results else None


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
    """Memory from the driver's stream-ordered pool, which it goes back to with this object."""

    def __init__(self, gpu: "Gpu", size: int, stream: SupportsInt) -> None:
        with gpu:
            self.address = int(_call("cuMemAllocAsync", size, int(stream)))
        weakref.finalize(self, _free, gpu, self.address, stream).atexit = False


def _free(gpu: "Gpu", address: int, stream: SupportsInt) -> None:
    # After a fork there is nothing to free.
    with contextlib.suppress(RuntimeError), gpu:
        if int(stream):
            gpu.order(int(stream), 0)
        # The legacy stream also waits for any other stream of Numba's that uses the memory.
        _call("cuMemFreeAsync", address, 0)


class Gpu:
    """`with gpu:` makes its primary context, which all libraries share, current in the thread."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        device = _call("cuDeviceGet", ordinal)
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        attributes = driver.CUdevice_attribute
        self._architecture = tuple(
            _call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._functions: dict[Program, Any] = {}
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: Any) -> None:
        _call("cuCtxPopCurrent")

    def launch(
        self, program: Program, words: list[int], ctas: int, shared_bytes: int, stream: int
    ) -> None:
        values = array.array("q", words)
        first = values.buffer_info()[0]
        pointers = array.array("Q", range(first, first + 8 * len(words), 8))
        geometry = (ctas, 1, 1, THREADS, 1, 1, shared_bytes)
        with self:
            function = self._functions.get(program)
            if function is None:
                module = _call("cuModuleLoadData", machine_code(program, self._architecture))
                function = _call("cuModuleGetFunction", module, ENTRY.encode())
                self._functions[program] = function
            _call("cuLaunchKernel", function, *geometry, stream, pointers.buffer_info()[0], 0)

    def write(self, address: int, source: np.ndarray, stream: int) -> None:
        """Returns once the driver has its own copy of `source`, which is in C order."""
        with self:
            _call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)

    def read(self, destination: np.ndarray, address: int, stream: int) -> None:
        """The only method that waits for the GPU."""
        with self:
            _call("cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, stream)
            _call("cuStreamSynchronize", stream)

    def order(self, first: int, then: int) -> None:
        """Makes later work on one stream wait for what is now on another."""
        with self:
            event = _event_on(first)
            _call("cuStreamWaitEvent", then, event, 0)
            _call("cuEventDestroy", event)

    def hold(self, owners: Any, stream: int) -> None:
        """Keeps `owners` alive until a later call finds that the stream's present work is done."""
        with self:
            with contextlib.suppress(IndexError):
                while driver.cuEventQuery((oldest := self._held.popleft())[0])[0] == 0:
                    _call("cuEventDestroy", oldest[0])
                self._held.appendleft(oldest)
            self._held.append((_event_on(stream), owners))


def _event_on(stream: int) -> Any:
    event = _call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    _call("cuEventRecord", event, stream)
    return event


gpu = functools.cache(Gpu)
