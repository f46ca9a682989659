"""A tensor that a file lists, before it is read."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")

#: Telling modules apart takes time and memory that grow with the square of a name.
_LONGEST_NAME = 1000
_MOST_NAME_PARTS = 64
#: NumPy's limits. It applies the second to the axes of an empty array too.
_MOST_AXES = 64
_MOST_VALUES = sys.maxsize // np.dtype(np.float64).itemsize


@dataclass(frozen=True)
class Tensor:
    name: str
    #: One of `FLOATS`, or else whatever the file calls it.
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """One row for each output channel. A vector is a single row."""
        if len(self.shape) < 2:
            return 1, self.size
        return self.shape[0], math.prod(self.shape[1:])


def check_name(name: str, path: Path) -> None:
    if len(name) > _LONGEST_NAME or name.count(".") >= _MOST_NAME_PARTS:
        raise ValueError(
            f"{path} has a name beyond the limit of {_LONGEST_NAME:,} characters "
            f"in {_MOST_NAME_PARTS} dotted parts: {name[:60]}..."
        )


def check_shape(shape: tuple[int, ...], what: str) -> None:
    if len(shape) > _MOST_AXES:
        raise ValueError(f"{what} has {len(shape):,} axes, and the limit is {_MOST_AXES}")
    if any(n < 0 or isinstance(n, bool) for n in shape):
        raise ValueError(f"{what} is damaged: its shape must be of lengths, 0 or more")
    if math.prod(n or 1 for n in shape) > _MOST_VALUES:
        raise ValueError(f"{what} has a shape beyond the limit of {_MOST_VALUES:,} values")
