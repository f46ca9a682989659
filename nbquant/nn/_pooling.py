"""Max and average pooling of quantized images."""

import functools
from typing import Any

import numpy as np

from nbquant._arithmetic.step import as_operand, from_operand
from nbquant._backend.job import Array
from nbquant._base import checks
from nbquant._base.dtypes import FLOAT32, INT32, UINT8
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayT, ImageLayout
from nbquant._lanes import Buffer, Lanes, Static, constant, maximum, static, traced
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams
from nbquant.cpu._compiler import bind, helper
from nbquant.cpu._launch import launch
from nbquant.cpu._target import WIDTH
from nbquant.nn import _images, _operands
from nbquant.nn._operands import Activation
from nbquant.nn._output import INT32_MAX, code_limits, nearest_code
from nbquant.nn._runners import Runner
from nbquant.nn._window import Padding, Pair, Sliding, Span, Window, pair, taps_inside


@eager
def qmax_pool2d(
    x: Quantized[ArrayT],
    kernel_size: int | Pair | None = None,
    *,
    stride: int | Pair | None = None,
    padding: Padding = 0,
    dilation: int | Pair = 1,
    layout: ImageLayout = "NCHW",
) -> Quantized[ArrayT]:
    """The largest code in each window, with the qparams of `x`. Padding never wins.

    Without `kernel_size` the window is the whole image. `stride` defaults to the window's size.
    Every window must hold a pixel of the image.

    The options are those of `QConv2d`. Raises `ValueError` if the window does not fit.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> x = nq.Quantized(np.int8([[[[1, 2], [3, 6]]]]), qp)
    >>> nq.nn.qmax_pool2d(x, 2).codes
    array([[[[6]]]], dtype=int8)
    """
    source = _operands.activation("x", x)
    images, window = _windowed(source, kernel_size, stride, padding, dilation, layout)
    _refuse_empty_windows(window, padding)
    lowest = source.affine.format.min + source.affine.lift
    y = _pool(_Largest(), (source.affine.lift, lowest), images, window, layout, images.dtype)
    return Quantized(source.device.export(y), x[1])


@eager
def qavg_pool2d(
    x: Quantized[ArrayT],
    kernel_size: int | Pair | None = None,
    *,
    stride: int | Pair | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    out_qparams: QParams | None = None,
    layout: ImageLayout = "NCHW",
) -> Quantized[ArrayT]:
    """The mean of each window, rounded to the nearest code of `out_qparams`, or of those of `x`.

    Without `kernel_size` the window is the whole image. `stride` defaults to the window's size.
    Padding counts as the value 0, unless `count_include_pad` is False: then every window must hold
    a pixel of the image.

    The options are those of `QConv2d`. Raises `ValueError` if the window does not fit.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> x = nq.Quantized(np.int8([[[[1, 2], [3, 6]]]]), qp)
    >>> nq.nn.qavg_pool2d(x, 2).codes
    array([[[[3]]]], dtype=int8)
    """
    source = _operands.activation("x", x)
    own, out = source.affine, _operands.output_affine(out_qparams) or source.affine
    images, window = _windowed(source, kernel_size, stride, padding, 1, layout)
    taps = window.rows.taps * window.columns.taps
    if taps * own.reach > INT32_MAX:
        raise ValueError(
            f"kernel_size must cover at most {INT32_MAX // own.reach} pixels, "
            f"whose sum fits int32, not {taps}"
        )
    ratio = as_operand(min(own.scale / out.scale, float(np.finfo(FLOAT32).max)), FLOAT32)
    if not checks.flag("count_include_pad", count_include_pad):
        _refuse_empty_windows(window, padding)
    least = taps if count_include_pad else 1
    params = (own.lift, own.zero + own.lift, least, ratio, *code_limits(out))
    y = _pool(_Mean(), params, images, window, layout, out.format.dtype)
    return Quantized(source.device.export(y), x[1] if out_qparams is None else out_qparams)


def _windowed(
    x: Activation, kernel_size: Any, stride: Any, padding: Any, dilation: Any, layout: Any
) -> tuple[np.ndarray, Window]:
    images = _images.as_images("x", x.codes, _images.checked_layout(layout))
    size = images.shape[2:]
    if 0 in size:
        raise ValueError(f"x must have pixels to pool, not shape {x.codes.shape}")
    kernel = pair("kernel_size", size if kernel_size is None else kernel_size)
    sliding = Sliding.checked(kernel, kernel if stride is None else stride, padding, dilation)
    return images, sliding.over("x", size)


def _refuse_empty_windows(window: Window, padding: Any) -> None:
    """No pixels have neither a largest nor a mean."""
    if _misses_image(window.rows) or _misses_image(window.columns):
        raise ValueError(
            f"padding must leave a pixel of the image in every window, but with {padding!r} and "
            f"kernel size {window.rows.taps, window.columns.taps} some hold only padding"
        )


