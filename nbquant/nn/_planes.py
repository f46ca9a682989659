"""Depthwise float convolution of planar images, with vectors along the rows."""

from typing import Any

import numpy as np

from nbquant._base.dtypes import INT32
from nbquant._lanes import Buffer, Lanes, Static, clamp, current_emitter, iota, static, traced
from nbquant._lanes.values import llvm_type
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._target import WIDTH
from nbquant.nn._window import Window, taps_inside


def fits(window: Window) -> bool:
    """A line of taps is unrolled, and loads all the pixels that it strides over."""
    return window.columns.taps <= 9 and window.columns.stride <= 2


def convolve(w: np.ndarray, bias: np.ndarray, x: np.ndarray, y: np.ndarray, window: Window) -> None:
    """Fills `y`. All the arrays are dense."""
    line = _Taps(window.columns.taps, window.columns.stride)
    launch(len(x) * len(bias), y.size, bind(_convolve_plane, line, window, w, bias, x, y))


@static
class _Taps(Static):
    taps: int
    stride: int


#: The rows that are finished before the next vector of columns, whose masks are then reused.
_BAND = 32


def _convolve_plane(plane: int, line: Any, window: Any, w: Any, bias: Any, x: Any, y: Any) -> None:
    height, taps_y, stride_y, dilation_y, top, rows = window[0]
    width, _, stride_x, dilation_x, left, columns = window[1]
    channel = plane % bias.size
    for band in range(0, rows, _BAND):
        for column in range(0, columns, WIDTH):
            x0 = column * stride_x - left
            masks, count = _masks(line, x0, dilation_x, width), min(columns - column, WIDTH)
            for row in range(band, min(band + _BAND, rows)):
                total = _start(bias, channel)
                tap, stop = taps_inside(window[0], row)
                while tap < stop:
                    at = (plane * height + row * stride_y + tap * dilation_y - top) * width + x0
                    total = _add(line, total, w, channel * taps_y + tap, x, at, dilation_x, masks)
                    tap += 1
                _store(y, (plane * rows + row) * columns + column, total, count)


@traced
def _start(bias: Buffer, channel: Lanes) -> Lanes:
    return bias.load(channel).broadcast(WIDTH)


@traced
def _masks(line: _Taps, x0: Lanes, dilation: Lanes, width: Lanes) -> tuple[Lanes, ...]:
    """For each tap, which of the pixels that a vector of outputs spans are within the row."""
    lanes, masks = iota(line.stride * WIDTH), []
    for tap in range(line.taps):
        start = x0 + tap * dilation
        first, stop = (clamp(edge - start, 0, lanes.width).to(INT32) for edge in (0, width))
        masks.append((lanes >= first) & (lanes < stop))
    return tuple(masks)


@traced
def _add(
    line: _Taps,
    total: Lanes,
    w: Buffer,
    w_line: Lanes,
    x: Buffer,
    at: Lanes,
    dilation: Lanes,
    masks: Any,
) -> Lanes:
    emitter, products = current_emitter(), []
    for tap, mask in enumerate(masks):
        vector_pointer = llvm_type(x.dtype, mask.width).as_pointer()
        pointer = emitter.builder.bitcast(x.address(at + tap * dilation), vector_pointer)
        pixels = Lanes(emitter.load(pointer, mask.value), x.dtype)[:: line.stride]
        products.append(pixels * w.load(w_line * line.taps + tap))
    return sum(products[1:], products[0]) + total


@traced
def _store(y: Buffer, at: Lanes, total: Lanes, count: Lanes) -> None:
    y.store(at, total, count)
