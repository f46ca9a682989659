"""Matrix products and factorizations, by the library that holds a device's arrays."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbquant._arithmetic.statistics import Squares
from nbquant._backend.device import Device, not_capturable
from nbquant._backend.job import Array, Job
from nbquant._base.blocks import Granularity, grid_of
from nbquant._base.checks import is_instance
from nbquant._base.dtypes import FLOAT32, FLOAT64
from nbquant._interop.arrays import take
from nbquant.cpu._launch import leaving_the_cores

#: An array of the library. Callers use only what NumPy, torch, CuPy and JAX have in common.
Matrix = Any


class Algebra:
    """NumPy's, on the host."""

    xp: Any = np
    #: The most precise float that the library has.
    widest = FLOAT64
    _PANEL = 128

    def __init__(self, device: Device) -> None:
        self.device = device

    def of(self, array: Array) -> Matrix:
        """One of the device's arrays, which the result may share memory with."""
        return self.device.download(array)

    def array(self, matrix: Matrix) -> Array:
        """The inverse of `of`, in C order."""
        return self.device.upload(np.asarray(matrix, order="C"))

    def cast(self, matrix: Matrix, dtype: np.dtype) -> Matrix:
        return matrix.astype(dtype, copy=False)

    def put(self, array: np.ndarray) -> Matrix:
        """A small array of the host."""
        return self.of(self.device.upload(array))

    def get(self, matrix: Matrix) -> np.ndarray:
        """The inverse of `put`, which waits for a GPU."""
        return self.device.download(self.array(matrix))

    def cholesky(self, matrix: Matrix, damping: np.ndarray) -> Matrix | None:
        """The lower factor of `matrix + diag(damping)`, or None unless that is positive definite.

        NumPy's own works in float64 on transposed copies, so it gets only the diagonal's squares.
        """
        lower = np.zeros(matrix.shape, matrix.dtype)
        for start in range(0, len(matrix), self._PANEL):
            own = slice(start, stop := start + self._PANEL)
            panel = lower[start:, :start] @ lower[own, :start].T
            np.subtract(matrix[start:, own], panel, out=panel)
            try:
                lower[own, own] = np.linalg.cholesky(panel[: self._PANEL] + np.diag(damping[own]))
                inverse = np.linalg.inv(lower[own, own].T)
            except np.linalg.LinAlgError:
                return None
            np.matmul(panel[self._PANEL :], inverse, out=lower[stop:, own])
        return lower if (lower.diagonal() > 0).all() else None

    def gram(self, x: Matrix) -> Matrix:
        """`x.T @ x`, of which NumPy computes only half."""
        return x.T @ x

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Those under which to compute.

        Idle threads of BLAS and of Numba spin, and would slow each other by more than a kernel
        gains from its threads.
        """
        with np.errstate(all="ignore"), leaving_the_cores():
            yield


class _Own(Algebra):
    """That of another library with NumPy's interface."""

    #: Below this many columns, a whole product is as quick as three parts of one.
    _SMALLEST_SPLIT = 512

    def __init__(self, device: Device, xp: Any, widest: np.dtype = FLOAT64) -> None:
        super().__init__(device)
        self.xp, self.widest = xp, widest

    def of(self, array: Array) -> Matrix:
        if self.device.is_host:
            array = np.require(array, requirements=["C", "A", "W"])
        return self.device.export(array)

    def array(self, matrix: Matrix) -> Array:
        return self.device.dense(take("a product", matrix)[1])

    def cholesky(self, matrix: Matrix, damping: np.ndarray) -> Matrix | None:
        try:
            lower = self.xp.linalg.cholesky(matrix + self.xp.diag(self.put(damping)))
        except getattr(self.xp.linalg, "LinAlgError", ()):
            return None
        return lower if (self.get(lower.diagonal()) > 0).all() else None

    def gram(self, x: Matrix) -> Matrix:
        if x.shape[1] < self._SMALLEST_SPLIT:
            return x.T @ x
        left, right = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        corner, xp = left.T @ right, self.xp
        halves = [self.gram(left), corner], [corner.T, self.gram(right)]
        return xp.vstack([xp.hstack(half) for half in halves])


class _Torch(_Own):
    def cast(self, matrix: Matrix, dtype: np.dtype) -> Matrix:
        return matrix.to(getattr(self.xp, dtype.name))

    def array(self, matrix: Matrix) -> Array:
        return super().array(matrix.contiguous())

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        kind = "cpu" if self.device.is_host else "cuda"
        with self.xp.no_grad(), self.xp.autocast(kind, enabled=False), np.errstate(all="ignore"):
            yield


class _Jax(_Own):
    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with sys.modules["jax"].default_matmul_precision("highest"):
            yield


def column_squares(device: Device, x: Array) -> np.ndarray:
    """Their sums, as float64 on the host. `x` is a matrix in C order."""
    (sums,) = device.run(Job(Squares(), (x,)), grid_of(x.shape, Granularity(axis=1)))
    return device.download(sums).reshape(-1)


def algebra_of(device: Device) -> Algebra:
    if device.graph():
        # A library that waited of its own accord would ruin the capture.
        raise not_capturable(
            "work with a Hessian, which waits for the GPU", "do it before or after the capture"
        )
    sample = device.export(device.allocate((0,), FLOAT32))
    if is_instance(sample, "torch", "Tensor"):
        return _Torch(device, sys.modules["torch"])
    if device.is_host:
        return Algebra(device)
    if is_instance(sample, "cupy", "ndarray"):
        return _Own(device, sys.modules["cupy"])
    if is_instance(sample, "jax", "Array"):
        return _Jax(device, sys.modules["jax.numpy"], FLOAT32)
    warnings.warn(
        f"a {type(sample).__name__} has no matrix products, so they are computed on the CPU: "
        "arrays of torch, CuPy and JAX stay on the GPU",
        RuntimeWarning,
        stacklevel=2,
    )
    return Algebra(device)
