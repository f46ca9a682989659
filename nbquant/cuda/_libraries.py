"""Each library's device arrays: how to view them, where results live, and which stream to use."""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._backend import dlpack
from nbquant._backend.dlpack import export_through, from_dlpack_of
from nbquant._base.blocks import Shape
from nbquant._base.checks import is_instance
from nbquant._base.dtypes import UINT8, is_small_float, unsigned
from nbquant.cuda import _driver
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._device import CudaDevice
from nbquant.cuda._driver import LEGACY_STREAM
from nbquant.cuda._numba_cuda import DeviceNDArray, as_numba_array


def take(value: Any) -> tuple[CudaDevice, DeviceArray]:
    """The device to work on, and a view of `value`. Raises BufferError if there can be none."""
    if is_instance(value, "cupy", "ndarray"):
        array = _per_gpu(CuPyGpu, value.device.id).view(value)
    elif isinstance(value, DeviceNDArray):
        array = _view_of_numba(value)
    elif hasattr(value, "__dlpack__"):
        array = _view_by_dlpack(value)
    else:
        array = _view_by_interface(value)
        if array.memory.home.graph():
            raise _driver.outside_capture()
        # Its stream may be destroyed along with it, so results must not be bound to that.
        return _per_gpu(NumbaGpu, array.memory.home.gpu.ordinal), array
    return array.memory.home, array


def take_tensor(tensor: Any) -> tuple[CudaDevice, DeviceArray]:
    """Like `take`, for torch."""
    device = _per_gpu(TorchGpu, tensor.get_device())
    return device, device.view(tensor)


@functools.cache
def _per_gpu(library: type[Any], ordinal: int) -> Any:
    return library(ordinal)


