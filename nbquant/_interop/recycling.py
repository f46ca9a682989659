"""Reuses the memory of large results.

A training step frees several large arrays together, so `malloc` hands them back to the system. The
next step then spends longer on page faults than in its kernels.
"""

import math
import weakref

import numpy as np

from nbquant._base.blocks import Shape
from nbquant._base.dtypes import UINT8
from nbquant._base.switches import REUSE_MEMORY
from nbquant.cpu._caches import aligned_empty

SMALLEST_RECYCLED = 1 << 20
#: The most memory that is kept for reuse.
_KEPT_BYTES = 64 << 20

#: Oldest first. A finalizer can run in any thread at any time, even within the functions here, so
#: there is no lock: each block is claimed by one atomic operation.
_idle: dict[int, np.ndarray] = {}


def recycled_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if not (REUSE_MEMORY and SMALLEST_RECYCLED <= size <= _KEPT_BYTES):
        return aligned_empty(shape, dtype)
    block = _claim(size)
    # Views keep `loan` alive, not just `block`, because its own base is not an array.
    loan = np.frombuffer(block.data, dtype)
    weakref.finalize(loan, _keep, block).atexit = False
    return loan.reshape(shape)


def _claim(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if block.size == size and _idle.pop(key, None) is block:
            return block
    return aligned_empty((size,), UINT8)


def _keep(block: np.ndarray) -> None:
    _idle[id(block)] = block
    total = 0
    for key, idle in reversed(_idle.copy().items()):
        total += idle.size
        if total > _KEPT_BYTES:
            _idle.pop(key, None)
