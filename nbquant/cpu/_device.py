"""The host as a `Device`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._backend.device import Device
from nbquant._base.blocks import Shape
from nbquant.cpu._caches import aligned_empty
from nbquant.cpu._planner import CpuPlanner


class CpuDevice(Device):
    """`wrap` turns a NumPy result into the caller's array type."""

    name = "cpu"
    is_host = True
    planner = CpuPlanner

    def __init__(self, wrap: Callable[[np.ndarray], Any] | None = None) -> None:
        self._wrap = wrap

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return aligned_empty(shape, dtype)

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        np.copyto(destination, source)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def export(self, array: np.ndarray) -> Any:
        return array if self._wrap is None else self._wrap(array)


HOST = CpuDevice()
