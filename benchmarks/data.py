"""Seeded inputs."""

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
