"""Every undocumented name of numba-cuda that the package uses."""

import functools
import importlib
from typing import Any

import numpy as np
from cuda.bindings.driver import CUdeviceptr
from numba.cuda.cudadrv import devices, nvrtc
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer

from nbquant.cuda._array import DeviceArray

__all__ = ["DeviceNDArray", "as_numba_array", "load_arrays", "oldest_architecture"]


def as_numba_array(array: DeviceArray, stream: Any) -> Any:
    """It keeps the memory's owner alive. The array's context must be current."""
    address, size = CUdeviceptr(array.address), array.size * array.dtype.itemsize
    pointer = MemoryPointer(devices.get_context(), address, size, owner=array.memory.owner)
    return DeviceNDArray(array.shape, array.strides, array.dtype, stream, pointer)


def oldest_architecture() -> tuple[int, int]:
    """The lowest compute capability that the installed compiler serves."""
    return nvrtc.get_lowest_supported_cc()


@functools.cache
def load_arrays() -> None:
    """numba-cuda names `np.row_stack` while it loads, which NumPy 2.5 has dropped."""
    if not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # noqa: NPY201
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del np.row_stack  # noqa: NPY201
