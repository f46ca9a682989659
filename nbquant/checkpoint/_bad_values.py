"""Finds the value that keeps a tensor from being compressed."""

import math

import numpy as np

from nbquant.checkpoint._tensor import Tensor


def without_nan(tensor: Tensor) -> np.ndarray:
    """Infinities pass, since attention masks hold them."""
    array = tensor.read()
    if tensor.is_float and array.size:
        # A NaN's bits exceed those of the infinity of its sign. This needs no temporary array.
        for kind, infinity in (("i", math.inf), ("u", -math.inf)):
            bits = f"{kind}{array.itemsize}"
            if array.view(bits).max() > np.array(infinity, array.dtype).view(bits):
                raise bad_value(tensor, np.isnan(array))
    return array


def bad_value(tensor: Tensor, is_bad: np.ndarray) -> ValueError:
    index = tuple(map(int, np.unravel_index(is_bad.argmax(), tensor.shape)))
    value = "NaN" if np.isnan(tensor.read()[index]) else "an infinity"
    return ValueError(f"{tensor.name} holds {value} at index {index}")
