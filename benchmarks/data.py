"""Seeded inputs, and the same arrays as tensors."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

SHAPE = (1024, 4096)


@functools.lru_cache(maxsize=4)
def normal(shape: tuple[int, ...] = SHAPE, dtype: Any = "float32", seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def as_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def as_numpy(tensor: Any) -> np.ndarray:
    """A quantized tensor gives its codes."""
    import torch

    tensor = tensor.int_repr() if tensor.is_quantized else tensor.detach()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.flatten().view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
