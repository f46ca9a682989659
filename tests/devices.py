"""Where the `device` fixture keeps arrays, so that one suite tests every back end."""

import ctypes

import numpy as np


class Cpu:
    name = "cpu"

    def put(self, array):
        """A NumPy array on the device, with the same dtype and strides."""
        return array

    def get(self, array):
        """A result, as a NumPy array."""
        return np.asarray(array)


class Cuda:
    """Numba's arrays on the first GPU."""

    name = "cuda"

    def __init__(self):
        from nbquant.cuda import _driver, _libraries

        _driver.start()
        self._device = _libraries.NumbaGpu(0)

    def put(self, array):
        """Also keeps the array's place within a vector. Only the host has other byte orders,
        unaligned items and nested lists, so those become plain arrays."""
        from nbquant.cuda._array import DeviceArray

        array = np.asarray(array)
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
        first, end = np.lib.array_utils.byte_bounds(array)
        span = np.frombuffer(bytes(first % 16) + ctypes.string_at(first, end - first), np.uint8)
        copy = self._device.upload(span)
        address = copy.address + first % 16 + array.ctypes.data - first
        view = DeviceArray(copy.memory, address, array.shape, array.dtype, array.strides)
        return self._device.export(view)

    def get(self, array):
        """Keeps the strides, and needs no kernel."""
        if not hasattr(array, "__cuda_array_interface__"):
            return np.asarray(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
        address = array.__cuda_array_interface__["data"][0]
        self._device.gpu.read(span, address - before, int(array.stream))
        return np.ndarray(array.shape, array.dtype, span, before, array.strides)


class Ptx(Cuda):
    """The CUDA back end without a GPU: its compiled kernels run in an interpreter."""

    name = "ptx"

    def __init__(self):
        from tests.cuda import simulator

        self.driver = simulator.install()
        super().__init__()


DEVICES = {"cpu": Cpu, "ptx": Ptx, "cuda": Cuda}
