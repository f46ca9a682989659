"""Batches of images in either memory order.

Inside `nn` a batch is always indexed N, C, H, W. It is *planar* if that is also its memory order,
and *interleaved* if the channels of a pixel lie together.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._base import checks
from nbquant._base.eager import eager
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant.cpu._device import HOST
from nbquant.nn._operands import host_array
from nbquant.nn._transpose import transpose
from nbquant.nn._window import Window
from nbquant.nn._workspace import workspace

#: About the most memory that the scratch arrays for one piece of a batch may take.
PIECE_BYTES = 1 << 22


@eager
def to_nhwc(x: Any) -> Any:
    """A dense copy of NCHW images with the channels last. A `Quantized` stays one.

    Raises:
        TypeError: `x` is not an array of numbers.
        ValueError: It does not have four axes, or is not on the CPU.

    >>> nq.nn.to_nhwc(np.zeros((1, 3, 4, 5))).shape
    (1, 4, 5, 3)
    """
    return _converted(x, "NCHW", "NHWC")


@eager
def to_nchw(x: Any) -> Any:
    """A dense copy of NHWC images with the channels first. A `Quantized` stays one.

    Raises:
        TypeError: `x` is not an array of numbers.
        ValueError: It does not have four axes, or is not on the CPU.

    >>> nq.nn.to_nchw(np.zeros((1, 4, 5, 3))).shape
    (1, 3, 4, 5)
    """
    return _converted(x, "NHWC", "NCHW")


def _converted(x: Any, old: str, new: str) -> Any:
    if isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], QParams):
        order = [old.index(letter) for letter in new]
        codes, qparams = _converted(x[0], old, new), x[1]
        if qparams.axis is not None or qparams.block is not None:
            qparams = qparams_from(scaling_of(qparams).moved(HOST).transposed(order))
        return Quantized(codes, qparams)
    if isinstance(x, Quantized):
        checks.instance("x.qparams", x.qparams, QParams)
    device, array = host_array("x", x)
    if array.dtype.kind in "OUS" or array.dtype.itemsize > 8:
        raise TypeError(f"x must be an array of numbers of up to 8 bytes, not {array.dtype}")
    images = as_images("x", array, old)
    result = empty(images.shape, images.dtype, interleaved=new == "NHWC")
    copy(result, images)
    return device.export(in_layout(result, new))


def checked_layout(layout: Any) -> str:
    return checks.choice("layout", layout, ("NCHW", "NHWC"))


def as_images(name: str, array: np.ndarray, layout: str, channels: int | None = None) -> np.ndarray:
    """A view of the caller's array, whose axes are in the order of `layout`."""
    if array.ndim != 4:
        raise ValueError(f"{name} must have the four axes {layout}, not shape {array.shape}")
    images = array if layout == "NCHW" else array.transpose(0, 3, 1, 2)
    if channels not in (None, images.shape[1]):
        raise ValueError(
            f"{name} must have {channels} channels for this weight and groups, "
            f"not {images.shape[1]}: its shape is {array.shape} in layout {layout}"
        )
    return images


def in_layout(images: np.ndarray, layout: str) -> np.ndarray:
    return _in_memory_order(images, layout == "NHWC")


def _in_memory_order(images: np.ndarray, interleaved: bool) -> np.ndarray:
    return images.transpose(0, 2, 3, 1) if interleaved else images


def _is_dense(images: np.ndarray, interleaved: bool) -> bool:
    return _in_memory_order(images, interleaved).flags.c_contiguous


def empty(
    shape: tuple[int, ...], dtype: np.dtype, interleaved: bool, purpose: str | None = None
) -> np.ndarray:
    """New images, or with a `purpose`, images in that workspace."""
    size = math.prod(shape)
    memory = np.empty(size, dtype) if purpose is None else workspace(purpose, size, dtype)
    if not interleaved:
        return memory.reshape(shape)
    return memory.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)


def result_for(x: np.ndarray, layout: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Empty images in the memory order of `x`, or of `layout` if `x` does not settle it."""
    interleaved = layout == "NHWC"
    if not _is_dense(x, interleaved) and _is_dense(x, not interleaved):
        interleaved = not interleaved
    return empty(shape, dtype, interleaved)


def copy(out: np.ndarray, images: np.ndarray, threaded: bool = True) -> None:
    """`np.copyto`, but fast from one memory order to the other."""
    interleaved = _channels_are_closest(images)
    count, channels, height, width = images.shape
    if interleaved == _channels_are_closest(out) or min(channels, height * width) < 2:
        return np.copyto(out, images, "unsafe")
    fits = _is_dense(out, not interleaved)
    target = out if fits else empty(out.shape, out.dtype, not interleaved)
    source = np.ascontiguousarray(_in_memory_order(images, interleaved), out.dtype)
    sides = (height * width, channels) if interleaved else (channels, height * width)
    transpose(source, _in_memory_order(target, not interleaved), (count, *sides), threaded)
    if not fits:
        np.copyto(out, target)


def _channels_are_closest(images: np.ndarray) -> bool:
    return abs(images.strides[1]) < abs(images.strides[3 if images.shape[3] > 1 else 2])


def dense(
    images: np.ndarray, dtype: np.dtype, interleaved: bool, purpose: str, threaded: bool
) -> np.ndarray:
    """`images` if they are dense in that order and have that dtype, else a copy in a workspace."""
    if images.dtype == dtype and _is_dense(images, interleaved):
        return images
    result = empty(images.shape, dtype, interleaved, purpose)
    copy(result, images, threaded)
    return result


def slide(
    run: Callable[[np.ndarray, np.ndarray, Window], None],
    x: np.ndarray,
    y: np.ndarray,
    window: Window,
    dtypes: tuple[np.dtype, np.dtype] | None = None,
    *,
    interleaved: bool = True,
    scratch_per_pixel: int = 0,
    threaded: bool = True,
) -> None:
    """Calls `run(x, y, window)` to fill `y`, on dense images in the order and `dtypes` it needs.

    If they must be converted, or `run` needs scratch bytes for each output pixel, it is called on
    one piece at a time, so that no temporary grows with the batch or the image.
    """
    x_dtype, y_dtype = dtypes or (x.dtype, y.dtype)
    if not y.size:
        return
    ready = (x.dtype, y.dtype) == (x_dtype, y_dtype) and not scratch_per_pixel
    if ready and _is_dense(x, interleaved) and _is_dense(y, interleaved):
        return run(x, y, window)
    read = x.shape[1] * x_dtype.itemsize * window.rows.stride * window.columns.stride
    per_pixel = max(scratch_per_pixel, read + y.shape[1] * y_dtype.itemsize)
    for source, target, part in window.pieces(len(x), piece_pixels(per_pixel)):
        out = y[target]
        fits = out.dtype == y_dtype and _is_dense(out, interleaved)
        result = out if fits else empty(out.shape, y_dtype, interleaved, "output")
        run(dense(x[source], x_dtype, interleaved, "input", threaded), result, part)
        if not fits:
            copy(out, result, threaded)


def piece_pixels(bytes_per_pixel: int) -> int:
    return max(PIECE_BYTES // bytes_per_pixel, 1)
