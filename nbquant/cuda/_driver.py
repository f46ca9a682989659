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

from nbquant._dtypes import INT64
from nbquant.cuda._compiler import ENTRY, Kernel, Program, machine_code
from nbquant.cuda._operands import flatten
from nbquant.cuda._target import THREADS

_OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
#: The tags that tell `cuLaunchKernel` where all of a kernel's parameters are, and their size.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_PORTABLE_AND_MAPPED = 1 | 2
_MAILBOX_WORDS = 4


def _call(name: str, *arguments: Any) -> Any:
    """Returns the function's result, if it has one."""
    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise _error(name, status)
    return results[0] if results else None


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


class Launch:
    """A kernel, its size, and its first operands: all that stays the same from call to call."""

    def __init__(
        self,
        kernel: Kernel,
        ctas: int,
        shared_bytes: int,
        operands: tuple[Any, ...],
        integer: np.dtype = INT64,
    ) -> None:
        """`integer` is the dtype in which the kernel gets the ints among `operands`."""
        self.ctas, self.shared_bytes = ctas, shared_bytes
        words: list[int] = []
        self.program = functools.partial(Program, kernel, flatten(operands, words, []), integer)
        # The zeros are for the addresses of the parameters and of their size, and for that size.
        self.message = array.array("q", [_BUFFER_POINTER, 0, _BUFFER_SIZE, 0, _END, 0, *words])
        #: By GPU and by the kind of the other operands.
        self.functions: dict[tuple[Gpu, tuple[Any, ...]], Any] = {}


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
        #: The most that a CTA can have.
        self.shared_bytes = _call(
            "cuDeviceGetAttribute",
            attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            device,
        )
        self._functions: dict[Program, Any] = {}
        self._mailboxes: list[np.ndarray] = []
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: Any) -> None:
        _call("cuCtxPopCurrent")

    def launch(self, launch: Launch, kind: tuple[Any, ...], words: list[int], stream: int) -> None:
        """`kind` and `words` are those of the operands after the launch's own."""
        if int(driver.cuCtxGetCurrent()[1] or 0) != int(self._context):
            with self:
                return self.launch(launch, kind, words, stream)
        function = launch.functions.get((self, kind))
        if function is None:
            function = launch.functions[self, kind] = self._function(launch.program(kind))
        message = launch.message + array.array("q", words)
        address, length = message.buffer_info()
        message[1], message[3], message[5] = address + 48, address + 40, 8 * length - 48
        (status,) = driver.cuLaunchKernel(
            function, launch.ctas, 1, 1, THREADS, 1, 1, launch.shared_bytes, stream, 0, address
        )
        if status:
            raise _error("cuLaunchKernel", status)

    def _function(self, program: Program) -> Any:
        function = self._functions.get(program)
        if function is None:
            module = _call("cuModuleLoadData", machine_code(program, self._architecture))
            function = _call("cuModuleGetFunction", module, ENTRY.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, limit, self.shared_bytes)
            self._functions[program] = function
        return function

    def write(self, address: int, source: np.ndarray, stream: int) -> None:
        """Returns once the driver has its own copy of `source`, which is in C order."""
        with self:
            _call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        if size:
            with self:
                _call("cuMemsetD8Async", address, 0, size, stream)

    @contextlib.contextmanager
    def mailbox(self) -> Iterator[np.ndarray]:
        """Lends a few int64 words of host memory that kernels can write, which saves a copy."""
        try:
            words = self._mailboxes.pop()
        except IndexError:
            with self:
                address = _call("cuMemHostAlloc", 8 * _MAILBOX_WORDS, _PORTABLE_AND_MAPPED)
            words = np.ctypeslib.as_array((ctypes.c_int64 * _MAILBOX_WORDS).from_address(address))
        yield words
        # After an interrupt a kernel may yet write to it, and it is not used again.
        self._mailboxes.append(words)

    def read(self, destination: np.ndarray, address: int, stream: int) -> None:
        with self:
            _call("cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, stream)
            _call("cuStreamSynchronize", stream)

    def wait(self, stream: int) -> None:
        with self:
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
