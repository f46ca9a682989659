"""A strided view of device memory, with the part of NumPy's interface that the package uses."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nbquant._blocks import Shape


class Memory(NamedTuple):
    #: The object that keeps the memory alive.
    owner: Any
    #: The `CudaDevice` whose stream orders the work on it.
    home: Any
    writeable: bool = True
    #: Whether its library could reuse it, once the owner is gone, before our kernels have run.
    borrowed: bool = False


class Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


class DeviceArray:
    """`strides` are in bytes, and None is C order."""

    __slots__ = ("address", "dtype", "memory", "shape", "size", "strides")

    def __init__(
        self, memory: Memory, address: int, shape: Shape, dtype: np.dtype, strides: Shape | None
    ) -> None:
        self.memory = memory
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def flags(self) -> Flags:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        is_dense = (
            self.strides == dense
            or not self.size
            or all(
                n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
            )
        )
        return Flags(is_dense, self.memory.writeable)

    def transpose(self, order: tuple[int, ...]) -> DeviceArray:
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return DeviceArray(self.memory, self.address, shape, self.dtype, strides)

    def reshape(self, shape: Shape | int) -> DeviceArray:
        """Never copies: raises ValueError where NumPy would."""
        like = self._stand_in().reshape(shape, copy=False)
        return DeviceArray(self.memory, self.address, like.shape, self.dtype, like.strides)

    def view(self, dtype: np.dtype) -> DeviceArray:
        like = self if dtype.itemsize == self.dtype.itemsize else self._stand_in().view(dtype)
        return DeviceArray(self.memory, self.address, like.shape, dtype, like.strides)

    def _stand_in(self) -> np.ndarray:
        """A NumPy array of this layout, to work out views with. Its elements must not be read."""
        return np.lib.stride_tricks.as_strided(
            np.empty(1, f"u{self.dtype.itemsize}"), self.shape, self.strides
        )
