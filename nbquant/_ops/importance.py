"""`importance=`: how much an error in each column matters."""

from typing import Any

import numpy as np

from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INTEGERS
from nbquant._interop.arrays import take_typed
from nbquant._ops.hessian import HasHessian, Hessian

#: The least that a column counts beside the most important of its block, for codes of 4 bits. It is
#: four times as much for each further bit up to 8, so that no column is given up for the last
#: of a step.
_LEAST = 2.0**-20


def checked_importance(importance: Any, hessian: Hessian | None = None) -> np.ndarray | None:
    """As float64, on the host. If it is None, that of any Hessian takes its place."""
    if importance is None:
        return None if hessian is None else hessian.importance
    if isinstance(importance, HasHessian):
        raise TypeError("importance must be an array, not an observer: give its .importance")
    device, array = take_typed("importance", importance, (*COMPUTE_DTYPE, *INTEGERS))
    if array.ndim != 1:
        raise ValueError(f"importance must have one axis, not shape {array.shape}")
    array = device.download(array).astype(FLOAT64)
    is_valid = np.isfinite(array) & (array >= 0)
    if not is_valid.all():
        at = int(is_valid.argmin())
        raise ValueError(f"importance must be finite and 0 or more, not {array[at]} at index {at}")
    return array


def relative_importance(
    importance: np.ndarray, columns: int, block: int | None, bits: int
) -> np.ndarray:
    """Beside the largest in each block, as float32, so that no sum overflows or vanishes."""
    if importance.size != columns:
        raise ValueError(
            f"importance must have a number for each of {columns} columns, not {importance.size}"
        )
    length = min(block or columns, columns) or 1
    blocks = np.pad(importance, (0, -columns % length)).reshape(-1, length)
    largest = blocks.max(1, keepdims=True)
    with np.errstate(under="ignore"):
        shares = np.divide(blocks, largest, out=np.ones_like(blocks), where=largest > 0)
    least = _LEAST * 4.0 ** (min(bits, 8) - 4)
    return np.maximum(shares, least).astype(FLOAT32).ravel()[:columns]
