"""The layers with weights."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any, overload

import numpy as np

from nbquant._base.dtypes import INT8, UINT8
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayT, ImageLayout, Operand, Requantization
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant.nn import _images, _operands
from nbquant.nn._operands import Activation, Weight
from nbquant.nn._product import BARE_SUMS, Goal, Product, filter_product
from nbquant.nn._window import POINT, Padding, Pair, Sliding, checked_filters


class _Layer:
    _product: Product
    #: Those of the weight. A copy of qparams is in NumPy.
    _qparams: QParams

    @overload
    def __call__(
        self, x: Quantized[ArrayT], out_qparams: QParams, relu: bool = False
    ) -> Quantized[ArrayT]: ...
    @overload
    def __call__(
        self, x: Quantized[ArrayT], out_qparams: None = None, relu: bool = False
    ) -> ArrayT: ...
    @eager
    def __call__(self, x: Quantized, out_qparams: QParams | None = None, relu: bool = False) -> Any:
        """The result as a `Quantized` with `out_qparams`, or without them as float32."""
        source = _operands.activation("x", x)
        result = self._apply(source, Goal.checked(out_qparams, relu))
        return _operands.exported(source.device, result, out_qparams)

    @eager
    def accumulate(self, x: Quantized[ArrayT]) -> ArrayT:
        """The exact int32 sums of `(x - x_zero_point) * (w - w_zero_point)`, without the bias."""
        source = _operands.activation("x", x)
        return source.device.export(self._apply(source, BARE_SUMS))

    @property
    @eager
    def weight(self) -> Quantized[np.ndarray]:
        """A copy of the codes, with their qparams."""
        codes = self._shaped(self._product.arguments()["codes"])
        codes = codes if self._qparams.format.dtype == INT8 else codes.view(UINT8) ^ 128
        return Quantized(np.ascontiguousarray(codes), self._qparams)

    @property
    def bias(self) -> np.ndarray:
        """A copy: float32, or int64 if it counts steps. It is zeros if there was none."""
        return self._product.bias.copy()

    @property
    def nbytes(self) -> int:
        """The bytes that it holds: one for each weight, and a few numbers for each output."""
        return self._product.nbytes + scaling_of(self._qparams).nbytes

    def _apply(self, x: Activation, goal: Goal) -> np.ndarray:
        raise NotImplementedError

    def _shaped(self, matrices: np.ndarray) -> np.ndarray:
        """The product's codes, in the shape of the weight."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """The constructor's keywords."""
        return {"requantization": self._product.requantization}

    def __getstate__(self) -> dict[str, Any]:
        """It names no private class, and leaves the packing to the machine that loads it."""
        return vars(self) | {"_product": self._product.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 pickled the product itself, and the earliest releases had no qparams.
        stored = state["_product"]
        arguments = stored.arguments() if isinstance(stored, Product) else stored
        vars(self).update(state, _product=Product.from_arguments(**arguments))
        if "_qparams" not in state:
            held = self._product.arguments()
            self._qparams = QParams("int8", held["scale"], held["zero"], axis=0)


class QLinear(_Layer):
    """`x @ weight.T + bias` on codes of up to 8 bits, along the last axis of `x`.

    `weight` is `(out_features, in_features)`, quantized per tensor or with `axis=0`, and is copied
    and packed here. `bias` is float, or integers in steps of `x_scale * weight_scale`.
    `requantization` is `"onnxruntime"`, `"fbgemm"`, `"fixed_point_single"` or
    `"fixed_point_double"`.

    `layer(x, out_qparams=None, relu=False)` takes a `Quantized` with one scale, and returns one
    with `out_qparams`, or else float32. Raises `ValueError` for shapes that do not fit, arrays on a
    GPU, or sums that could overflow int32.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> layer = nq.nn.QLinear(nq.Quantized(np.int8([[2, 4]]), qp), bias=[1.0])
    >>> layer(nq.Quantized(np.int8([[2, 2]]), qp))
    array([[4.]], dtype=float32)
    """

    @eager
    def __init__(
        self,
        weight: Quantized,
        bias: Operand | None = None,
        *,
        requantization: Requantization = "onnxruntime",
    ) -> None:
        matrix = _operands.weight("weight", weight)
        shape = matrix.codes.shape
        if len(shape) != 2:
            raise ValueError(f"weight must have shape (out_features, in_features), not {shape}")
        self._shape, self._qparams = shape, copy.copy(weight[1])
        self._product = Product(matrix._replace(codes=matrix.codes[None]), bias, requantization)

    def _apply(self, x: Activation, goal: Goal) -> np.ndarray:
        _operands.check_features(x.codes.shape, self._shape)
        return _rows_times(self._product, x, goal, (*x.codes.shape[:-1], self._shape[0]))

    def _shaped(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[0]

    def __repr__(self) -> str:
        return f"QLinear(in_features={self._shape[1]}, out_features={self._shape[0]})"


class QConv2d(_Layer):
    """Two-dimensional cross-correlation on codes of up to 8 bits. It pads with the zero point.

    `weight` is `(out_channels, in_channels / groups, height, width)` in either `layout`. For it,
    `bias` and `requantization`, see `QLinear`. `stride` and `dilation` are an integer or a pair;
    `padding` may also be `((top, bottom), (left, right))`, `"same"` or `"valid"`.

    `layout` is `"NCHW"` or `"NHWC"`, for input and result. Calls and errors are those of `QLinear`.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> x = nq.Quantized(np.int8([[[[1, 2], [3, 6]]]]), qp)
    >>> layer = nq.nn.QConv2d(nq.Quantized(np.ones((2, 1, 2, 2), np.int8), qp))
    >>> layer(x).ravel()
    array([3., 3.], dtype=float32)
    """

    @eager
    def __init__(
        self,
        weight: Quantized,
        bias: Operand | None = None,
        *,
        stride: int | Pair = 1,
        padding: Padding = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        layout: ImageLayout = "NCHW",
        requantization: Requantization = "onnxruntime",
    ) -> None:
        filters = _operands.weight("weight", weight)
        self._groups = groups = checked_filters("weight", filters.codes.shape, groups)
        self._outputs, depth, height, width = filters.codes.shape
        self._inputs, self._qparams = depth * groups, copy.copy(weight[1])
        self._sliding = Sliding.checked((height, width), stride, padding, dilation)
        self._layout = _images.checked_layout(layout)
        self._product = filter_product(filters, groups, bias, requantization)

    def _apply(self, x: Activation, goal: Goal) -> np.ndarray:
        images = _images.as_images("x", x.codes, self._layout, self._inputs)
        window = self._sliding.over("x", images.shape[2:])
        run = functools.partial(self._product.run, self._product.stage(x.affine, goal), x.affine)
        shape = (len(images), self._outputs, *window.positions)
        y = _images.result_for(images, self._layout, shape, goal.dtype)
        _images.slide(run, images, y, window)
        return _images.in_layout(y, self._layout)

    def _shaped(self, matrices: np.ndarray) -> np.ndarray:
        shape = (self._outputs, *self._sliding.kernel, self._inputs // self._groups)
        return matrices.reshape(shape).transpose(0, 3, 1, 2)

    def _options(self) -> dict[str, Any]:
        _, stride, dilation, padding = self._sliding
        window = {"stride": stride, "padding": padding or "same", "dilation": dilation}
        return window | {"groups": self._groups, "layout": self._layout} | super()._options()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sliding": tuple(self._sliding)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_sliding": Sliding(*state["_sliding"])})

    def __repr__(self) -> str:
        kernel, stride, dilation, padding = self._sliding
        return (
            f"QConv2d({self._inputs}, {self._outputs}, kernel_size={kernel}, stride={stride}, "
            f"padding={padding or 'same'!r}, dilation={dilation}, groups={self._groups}, "
            f"layout={self._layout!r})"
        )


@overload
def qmatmul(
    a: Quantized[ArrayT],
    b: Quantized,
    out_qparams: QParams,
    relu: bool = False,
    *,
    requantization: Requantization = "onnxruntime",
) -> Quantized[ArrayT]: ...
@overload
def qmatmul(
    a: Quantized[ArrayT],
    b: Quantized,
    out_qparams: None = None,
    relu: bool = False,
    *,
    requantization: Requantization = "onnxruntime",
) -> ArrayT: ...
@eager
def qmatmul(
    a: Quantized,
    b: Quantized,
    out_qparams: QParams | None = None,
    relu: bool = False,
    *,
    requantization: Requantization = "onnxruntime",
) -> Any:
    """`a @ b`, with NumPy's rules for shapes and the results of `QLinear`.

    `b` is quantized per tensor or per column (`axis=-1`). It is packed on every call, so a `b` that
    does not change is faster as a `QLinear`.

    Raises what `QLinear` raises.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> a = nq.Quantized(np.int8([2, 4]), qp)
    >>> nq.nn.qmatmul(a, a)
    array(5., dtype=float32)
    """
    left, right = _operands.activation("a", a), _operands.weight("b", b, channel_axis=-1)
    result = matmul(left, right, Goal.checked(out_qparams, relu), requantization)
    return _operands.exported(left.device, result, out_qparams)


def matmul(a: Activation, b: Weight, goal: Goal, requantization: str = "onnxruntime") -> np.ndarray:
    shape = matmul_shape(a.codes.shape, b.codes.shape)
    matrices = (b.codes if b.codes.ndim > 1 else b.codes[:, None]).mT
    if matrices.ndim == 2:
        product = Product(b._replace(codes=matrices[None]), None, requantization)
        return _rows_times(product, a, goal, shape)
    # Each pair of matrices is a group of one product, whose rows hold a row of every matrix of `a`.
    rows = np.atleast_2d(a.codes)
    batch = np.broadcast_shapes(rows.shape[:-2], matrices.shape[:-2])
    groups = math.prod(batch)
    rows, matrices = (
        np.broadcast_to(array, (*batch, *array.shape[-2:])).reshape(groups, *array.shape[-2:])
        for array in (rows, matrices)
    )
    weight = Weight(matrices, np.tile(b.scale, groups), np.tile(b.zero, groups))
    product, joined = Product(weight, None, requantization), a._replace(codes=rows.swapaxes(0, 1))
    result = _rows_times(product, joined, goal, (rows.shape[1], *matrices.shape[:2]))
    return np.ascontiguousarray(result.swapaxes(0, 1)).reshape(shape)


def matmul_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    try:
        if not (a and b and a[-1] == b[-2:][0]):
            raise ValueError
        return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[-1:] * (len(b) > 1))
    except ValueError:
        raise ValueError(
            f"a and b must have shapes (..., M, K) and (..., K, N) that broadcast, not {a} and {b}"
        ) from None


def _rows_times(product: Product, x: Activation, goal: Goal, shape: tuple[int, ...]) -> np.ndarray:
    stage, result = product.stage(x.affine, goal), np.empty(shape, goal.dtype)
    product.run(stage, x.affine, np.ascontiguousarray(x.codes), result, POINT)
    return result
