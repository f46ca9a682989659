"""Float convolution and its gradients."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import numpy as np

from nbquant._base import checks
from nbquant._base.dtypes import COMPUTE_DTYPE
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayLike, ArrayT, ImageLayout, Operand
from nbquant.nn import _images, _operands, _planes, _winograd
from nbquant.nn._columns import fold, unfold
from nbquant.nn._gemm import Panels
from nbquant.nn._output import plain_sums
from nbquant.nn._window import Padding, Pair, Sliding, Window, checked_filters


@eager
@np.errstate(over="ignore", invalid="ignore")
def conv2d(
    x: ArrayLike[ArrayT],
    w: Operand,
    bias: Operand | None = None,
    *,
    stride: int | Pair = 1,
    padding: Padding = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    layout: ImageLayout = "NCHW",
    algorithm: Literal["auto", "direct", "winograd"] = "auto",
) -> ArrayT:
    """Two-dimensional cross-correlation, in the dtype of `x`. The options are those of `QConv2d`.

    `algorithm="winograd"` needs a 3x3 kernel with stride and dilation 1. It rounds a few times more
    than `"direct"`, and spreads an infinity or NaN over a tile of 4x4 outputs. `"auto"` picks it
    for many channels on large images, where it is usually faster.

    Raises `ValueError` for shapes or options that do not fit, or arrays on a GPU.

    >>> x, w = np.ones((1, 2, 2, 3), np.float32), np.ones((1, 2, 2, 2), np.float32)
    >>> nq.nn.conv2d(x, w)
    array([[[[8., 8.]]]], dtype=float32)
    """
    layer = _Convolution(x, w, stride, padding, dilation, groups, layout)
    if checks.choice("algorithm", algorithm, ("auto", "direct", "winograd")) == "auto":
        algorithm = "winograd" if layer.suits_winograd() else "direct"
    outputs = len(layer.w)
    bias = np.zeros(outputs) if bias is None else _operands.bias(bias, outputs, COMPUTE_DTYPE)
    y = _images.result_for(layer.x, layout, layer.y_shape, layer.x.dtype)
    if algorithm == "winograd":
        layer.winograd(bias.astype(layer.dtype), y)
    elif layer.x.shape[1] == outputs == layer.groups:
        layer.depthwise(bias.astype(layer.dtype), y)
    else:
        layer.direct(bias.astype(layer.dtype), y)
    return layer.device.export(_images.in_layout(y, layout))


@eager
@np.errstate(over="ignore", invalid="ignore")
def conv2d_backward(
    dy: Operand,
    x: ArrayLike[ArrayT],
    w: Operand,
    *,
    stride: int | Pair = 1,
    padding: Padding = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    layout: ImageLayout = "NCHW",
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The gradients `(dx, dw, db)` of `conv2d`, given that of its result.

    `dx` has the dtype of `x`, and the other two that of `w`.

    Options and errors are those of `conv2d`, and `dy` must have the shape of its result.

    >>> x, w = np.ones((1, 2, 2, 3), np.float32), np.ones((1, 2, 2, 2), np.float32)
    >>> dx, dw, db = nq.nn.conv2d_backward(np.ones((1, 1, 1, 2), np.float32), x, w)
    >>> dx[0, 0, 0], db
    (array([1., 2., 1.], dtype=float32), array([2.], dtype=float32))
    """
    layer = _Convolution(x, w, stride, padding, dilation, groups, layout)
    dy = _operands.host_array("dy", dy, COMPUTE_DTYPE)[1]
    expected = tuple(layer.y_shape["NCHW".index(axis)] for axis in layout)
    if dy.shape != expected:
        raise ValueError(f"dy must have the result's shape {expected}, not {dy.shape}")
    dx, dw, db = layer.gradients(_images.as_images("dy", dy, layout))
    dx = _images.in_layout(dx.astype(layer.x.dtype, copy=False), layout)
    dw, db = (gradient.astype(layer.w.dtype, copy=False) for gradient in (dw, db))
    return layer.device.export(dx), layer.device.export(dw), layer.device.export(db)


