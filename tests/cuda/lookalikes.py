"""Arrays that say they are on a GPU, over host memory that the simulator can reach."""

import contextlib
import math
import types

import numpy as np

from nbquant._backend import dlpack


class Interface:
    """An array of some library that only has `__cuda_array_interface__`."""

    def __init__(self, host, keep=None, **more):
        self.shape, self.dtype, self._keep = host.shape, host.dtype, (host, keep)
        self.__cuda_array_interface__ = {**host.__array_interface__, **more}


class Shared:
    """An array of a library that only speaks DLPack, as JAX does, and works on stream 77."""

    def __init__(self, host):
        self.host, self.shape, self.asked_for = host, host.shape, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, max_version=None):
        self.asked_for.append(stream)
        capsule = dlpack.as_producer(self.host).__dlpack__(max_version=max_version)
        dlpack.tensor_in(capsule).device_type = 2
        return capsule

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=self._from_dlpack)

    @classmethod
    def _from_dlpack(cls, producer):
        capsule = producer.__dlpack__(stream=77, max_version=(1, 0))
        tensor = dlpack.tensor_in(capsule)
        assert (tensor.device_type, tensor.device_id) == producer.__dlpack_device__() == (2, 0)
        tensor.device_type = 1
        return cls(dlpack.to_numpy(dlpack.Offer(capsule)))


def cupy_module(memory, current_stream):
    """The part of CuPy that the back end calls."""

    class Pointer:
        def __init__(self, block, offset=0):
            self.block, self.offset, self.ptr = block, offset, block.ctypes.data + offset

        def __add__(self, offset):
            return Pointer(self.block, self.offset + offset)

    class Array:
        __cuda_array_interface__ = None
        device = types.SimpleNamespace(id=0)

        def __init__(self, shape, dtype, memptr, strides=None):
            self.host = np.ndarray(shape, dtype, memptr.block, memptr.offset, strides)
            self.data, self.shape, self.dtype = memptr, shape, self.host.dtype
            self.strides = self.host.strides

    def empty(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return Array(shape, dtype, Pointer(memory.allocate(size)))

    cuda = types.SimpleNamespace(
        Device=contextlib.nullcontext,
        get_current_stream=lambda ordinal: types.SimpleNamespace(ptr=current_stream()),
    )
    return types.SimpleNamespace(ndarray=Array, empty=empty, cuda=cuda)
