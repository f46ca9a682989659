"""The dtypes that the package names often."""

import functools

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
UINT32 = np.dtype(np.uint32)
UINT64 = np.dtype(np.uint64)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)

#: Each dtype that real values may have, and the dtype that they are computed in.
COMPUTE_DTYPE: dict[np.dtype, np.dtype] = {
    FLOAT16: FLOAT32,
    BFLOAT16: FLOAT32,
    FLOAT32: FLOAT32,
    FLOAT64: FLOAT64,
}

INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu")


@functools.cache
def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned integer dtype of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


@functools.cache
def signed(dtype: np.dtype) -> np.dtype:
    """The signed integer dtype of the same size."""
    return np.dtype(f"i{dtype.itemsize}")


def is_small_float(dtype: np.dtype) -> bool:
    """Whether this is a float of 8 bits or fewer. A library that lacks it gets uint8 bits."""
    return dtype.itemsize == 1 and dtype.kind not in "iub" and "float" in dtype.name
