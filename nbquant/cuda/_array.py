"""A strided view of device memory, with the part of NumPy's interface that the package uses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbquant._base.blocks import Shape


@dataclass(slots=True, eq=False)
class Memory:
    #: The object that keeps the memory alive.
    owner: Any
    #: The `CudaDevice` whose stream orders the work on it.
    home: Any
    writeable: bool = True
    #: Whether its library could reuse it, once the owner is gone, before our kernels have run.
    borrowed: bool = False
    #: For our own allocations, such as scales: the stream that writes it and takes it back.
    stream: int | None = None
    #: The `Graph` in whose capture we allocated it, which answers for its life in replays.
    graph: Any = None
    #: The other streams that have waited for it to be written.
    readers: tuple[int, ...] = ()


class Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool


_ORDINARY = Flags(True, True)


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


class DeviceArray:
    """`strides` are in bytes, and None is C order."""

    __slots__ = ("address", "dtype", "is_view", "memory", "own_strides", "shape")

    def __init__(
        self,
        memory: Memory,
        address: int,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape | None = None,
        is_view: bool = False,
    ) -> None:
        self.memory = memory
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.own_strides = strides
        #: Whether the memory's owner may have another shape or order.
        self.is_view = is_view

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        return self.own_strides or dense_strides(self.shape, self.dtype.itemsize)

    @property
    def flags(self) -> Flags:
        is_dense, writeable = self.own_strides is None or self._has_no_gaps(), self.memory.writeable
        return _ORDINARY if is_dense and writeable else Flags(is_dense, writeable)

    def _has_no_gaps(self) -> bool:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense, strict=True)
        return (
            self.own_strides == dense or not self.size or all(n == 1 or a == b for n, a, b in axes)
        )

    def __getitem__(self, index: tuple[slice, ...]) -> DeviceArray:
        whole = self._stand_in()
        part = whole[index]
        address = self.address + part.ctypes.data - whole.ctypes.data
        return DeviceArray(self.memory, address, part.shape, self.dtype, part.strides, True)

    def transpose(self, order: tuple[int, ...]) -> DeviceArray:
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return self._view(shape, self.dtype, strides)

    def reshape(self, shape: Shape | int) -> DeviceArray:
        """Never copies: raises ValueError where NumPy would."""
        if shape == self.shape:
            return self
        if self.own_strides is None and type(shape) is tuple and math.prod(shape) == self.size:
            return self._view(shape, self.dtype, None)
        like = self._stand_in().reshape(shape, copy=False)
        return self._view(like.shape, self.dtype, like.strides)

    def view(self, dtype: np.dtype) -> DeviceArray:
        if dtype.itemsize == self.dtype.itemsize:
            return self._view(self.shape, dtype, self.own_strides)
        like = self._stand_in().view(dtype)
        return self._view(like.shape, dtype, like.strides)

    def _view(self, shape: Shape, dtype: np.dtype, strides: Shape | None) -> DeviceArray:
        return DeviceArray(self.memory, self.address, shape, dtype, strides, True)

    def _stand_in(self) -> np.ndarray:
        """A NumPy array of this layout, to work out views with. Its elements must not be read."""
        return np.lib.stride_tricks.as_strided(
            np.empty(1, f"u{self.dtype.itemsize}"), self.shape, self.strides
        )
