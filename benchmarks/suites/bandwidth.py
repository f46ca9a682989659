"""Bytes per second on 8192 x 8192 values, as a share of the best threaded copy or read."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np

import nbquant as nq
from benchmarks.data import normal
from benchmarks.harness import Call, Case, Contest

SHAPE = (8192, 8192)
_GROUPS = nq.Scheme("int4", "symmetric", block=128)


def cases() -> Iterator[Case]:
    def x() -> np.ndarray:
        return normal(SHAPE)

    def dy() -> np.ndarray:
        return normal(SHAPE, seed=1)

    qp = nq.QParams("uint8", 0.03, 128)
    elementwise = {
        "quantize": lambda: (nq.quantize, x(), qp),
        "dequantize": lambda: (nq.dequantize, nq.quantize(x(), qp), qp),
        "fake-quantize": lambda: (nq.fake_quantize, x(), qp),
        "fake-quantize, bfloat16": lambda: (nq.fake_quantize, normal(SHAPE, "bfloat16"), qp),
        "gradient mask": lambda: (nq.gradient_mask, x(), qp),
        "apply mask": lambda: (nq.apply_mask, dy(), x() > 0),
        "fake-quantize backward": lambda: (nq.fake_quantize_backward, dy(), x(), qp),
        "float8 quantize": lambda: (nq.quantize, x(), nq.QParams("float8_e4m3fn", 0.01)),
    }
    blockwise = {
        "dynamic fake-quantize, groups of 128": lambda: (nq.fake_quantize_dynamic, x(), _GROUPS),
        "dynamic fake-quantize, MXFP4": lambda: (nq.fake_quantize_dynamic, x(), nq.MXFP4),
        "pack 4 bits": lambda: (nq.pack, nq.quantize_dynamic(x(), _GROUPS).codes, 4),
        "unpack 4 bits": lambda: (nq.unpack, nq.pack(x() > 0, 4), 4, SHAPE[1]),
    }
    for layout in ("rowwise8", "rowwise4", "q8_0", "q4_0"):
        blockwise[f"{layout} encode"] = lambda name=layout: (nq.encode, x(), name)
        blockwise[f"{layout} decode"] = lambda name=layout: (nq.decode, nq.encode(x(), name), name)
    yield Case("min-max", 0.85, minmax)
    for target, calls in ((0.85, elementwise), (0.6, blockwise)):
        for name, make_call in calls.items():
            yield Case(name, target, partial(against_copy, make_call))


def against_copy(make_call: Callable[[], tuple[Any, ...]]) -> Contest:
    function, *arguments = make_call()
    out = function(*arguments)
    moved = sum(array.nbytes for array in (*arguments, out) if isinstance(array, np.ndarray))
    source = normal(SHAPE).reshape(-1)
    destination = np.empty_like(source)
    peers = {
        "memcpy": _on_threads(np.copyto, destination, source),
        "copy loop": partial(_copy_loop(), destination, source),
    }
    shares = dict.fromkeys(peers, moved / (2 * source.nbytes))
    return Contest(partial(function, *arguments, out=out), peers, shares)


def minmax() -> Contest:
    words = normal(SHAPE).reshape(-1).view(np.int32)
    peers = {"NumPy max": _on_threads(np.max, words), "read loop": partial(read_loop(), words)}
    return Contest(partial(nq.minmax, normal(SHAPE)), peers)


def _on_threads(function: Callable[..., object], *arrays: np.ndarray) -> Call:
    threads = numba.config.NUMBA_NUM_THREADS
    pool, parts = ThreadPoolExecutor(threads), [np.array_split(a, threads) for a in arrays]
    return lambda: list(pool.map(function, *parts))


@functools.cache
def _copy_loop() -> Any:
    @numba.njit(parallel=True)
    def copy(destination: np.ndarray, source: np.ndarray) -> None:
        for i in numba.prange(source.size):
            destination[i] = source[i]

    return copy


@functools.cache
def read_loop() -> Any:
    @numba.njit(parallel=True)
    def read(words: np.ndarray) -> int:
        total = 0
        for i in numba.prange(words.size):
            total += words[i]
        return total

    return read