class _Convolution:
    """Checked operands, and each way to compute with them."""

    def __init__(
        self, x: Any, w: Any, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any
    ) -> None:
        self.device, x = _operands.host_array("x", x, COMPUTE_DTYPE)
        self.w = _operands.host_array("w", w, COMPUTE_DTYPE)[1]
        self.groups = checked_filters("w", self.w.shape, groups)
        outputs, depth, height, width = self.w.shape
        self.layout = _images.checked_layout(layout)
        self.x = _images.as_images("x", x, layout, depth * self.groups)
        self.sliding = Sliding.checked((height, width), stride, padding, dilation)
        self.window = self.sliding.over("x", self.x.shape[2:])
        self.y_shape = (len(x), outputs, *self.window.positions)
        self.dtype = COMPUTE_DTYPE[x.dtype]
        #: One for each group, with a row for each output channel.
        self.matrices = np.asarray(self.w, self.dtype).reshape(self.groups, -1, self.w[0].size)

    def _fits_winograd(self) -> bool:
        return self.sliding[:3] == ((3, 3), (1, 1), (1, 1))

    def suits_winograd(self) -> bool:
        """Transforming costs too much for few channels, or if few tiles share the filters."""
        fewer, more = sorted((self.matrices.shape[1], self.w.shape[1]))
        pixels = len(self.x) * math.prod(self.window.positions)
        large = min(self.window.positions) >= 8 and pixels >= max(512, 8 * more)
        return self._fits_winograd() and fewer >= 16 and large

    def winograd(self, bias: np.ndarray, y: np.ndarray) -> None:
        if not self._fits_winograd():
            kernel, stride, dilation, _ = self.sliding
            raise ValueError(
                "algorithm='winograd' needs a 3x3 kernel with stride and dilation 1, "
                f"not kernel {kernel}, stride {stride} and dilation {dilation}"
            )
        filters = _winograd.transform_filters(self.matrices.reshape(self.w.shape), self.groups)
        per_tile = _winograd.POINTS * (self.x.shape[1] + y.shape[1]) * self.dtype.itemsize
        run = functools.partial(_winograd.convolve, filters, bias)
        self._slide(run, y, scratch_per_pixel=per_tile // _winograd.SIDE**2, threaded=False)

    def depthwise(self, bias: np.ndarray, y: np.ndarray) -> None:
        """A channel has too few products for BLAS, so each memory order has a kernel."""
        if y.flags.c_contiguous and _planes.fits(self.window):
            run = functools.partial(_planes.convolve, np.ascontiguousarray(self.matrices), bias)
            return self._slide(run, y, interleaved=False)
        panels = Panels(self.matrices.swapaxes(0, 1), depthwise=True)
        stage = plain_sums(bias, self.dtype)
        self._slide(lambda x, y, window: panels.multiply((x, 0, 0), window, None, stage, y), y)

    def direct(self, bias: np.ndarray, y: np.ndarray) -> None:
        def run(x: np.ndarray, y: np.ndarray, window: Window) -> None:
            columns, by_channel = unfold(x, window, self.groups), y.swapaxes(0, 1)
            if len(x) == 1:
                np.matmul(self.matrices, columns, out=y.reshape(*self.matrices.shape[:2], -1))
            else:
                by_channel[...] = (self.matrices @ columns).reshape(by_channel.shape)
            if bias.any():
                y += bias[:, None, None]

        self._slide(run, y, interleaved=False, scratch_per_pixel=self._unfolded, threaded=False)

    @property
    def _unfolded(self) -> int:
        """The bytes of one column of the unfolded input."""
        return self.groups * self.matrices.shape[2] * self.dtype.itemsize

    def _slide(self, run: Any, y: np.ndarray, **options: Any) -> None:
        _images.slide(run, self.x, y, self.window, (self.dtype, self.dtype), **options)

    def gradients(self, dy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        dx = _images.result_for(self.x, self.layout, self.x.shape, self.dtype)
        dx[...] = 0
        dw, db = np.zeros_like(self.matrices), np.zeros(len(self.w))
        pixels = _images.piece_pixels(self._unfolded)
        for source, target, window in self.window.pieces(len(dy), pixels):
            x = _images.dense(self.x[source], self.dtype, False, "input", threaded=False)
            slopes = _images.dense(dy[target], self.dtype, False, "output", threaded=False)
            slopes = slopes.swapaxes(0, 1).reshape(*self.matrices.shape[:2], -1)
            db += slopes.sum(-1).ravel()
            dw += slopes @ unfold(x, window, self.groups).mT
            dx[source] += fold(np.ascontiguousarray(self.matrices.mT @ slopes), window, x.shape)
        return dx, dw.reshape(self.w.shape), db