def _misses_image(span: Span) -> bool:
    """Whether all the taps of some position are in the padding."""
    size, taps, stride, dilation, before, positions = span
    if before > (taps - 1) * dilation or (positions - 1) * stride - before >= size:
        return True
    # Taps that are further apart than the image is long can step over it.
    starts = range(-before, positions * stride - before, stride)
    return dilation > size and any(start % dilation >= size for start in starts)


@static
class _Largest(Static):
    """The params are the bits that make a code unsigned, and the lowest such code."""

    def start(self, params: Any) -> Lanes:
        return params[1].to(UINT8)

    def include(self, total: Lanes, codes: Lanes, params: Any) -> Lanes:
        return maximum(total, codes ^ params[0].to(UINT8))

    def finish(self, total: Lanes, covered: Lanes, params: Any) -> Lanes:
        return total ^ params[0].to(UINT8)


@static
class _LargestFloat(Static):
    def start(self, params: None) -> Lanes:
        return constant(-np.inf, FLOAT32)

    def include(self, total: Lanes, values: Lanes, params: None) -> Lanes:
        return maximum(total, values)

    def finish(self, total: Lanes, covered: Lanes, params: None) -> Lanes:
        return total


@static
class _Mean(Static):
    """The params begin with the bits that make a code unsigned."""

    def start(self, params: Any) -> Lanes:
        return constant(0, INT32)

    def include(self, total: Lanes, codes: Lanes, params: Any) -> Lanes:
        return total + (codes ^ params[0].to(UINT8)).to(INT32)

    def finish(self, total: Lanes, covered: Lanes, params: Any) -> Lanes:
        _, zero, least_divisor, ratio, *limits = params
        centered = (total - (covered * zero).to(INT32)).to(FLOAT32)
        # Dividing first keeps ties exact.
        mean = centered / maximum(covered, least_divisor).to(FLOAT32)
        return nearest_code(mean * from_operand(ratio, FLOAT32), *limits)


def _pool(
    kind: Static, params: Any, images: np.ndarray, window: Window, layout: str, dtype: np.dtype
) -> np.ndarray:
    y = _images.result_for(images, layout, (*images.shape[:2], *window.positions), dtype)
    _images.slide(functools.partial(_launch, kind, params), images, y, window)
    return _images.in_layout(y, layout)


def _launch(kind: Static, params: Any, x: np.ndarray, y: np.ndarray, window: Window) -> None:
    stage = bind(_pool_row, kind, params, window, x.shape[1], x.view(UINT8), y.view(UINT8))
    launch(len(y) * window.rows.positions, x.size // 4, stage)


def pool_floats(runner: Runner, x: Array, y: Array, channels: int, window: Window) -> None:
    """The largest in each window, for dense, interleaved float32 that has no NaN."""
    stage = bind(_pool_row, _LargestFloat(), None, window, channels, x, y)
    runner.launch(y.size // (channels * window.columns.positions), x.size, stage)


def _pool_row(
    task: int, kind: Any, params: Any, window: Any, channels: int, x: Any, out: Any
) -> None:
    height, _, _, dilation_y, _, rows = window[0]
    width, _, _, dilation_x, _, columns = window[1]
    batch, row = divmod(task, rows)
    top, lines = _covered(window[0], row)
    moves = (dilation_y * width * channels, dilation_x * channels)
    for column in range(columns):
        left, taps = _covered(window[1], column)
        read = ((batch * height + top) * width + left) * channels
        write = (task * columns + column) * channels
        for start in range(0, channels, _LANES):
            if channels < _LANES:
                _reduce(kind, params, x, read, (lines, taps), moves, out, write, channels)
            else:
                # A last vector overlaps the one before it.
                at = min(start, channels - _LANES)
                _reduce(kind, params, x, read + at, (lines, taps), moves, out, write + at, None)


_LANES = 64 if WIDTH == 16 else 16


@helper
def _covered(span: Any, position: int) -> tuple[int, int]:
    """Where the first tap that is within the image is, and how many there are."""
    _, _, stride, dilation, before, _ = span
    first, stop = taps_inside(span, position)
    return position * stride + first * dilation - before, stop - first


@helper
def _reduce(
    kind: Any, params: Any, x: Any, read: int, taps: Any, moves: Any, out: Any, at: int, count: Any
) -> None:
    total = _start(kind, params)
    for line in range(taps[0]):
        for tap in range(taps[1]):
            total = _include(kind, params, total, x, read + line * moves[0] + tap * moves[1], count)
    _finish(kind, params, total, taps[0] * taps[1], out, at, count)


@traced
def _start(kind: Any, params: Any) -> Lanes:
    return kind.start(params).broadcast(_LANES)


@traced
def _include(kind: Any, params: Any, total: Lanes, x: Buffer, read: Lanes, count: Any) -> Lanes:
    return kind.include(total, x.load(read, _LANES, count), params)


@traced
def _finish(
    kind: Any, params: Any, total: Lanes, covered: Lanes, out: Buffer, at: Lanes, count: Any
) -> None:
    out.store(at, kind.finish(total, covered, params), count)