class TorchGpu(CudaDevice):
    has_graph_pools = True

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        torch = self._torch = sys.modules["torch"]
        self._place = torch.device("cuda", ordinal)
        dtypes = [*map(np.dtype, "?bBhHiIqQefdFD"), *dlpack.TYPE_CODES]
        self._dtypes = {getattr(torch, d.name): d for d in dtypes if hasattr(torch, d.name)}
        self._own_dtypes = {dtype: own for own, dtype in self._dtypes.items()}
        # The public way to the stream takes longer than a launch.
        self._raw_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )

    def stream(self) -> int:
        return self._raw_stream(self.gpu.ordinal)

    def allocate(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        own = self._own_dtypes.get(dtype) or self._own_dtypes[unsigned(dtype)]
        # torch parses a size much sooner by name.
        tensor = self._torch.empty(size=shape, dtype=own, device=self._place)
        return self._allocated(tensor, tensor.data_ptr(), shape, dtype)

    def _retain(self, memory: Memory, stream: int) -> None:
        if memory.home is not self:
            return super()._retain(memory, stream)
        # Unlike an event, this is allowed while a graph is captured.
        memory.owner.record_stream(self._torch.cuda.current_stream(self._place))

    def view(self, tensor: Any) -> DeviceArray:
        """The tensor has passed `TensorChecks.plain`."""
        dtype = self._dtypes.get(tensor.dtype)
        if dtype is None:
            raise BufferError(f"this one holds {tensor.dtype}")
        address, strides = tensor.data_ptr(), None
        if address % dtype.itemsize:
            raise BufferError(f"this one is not aligned to its {dtype.itemsize}-byte items")
        if not tensor.is_contiguous():
            strides = tuple(map(dtype.itemsize.__mul__, tensor.stride()))
        return DeviceArray(Memory(tensor, self), address, tuple(tensor.shape), dtype, strides)

    def export(self, array: DeviceArray) -> Any:
        if array.memory.home is not self:
            array = self.clone(array)
        if not array.is_view:
            return array.memory.owner
        torch, itemsize = self._torch, array.dtype.itemsize
        storage = array.memory.owner.untyped_storage()
        dtype = self._own_dtypes.get(array.dtype, torch.uint8)
        offset = (array.address - storage.data_ptr()) // itemsize
        steps = [stride // itemsize for stride in array.strides]
        # Unlike a view, such a tensor may be changed in place after an autograd function made it.
        return torch.empty(0, dtype=dtype, device=self._place).set_(
            storage, offset, array.shape, steps
        )

    def for_tracing(self, arrays: tuple[DeviceArray | None, ...]) -> tuple[Any, ...]:
        return tuple([array and self.export(array) for array in arrays])


class CuPyGpu(CudaDevice):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._cupy = sys.modules["cupy"]

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.gpu.ordinal).ptr)

    def allocate(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        with self._cupy.cuda.Device(self.gpu.ordinal):
            array = self._cupy.empty(shape, unsigned(dtype))
        # CuPy destroys a stream along with its object, and a later reader must wait for this one.
        stream = self._cupy.cuda.get_current_stream(self.gpu.ordinal)
        owner = types.SimpleNamespace(data=array.data, stream=stream)
        return self._allocated(owner, array.data.ptr, shape, dtype)

    def view(self, array: Any) -> DeviceArray:
        return DeviceArray(
            Memory(array, self), array.data.ptr, array.shape, array.dtype, array.strides
        )

    def export(self, array: DeviceArray) -> Any:
        array = self.owned(array)
        first = array.memory.owner.data
        dtype = UINT8 if is_small_float(array.dtype) else array.dtype
        with self._cupy.cuda.Device(self.gpu.ordinal):
            pointer = first + (array.address - first.ptr)
            return self._cupy.ndarray(array.shape, dtype, pointer, array.strides)


class NumbaGpu(CudaDevice):
    """Numba has no current stream: each array is bound to one, and so are the results."""

    #: Whether results may be in use on streams that we know nothing of.
    _has_hidden_streams = False

    def __init__(self, ordinal: int, stream: Any = 0) -> None:
        super().__init__(ordinal)
        self._stream = stream

    def stream(self) -> int:
        return int(self._stream)

    def allocate(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        size = max(math.prod(shape), 1) * dtype.itemsize
        stream = None if self._has_hidden_streams else self._stream
        allocation = _driver.Allocation(self.gpu, size, stream)
        return self._allocated(allocation, allocation.address, shape, dtype)

    def export(self, array: DeviceArray) -> Any:
        with self.gpu:
            return as_numba_array(array, self._stream)


def _view_of_numba(array: Any) -> DeviceArray:
    # Its `__cuda_array_interface__` has no names for bfloat16 and the 8-bit floats.
    address = array.device_ctypes_pointer.value or 0
    home = NumbaGpu(_driver.ordinal_of(address), array.stream)
    shape, strides = (tuple(map(int, numbers)) for numbers in (array.shape, array.strides))
    return DeviceArray(Memory(array, home), address, shape, array.dtype, strides)


def _view_by_interface(value: Any) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it is masked")
    (address, read_only), strides = interface["data"], interface.get("strides")
    home = NumbaGpu(_driver.ordinal_of(address), interface.get("stream") or 0)
    memory = Memory(value, home, not read_only, borrowed=True)
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    strides = tuple(map(int, strides)) if strides else None
    return DeviceArray(memory, int(address), shape, dtype, strides)


class ForeignGpu(NumbaGpu):
    """For JAX and other libraries that keep their streams to themselves, and speak DLPack."""

    _has_hidden_streams = True

    def __init__(self, ordinal: int, from_dlpack: Callable[[Any], Any]) -> None:
        super().__init__(ordinal)
        self._from_dlpack = from_dlpack

    def export(self, array: DeviceArray) -> Any:
        return export_through(self._from_dlpack, array, functools.partial(_Producer, self.gpu))


def _view_by_dlpack(value: Any) -> DeviceArray:
    capsule = dlpack.request(value, stream=LEGACY_STREAM)
    tensor, from_dlpack = dlpack.tensor_in(capsule), from_dlpack_of(value)
    home = ForeignGpu(tensor.device_id, from_dlpack) if from_dlpack else NumbaGpu(tensor.device_id)
    dtype, axes = tensor.dtype, range(tensor.ndim)
    shape = tuple(tensor.shape[i] for i in axes)
    strides = tuple(tensor.strides[i] * dtype.itemsize for i in axes) if tensor.strides else None
    memory = Memory(capsule, home, not dlpack.is_read_only(capsule), borrowed=True)
    return DeviceArray(memory, (tensor.data or 0) + tensor.byte_offset, shape, dtype, strides)


class _Producer:
    """Offers an array through DLPack. NumPy makes the capsule, and never reads the memory."""

    def __init__(self, gpu: _driver.Gpu, array: DeviceArray) -> None:
        self._gpu, self._array = gpu, array

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_TYPES[0], self._gpu.ordinal

    def __dlpack__(self, stream: int | None = None, max_version: Any = None, **_: Any) -> Any:
        if stream not in (None, -1, LEGACY_STREAM):
            self._gpu.order(0, int(stream))
        array = self._array
        interface = {
            "version": 3,
            "data": (array.address, False),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": unsigned(array.dtype).str,
        }
        holder = types.SimpleNamespace(__array_interface__=interface, array=array)
        offered = dlpack.as_producer(np.asarray(holder).view(array.dtype))
        capsule = offered.__dlpack__(max_version=max_version)
        tensor = dlpack.tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule
