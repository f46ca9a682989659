"""Unfolds planar float images into the matrix that BLAS multiplies, and folds gradients back.

The matrix has a row for each channel and tap, and a column for each output pixel. These kernels
stay on one thread: idle threads of BLAS and of Numba spin, and would slow each other.
"""

import math
from typing import Any

import numpy as np

from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, Static, clamp, concatenate, constant, static, traced
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._target import WIDTH
from nbquant.nn._window import Window
from nbquant.nn._workspace import workspace


def unfold(x: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """The matrix of each group of dense images. Padding is 0. It lasts until the next call."""
    count, channels = x.shape[:2]
    pixels = count * math.prod(window.positions)
    if count == 1 and all(span[1:] == (1, 1, 1, 0, span.size) for span in window):
        return x.reshape(groups, -1, pixels)
    size = channels * window.rows.taps * window.columns.taps * pixels
    memory = workspace("matrix", size + WIDTH, x.dtype)
    stride = window.columns.stride
    move = _Unfold(WIDTH if stride <= 2 else 1, stride == 2)
    launch(1, 0, bind(_visit_runs, move, window, count, channels, x, memory))
    return memory[:-WIDTH].reshape(groups, -1, pixels)


def fold(matrix: np.ndarray, window: Window, shape: tuple[int, ...]) -> np.ndarray:
    """The adjoint of `unfold`: each pixel is the sum of the elements that it would be copied to."""
    x = np.zeros(shape, matrix.dtype)
    move = _Fold(WIDTH if window.columns.stride == 1 else 1)
    launch(1, 0, bind(_visit_runs, move, window, *shape[:2], x, matrix))
    return x


@static
class _Unfold(Static):
    """Stores whole vectors. What passes the end of a run is overwritten by the next."""

    width: int
    every_other: bool

    def clear(self, matrix: Buffer, at: Lanes) -> None:
        matrix.store(at, constant(0, matrix.dtype).broadcast(self.width))

    def move(self, x: Buffer, pixel: Lanes, matrix: Buffer, at: Lanes, count: Lanes) -> None:
        width = self.width
        if self.every_other:
            reach = 2 * count - 1
            halves = (x.load(pixel + n, width, clamp(reach - n, 0, width)) for n in (0, width))
            matrix.store(at, concatenate(*halves)[::2])
        else:
            matrix.store(at, x.load(pixel, width, count if width > 1 else None))


@static
class _Fold(Static):
    width: int

    def clear(self, matrix: Buffer, at: Lanes) -> None:
        pass

    def move(self, x: Buffer, pixel: Lanes, matrix: Buffer, at: Lanes, count: Lanes) -> None:
        limit = count if self.width > 1 else None
        x.store(pixel, x.load(pixel, self.width, limit) + matrix.load(at, self.width, limit), limit)


def _visit_runs(
    task: int, move: Any, window: Any, count: int, channels: int, x: Any, matrix: Any
) -> None:
    """A run is what one tap sees along one row of the output."""
    height, taps_y, stride_y, dilation_y, top, rows = window[0]
    width, taps_x, stride_x, dilation_x, left, columns = window[1]
    lanes, run = _width(move), 0
    for line in range(channels * taps_y):
        channel, tap_y = divmod(line, taps_y)
        for tap_x in range(taps_x):
            x0 = tap_x * dilation_x - left
            first = min(max(-(x0 // stride_x), 0), columns)
            stop = min(max(-((x0 - width) // stride_x), first), columns)
            for batch in range(count):
                for row in range(rows):
                    y = row * stride_y + tap_y * dilation_y - top
                    end = stop if 0 <= y < height else first
                    pixel = ((batch * channels + channel) * height + y) * width + x0
                    at = 0
                    while at < first:
                        _clear(move, matrix, run + at)
                        at += lanes
                    at = first
                    while at < end:
                        _move(
                            move, x, pixel + at * stride_x, matrix, run + at, min(end - at, lanes)
                        )
                        at += lanes
                    while at < columns:
                        _clear(move, matrix, run + at)
                        at += lanes
                    run += columns


@traced
def _width(move: Any) -> Lanes:
    return constant(move.width, INT64)


@traced
def _clear(move: Any, matrix: Buffer, at: Lanes) -> None:
    move.clear(matrix, at)


@traced
def _move(move: Any, x: Buffer, pixel: Lanes, matrix: Buffer, at: Lanes, count: Lanes) -> None:
    move.move(x, pixel, matrix, at, count)
