"""Scratch memory that each thread keeps between calls.

malloc hands megabytes back to the system as soon as they are freed, and faulting them in again can
take several times as long as a convolution.
"""

import threading

import numpy as np

from nbquant._base.dtypes import UINT8
from nbquant._base.switches import REUSE_MEMORY

SMALLEST_KEPT, _LARGEST_KEPT = 1 << 16, 5 << 20
_KEPT = threading.local()


def workspace(purpose: str, size: int, dtype: np.dtype) -> np.ndarray:
    """A flat, uninitialized array. The thread's next call for that `purpose` may overwrite it."""
    length = size * dtype.itemsize
    if not SMALLEST_KEPT <= length <= _LARGEST_KEPT or not REUSE_MEMORY:
        return np.empty(size, dtype)
    memory = getattr(_KEPT, purpose, None)
    if memory is None or memory.size < length:
        memory = np.empty(length, UINT8)
        setattr(_KEPT, purpose, memory)
    return memory[:length].view(dtype)
