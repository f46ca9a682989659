"""ggml's C quantizers, from conda-forge's llama.cpp, on as many threads as nbquant has.

`make peers` installs it beside the virtual environment. LLAMA_PREFIX names another conda prefix.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numba
import numpy as np

from benchmarks.harness import MissingPeerError

PREFIX = Path(os.environ.get("LLAMA_PREFIX", f"{sys.prefix}-llama"))
_THREADS = numba.config.NUMBA_NUM_THREADS
_POOL = ThreadPoolExecutor(_THREADS)


class _Traits(ctypes.Structure):
    """The start of `struct ggml_type_traits`."""

    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def build() -> str | None:
    """The package's version and build string, or None if it is not installed."""
    for record in PREFIX.glob("conda-meta/llama.cpp-*.json"):
        return record.stem.removeprefix("llama.cpp-").replace("-", " ")
    return None


def encode(x: np.ndarray, layout: str, importance: np.ndarray | None = None) -> np.ndarray:
    """`ggml_quantize_chunk` of a float32 matrix. `importance` has a float32 for each column."""
    library, (type_id, traits) = _library(), _type(layout)
    rows, columns = x.shape
    # ggml would abort the process.
    if columns % traits.block:
        raise ValueError(f"{layout} needs a multiple of {traits.block} columns, not {columns}")
    if importance is None and library.ggml_quantize_requires_imatrix(type_id):
        raise ValueError(f"{layout} needs importance")
    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"importance must have shape {(columns,)}, not {importance.shape}")
    data = np.empty((rows, columns // traits.block * traits.block_bytes), np.uint8)
    source, result = _address(x, np.float32), _address(data, np.uint8)
    weights = None if importance is None else _address(importance, np.float32)

    def encode_rows(first: int, count: int) -> None:
        start = first * columns
        library.ggml_quantize_chunk(type_id, source, result, start, count, columns, weights)

    _share_rows(encode_rows, rows)
    return data


def decode(data: np.ndarray, layout: str) -> np.ndarray:
    traits, (rows, row_bytes) = _type(layout)[1], data.shape
    if row_bytes % traits.block_bytes:
        raise ValueError(f"{layout} needs rows of {traits.block_bytes}-byte blocks")
    columns = row_bytes // traits.block_bytes * traits.block
    x = np.empty((rows, columns), np.float32)
    source, result = _address(data, np.uint8), _address(x, np.float32)

    def decode_rows(first: int, count: int) -> None:
        traits.to_float(source + first * row_bytes, result + first * x.strides[0], count * columns)

    _share_rows(decode_rows, rows)
    return x


@functools.cache
def _library() -> ctypes.CDLL:
    paths = [PREFIX / "lib" / f"libggml-base.{suffix}" for suffix in ("so", "dylib")]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise MissingPeerError(f"no ggml in {PREFIX}: `make peers` installs it with micromamba")
    library = ctypes.CDLL(str(path))
    library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
    library.ggml_quantize_requires_imatrix.restype = c_bool
    chunk = library.ggml_quantize_chunk
    chunk.argtypes = c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
    chunk.restype = c_size_t
    return library


@functools.cache
def _type(layout: str) -> tuple[int, _Traits]:
    from gguf import GGMLQuantizationType

    library, type_id = _library(), GGMLQuantizationType[layout.upper()].value
    # Some types build tables first, for seconds.
    library.ggml_quantize_init(type_id)
    return type_id, library.ggml_get_type_traits(type_id).contents


def _address(array: np.ndarray, dtype: type) -> int:
    if array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(f"ggml needs a contiguous array of {np.dtype(dtype)}")
    return array.ctypes.data


def _share_rows(work: Callable[[int, int], None], rows: int) -> None:
    """ctypes releases the GIL. This thread takes a share too, so one fewer must be woken."""
    most = max(1, -(-rows // _THREADS))
    others = [_POOL.submit(work, row, min(most, rows - row)) for row in range(most, rows, most)]
    work(0, min(most, rows))
    for future in others:
        future.result()
