"""Loads and stores of lanes."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbquant._base.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, unsigned
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.halves import NARROW, WIDEN
from nbquant._lanes.numba_internals import alloca_once
from nbquant._lanes.values import Lanes, constant, iota, llvm_type


def as_index(number: Lanes | int) -> Lanes:
    if isinstance(number, Lanes) and number.width > 1:
        raise TypeError("the lanes share an index, so it cannot be a vector")
    return number.to(INT64) if isinstance(number, Lanes) else constant(number, INT64)


class Buffer:
    """A flat array in a traced function. `length` is None where it is not known.

    float16 and bfloat16 are loaded as float32, and rounded to nearest even when stored.
    `count` limits an access to the first lanes; the others touch no memory, and load as zero.
    """

    def __init__(self, pointer: Any, dtype: np.dtype, length: Lanes | None) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self.length = length
        self._stored = unsigned(dtype) if dtype in WIDEN or dtype == BOOL else dtype

    def load(self, index: Lanes | int, width: int = 1, count: Lanes | None = None) -> Lanes:
        lanes = Lanes(current_emitter().load(*self._access(index, width, count)), self._stored)
        return WIDEN[self.dtype](lanes) if self.dtype in WIDEN else lanes.to(self.dtype)

    def store(self, index: Lanes | int, lanes: Lanes, count: Lanes | None = None) -> None:
        if count is not None and count.known_integer() == 1:
            # With AVX-512, LLVM 22 would store all four bytes of a lane that was narrowed.
            lanes, count = lanes[0], None
        if self.dtype in NARROW:
            lanes = NARROW[self.dtype](lanes.to(FLOAT32))
        pointer, mask = self._access(index, lanes.width, count)
        current_emitter().store(pointer, lanes.to(self._stored).value, mask)

    def view(self, dtype: np.dtype, start: Lanes | int = 0) -> Buffer:
        """The memory from element `start` on, as another dtype."""
        length = self.length
        if length is not None:
            length = (length - as_index(start)) * self.dtype.itemsize // dtype.itemsize
        return Buffer(self.address(start), dtype, length)

    def address(self, index: Lanes | int) -> Any:
        builder = current_emitter().builder
        first = builder.bitcast(self.pointer, llvm_type(self._stored).as_pointer())
        return builder.gep(first, [as_index(index).value])

    def _access(self, index: Lanes | int, width: int, count: Lanes | None) -> tuple[Any, Any]:
        emitter = current_emitter()
        if self.length is not None:
            touched = as_index(width if count is None else count)
            emitter.check_bounds(as_index(index).value, touched.value, self.length.value)
        pointer_type = llvm_type(self._stored, width).as_pointer()
        mask = None if count is None else (iota(width) < count.to(INT32)).value
        return emitter.builder.bitcast(self.address(index), pointer_type), mask


def scratch(dtype: np.dtype, length: int) -> Buffer:
    """Uninitialized memory on the kernel's stack."""
    builder = current_emitter().builder
    memory = alloca_once(builder, llvm_type(UINT8), size=length * dtype.itemsize)
    memory.align = 64
    return Buffer(memory, dtype, as_index(length))
