"""A user's loop over `scalar_functions`, beside the same work as separate passes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numba import njit, prange

import nbquant as nq
from benchmarks.data import normal
from benchmarks.harness import Case, Contest

_SCALE = 0.02


def cases() -> Iterator[Case]:
    for format in ("uint8", "float8_e4m3fn", "nf4"):
        yield Case(f"ReLU and quantize to {format}", 1.0, partial(contest, format))


@njit(parallel=True)
def _relu(x: np.ndarray, y: np.ndarray) -> None:
    for i in prange(x.size):
        y[i] = max(x[i], np.float32(0))


def contest(format: str) -> Contest:
    f, qp = nq.scalar_functions(format), nq.QParams(format, _SCALE)
    x = normal().ravel()
    y, codes, fused_codes = (
        np.empty_like(x),
        np.empty(x.size, qp.format.dtype),
        np.empty(x.size, "u1"),
    )

    @njit(parallel=True)
    def fused(x: np.ndarray, scale: float, codes: np.ndarray) -> None:
        for i in prange(x.size):
            codes[i] = f.quantize(max(x[i], np.float32(0)), scale)

    def unfused() -> None:
        _relu(x, y)
        nq.quantize(y, qp, out=codes)

    ours = partial(fused, x, _SCALE, fused_codes)
    ours()
    unfused()
    np.testing.assert_array_equal(fused_codes, codes.view("u1"))
    return Contest(ours, {"a parallel ReLU, then nq.quantize": unfused})
