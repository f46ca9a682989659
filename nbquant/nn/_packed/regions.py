"""All of a packed weight is one array of bytes, its *data*. A *region* is an array within that.

So a kernel is given one address for a weight, and a torch module keeps it in one buffer.
"""

from typing import Any, NamedTuple

import numpy as np

from nbquant._base.dtypes import UINT8, is_small_float
from nbquant._lanes import Buffer, Static, static
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn._sums import round_up


@static
class Items(Static):
    dtype: np.dtype


class Region(NamedTuple):
    items: Items
    #: In bytes, and in items.
    start: Any
    size: Any

    def of(self, data: np.ndarray) -> np.ndarray:
        return np.ndarray(self.size, self.items.dtype, data, self.start)


class Room:
    """Hands out regions, one after another. Each starts on a cache line."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, size: int, dtype: np.dtype) -> Region:
        region = Region(Items(dtype), self.nbytes, size)
        self.nbytes += round_up(size * dtype.itemsize, CACHE_LINE)
        return region


def with_buffers(operand: Any, data: Buffer) -> Any:
    """In a kernel: nested tuples, with a buffer in the place of each region."""
    if isinstance(operand, Region):
        dtype = operand.items.dtype
        dtype = UINT8 if dtype.itemsize == 1 and is_small_float(dtype) else dtype
        return Buffer(data.address(operand.start), dtype, operand.size)
    if isinstance(operand, tuple):
        return tuple.__new__(type(operand), [with_buffers(item, data) for item in operand])
    return operand
