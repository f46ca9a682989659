"""ONNX's quantization operators on the CPU: its inputs in order, its attributes as keywords.

Where onnxruntime and ONNX's reference round differently, these have onnxruntime's bits. An
attribute that names a type takes a `TensorProto` number or a dtype. `onnx` itself is not needed.
ONNX puts no limit on a scale, unlike `QParams`: it may be negative, zero, infinite or NaN.
"""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack

import ml_dtypes
import numpy as np

from nbquant._base import checks
from nbquant._base.checks import is_instance
from nbquant._base.dtypes import (
    BFLOAT16,
    COMPUTE_DTYPE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
)
from nbquant._base.eager import eager
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Float, as_format
from nbquant._base.typing import ArrayLike, ArrayT, Operand
from nbquant._interop.frameworks import library_of
from nbquant._ops.apply import dequantize, quantize
from nbquant._ops.choose import minmax
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant._values.scale_checks import host_numbers
from nbquant.cpu._device import HOST
from nbquant.nn import QConv2d
from nbquant.nn._layers import matmul, matmul_shape
from nbquant.nn._operands import activation, host_array, weight
from nbquant.nn._product import BARE_SUMS
from nbquant.nn._window import same_padding

__all__ = [
    "conv_integer",
    "dequantize_linear",
    "dynamic_quantize_linear",
    "matmul_integer",
    "qlinear_conv",
    "qlinear_matmul",
    "quantize_linear",
]


def _numbered(**numbers: int) -> dict[np.dtype, int]:
    return {np.dtype(getattr(ml_dtypes, name, name)): number for name, number in numbers.items()}


# Each dtype's number in `TensorProto`.
_REALS = _numbered(float32=1, float16=10, float64=11, bfloat16=16)
_BYTES = _numbered(uint8=2, int8=3)
_CODES = (
    _BYTES
    | _numbered(uint16=4, int16=5, int32=6, uint4=21, int4=22, uint2=25, int2=26)
    | _numbered(float8_e4m3fn=17, float8_e4m3fnuz=18, float8_e5m2=19, float8_e5m2fnuz=20)
    | _numbered(float4_e2m1fn=23, float6_e2m3fn=27, float6_e3m2fn=28)
)


class _ConvAttributes(TypedDict, total=False):
    auto_pad: Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"] | bytes
    dilations: Sequence[int] | None
    group: int
    kernel_shape: Sequence[int] | None
    pads: Sequence[int] | None
    strides: Sequence[int] | None


@eager
@with_subnormals()
def quantize_linear(
    x: ArrayLike[ArrayT],
    y_scale: Operand,
    y_zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
    precision: Any = 0,
    saturate: int = 1,
) -> ArrayT:
    """QuantizeLinear. It divides in the type of `y_scale`, unless `precision` names another.

    The codes have the type of `y_zero_point`, or else `output_dtype`, or else uint8.

    >>> nq.compat.onnx.quantize_linear(np.float32([1, 100]), np.float32(0.5), np.int8(0))
    array([  2, 127], dtype=int8)
    """
    has_narrow_integers = library_of(x) is None or is_instance(x, "jax", "Array")
    device, array = host_array("x", x, (*COMPUTE_DTYPE, INT32))
    scale = host_array("y_scale", y_scale)[1]
    dtype = _code_dtype("y_zero_point", y_zero_point, _type("output_dtype", output_dtype, _CODES))
    precision = _real_type("precision", precision, scale)
    format = as_format(dtype)
    if not isinstance(saturate, bool | np.bool_):
        saturate = checks.integer("saturate", saturate, 0, 1)
    saturates = bool(saturate) or not (isinstance(format, Float) and format.has_nan)
    scale = _scales("y_scale", scale)
    _check_survives_rounding("y_scale", scale, precision)
    qparams = _unit_qparams("y", format, scale, y_zero_point, axis, block_size, saturates)
    with np.errstate(all="ignore"):
        array = array.astype(precision, copy=False)
        # A 16-bit quotient is rounded, and only then becomes a code.
        if precision.itemsize > 2 and _are_positive(scale):
            qparams = _with_scale(qparams, scale)
        else:
            divisors = _with_scale(_unit_qparams("y", INT8, scale, None, axis, block_size), scale)
            array = array / dequantize(np.ones(array.shape, INT8), divisors, precision)
    codes = quantize(array, qparams)
    return device.export(codes.astype(dtype, copy=False) if has_narrow_integers else codes)


@eager
@with_subnormals()
def dequantize_linear(
    x: ArrayLike[ArrayT],
    x_scale: Operand,
    x_zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
) -> ArrayT:
    """DequantizeLinear. The result has the type of `x_scale`, unless `output_dtype` is given.

    >>> nq.compat.onnx.dequantize_linear(np.int8([2, -3]), np.float32(0.5))
    array([ 1. , -1.5], dtype=float32)
    """
    device, codes = host_array("x", x, _CODES)
    scale = host_array("x_scale", x_scale)[1]
    _code_dtype("x_zero_point", x_zero_point, codes.dtype)
    dtype = _real_type("output_dtype", output_dtype, scale)
    scale = _scales("x_scale", scale)
    qparams = _unit_qparams("x", codes.dtype, scale, x_zero_point, axis, block_size)
    return device.export(dequantize(codes, _with_scale(qparams, scale), dtype))


@eager
@with_subnormals()
def dynamic_quantize_linear(x: ArrayLike[ArrayT]) -> tuple[ArrayT, ArrayT, ArrayT]:
    """DynamicQuantizeLinear: `(y, y_scale, y_zero_point)`, from the finite values of `x`.

    >>> nq.compat.onnx.dynamic_quantize_linear(np.float32([-1, 126.5]))
    (array([  0, 255], dtype=uint8), array(0.5, dtype=float32), array(2, dtype=uint8))
    """
    device, array = host_array("x", x, COMPUTE_DTYPE)
    array = array.astype(FLOAT32, copy=False)
    lowest, highest = minmax(array)
    lowest, highest = np.minimum(lowest, 0), np.maximum(highest, 0)
    # Halving is exact for numbers this large, and keeps their difference finite.
    shrink = 2 if max(-lowest, highest) > 1e38 else 1
    scale = np.array((highest / shrink - lowest / shrink) / 255 * shrink or 1, FLOAT32)
    zero = np.array(np.rint(min(-lowest / scale, 255)), UINT8)
    y = quantize(array, QParams(UINT8, scale, zero))
    return device.export(y), device.export(scale), device.export(zero)


@eager
@with_subnormals()
def matmul_integer(
    A: ArrayLike[ArrayT],
    B: Operand,
    a_zero_point: Operand | None = None,
    b_zero_point: Operand | None = None,
) -> ArrayT:
    """MatMulInteger. Zero points are per tensor, per row of `A` or per column of `B`.

    >>> nq.compat.onnx.matmul_integer(np.int8([[1, 2]]), np.int8([[3], [4]]))
    array([[11]], dtype=int32)
    """
    device, a = host_array("A", A, _BYTES)
    b = host_array("B", B, _BYTES)[1]
    shape = matmul_shape(a.shape, b.shape)
    return device.export(_centered_product(a, a_zero_point, b, b_zero_point).reshape(shape))


@eager
@with_subnormals()
def qlinear_matmul(
    a: ArrayLike[ArrayT],
    a_scale: Operand,
    a_zero_point: Operand | None,
    b: Operand,
    b_scale: Operand,
    b_zero_point: Operand | None,
    y_scale: Operand,
    y_zero_point: Operand | None,
) -> ArrayT:
    """QLinearMatMul on int8 and uint8. Qparams are per tensor, row of `a` or column of `b`.

    >>> half, zero = np.float32(0.5), np.int8(0)
    >>> a, b = np.int8([[2, 2]]), np.int8([[3], [4]])
    >>> nq.compat.onnx.qlinear_matmul(a, half, zero, b, half, zero, half, zero)
    array([[7]], dtype=int8)
    """
    device, a = host_array("a", a, _BYTES)
    b = host_array("b", b, _BYTES)[1]
    shape, out = matmul_shape(a.shape, b.shape), _Output.checked(y_scale, y_zero_point)
    sums = _centered_product(a, a_zero_point, b, b_zero_point)
    a_scales = _per_line("a_scale", _scales("a_scale", a_scale), np.atleast_2d(a), -2)
    b_scales = _per_line("b_scale", _scales("b_scale", b_scale), _as_columns(b), -1)
    return device.export(out.codes_of(sums, a_scales, b_scales).reshape(shape))


@eager
@with_subnormals()
def conv_integer(
    x: ArrayLike[ArrayT],
    w: Operand,
    x_zero_point: Operand | None = None,
    w_zero_point: Operand | None = None,
    **attributes: Unpack[_ConvAttributes],
) -> ArrayT:
    """ConvInteger in one or two dimensions.

    The attributes are `auto_pad`, `dilations`, `group`, `kernel_shape`, `pads` and `strides`.

    Another attribute raises `TypeError`.

    >>> x, w = np.int8([[[1, 2, 3]]]), np.int8([[[2, 2]], [[2, 0]]])
    >>> nq.compat.onnx.conv_integer(x, w, pads=[0, 1])[0, 0]
    array([ 6, 10,  6], dtype=int32)
    """
    _check_attributes("conv_integer", attributes)
    return _convolve((x, 1, x_zero_point), (w, 1, w_zero_point), None, None, **attributes)


@eager
@with_subnormals()
def qlinear_conv(
    x: ArrayLike[ArrayT],
    x_scale: Operand,
    x_zero_point: Operand | None,
    w: Operand,
    w_scale: Operand,
    w_zero_point: Operand | None,
    y_scale: Operand,
    y_zero_point: Operand | None,
    B: Operand | None = None,
    **attributes: Unpack[_ConvAttributes],
) -> ArrayT:
    """QLinearConv in one or two dimensions, with the attributes of `conv_integer`.

    >>> half, zero = np.float32(0.5), np.int8(0)
    >>> x, w = np.int8([[[1, 2, 3]]]), np.int8([[[2, 2]], [[2, 0]]])
    >>> nq.compat.onnx.qlinear_conv(x, half, zero, w, half, zero, half, zero)[0, 0]
    array([3, 5], dtype=int8)
    """
    _check_attributes("qlinear_conv", attributes)
    bias = None if B is None else host_array("B", B, INTEGERS)[1]
    out = _Output.checked(y_scale, y_zero_point)
    return _convolve(
        (x, x_scale, x_zero_point), (w, w_scale, w_zero_point), bias, out, **attributes
    )


def _type(name: str, value: Any, allowed: dict[np.dtype, int]) -> np.dtype | None:
    """The dtype that an attribute names, or None if it is unset."""
    if value is None or (isinstance(value, numbers.Integral) and value == 0):
        return None
    if isinstance(value, numbers.Integral):
        value = next((dtype for dtype, number in allowed.items() if number == value), value)
    return checks.dtype(name, value, allowed)


def _real_type(name: str, value: Any, scale: np.ndarray) -> np.dtype:
    """The dtype that an attribute names, else the scale's. A Python float counts as float32."""
    if (dtype := _type(name, value, _REALS)) is not None:
        return dtype
    return scale.dtype if scale.dtype in (FLOAT16, BFLOAT16) else FLOAT32


def _code_dtype(
    name: str, zero_point: Any, expected: np.dtype | None, allowed: Collection[np.dtype] = _CODES
) -> np.dtype:
    """The type of the codes, which their zero point shares unless it is made of Python ints."""
    dtype = INT64 if zero_point is None else host_array(name, zero_point)[1].dtype
    if dtype == INT64:
        return UINT8 if expected is None else expected
    return checks.dtype(f"{name}'s dtype", dtype, allowed if expected is None else (expected,))


def _scales(name: str, value: Any) -> np.ndarray:
    scale = host_numbers(name, host_array(name, value)[1])[1]
    _check_survives_rounding(name, scale, FLOAT32)
    return scale.astype(FLOAT32, order="C")


def _check_survives_rounding(name: str, scale: np.ndarray, precision: np.dtype) -> None:
    if np.can_cast(scale.dtype, precision):
        return
    with np.errstate(over="ignore"):
        rounded = scale.astype(FLOAT32).astype(precision)
    if (bad := ((rounded == 0) | np.isinf(rounded)) & (rounded != scale)).any():
        raise ValueError(
            f"{name} must stay nonzero and finite as a {precision}, in which it is applied, "
            f"not {scale[bad][0]!s}"
        )


def _are_positive(*scales: np.ndarray) -> bool:
    """Whether `QParams`, and so every kernel, would take these."""
    return all(((scale > 0) & (scale < np.inf)).all() for scale in scales)


def _zeros(name: str, value: Any) -> np.ndarray:
    zero = host_array(name, 0 if value is None else value)[1]
    return zero.astype(FLOAT32 if "float" in zero.dtype.name else INT64)


def _unit_qparams(
    tensor: str,
    format: Any,
    scale: np.ndarray,
    zero_point: Any,
    axis: int | None = None,
    block_size: int = 0,
    saturate: bool = True,
) -> QParams:
    """Qparams whose scales are all 1. ONNX tells the granularity from the shape of `scale`."""
    shape, zero = scale.shape, _zeros(f"{tensor}_zero_point", zero_point)
    block = checks.integer("block_size", block_size, 0) or None
    zero = zero.reshape(()) if zero.size == 1 else zero
    if block is None and scale.size == 1:
        shape, axis = zero.shape, axis if zero.ndim else None
    elif axis is None:
        raise ValueError(f"{tensor}_scale must be one number, not shape {shape}")
    return QParams(format, np.ones(shape, FLOAT32), zero, axis=axis, block=block, saturate=saturate)


def _with_scale(unit: QParams, scale: np.ndarray) -> QParams:
    """Unless `scale` is positive and finite, these can only dequantize, which just multiplies."""
    scaling, values = scaling_of(unit), scale.item() if scale.size == 1 else scale
    block = np.full(scaling.scales.block.shape, values, FLOAT32)
    return qparams_from(scaling.with_scales(HOST, scaling.scales._replace(block=block)))


class _Output(NamedTuple):
    """How a product's int32 sums become codes."""

    unit: QParams
    scale: np.ndarray

    @classmethod
    def checked(cls, scale: Any, zero_point: Any) -> Self:
        dtype = _code_dtype("y_zero_point", zero_point, None, _BYTES)
        scale = _scales("y_scale", scale)
        return cls(_unit_qparams("y", dtype, scale, zero_point), scale.reshape(()))

    @np.errstate(all="ignore")
    def codes_of(self, sums: np.ndarray, a_scale: np.ndarray, b_scale: np.ndarray) -> np.ndarray:
        """The multiplier is onnxruntime's, in float32, except where that leaves float32's range.

        It never overflows, so that a sum of zero stays zero.
        """
        plain, largest = a_scale * b_scale / self.scale, np.finfo(FLOAT32).max
        wide = a_scale.astype(FLOAT64) * b_scale / self.scale
        wide = np.where(np.isinf(wide), wide, np.clip(wide, -largest, largest))
        steps = sums.astype(FLOAT32)
        steps *= np.where(np.isfinite(plain) & (plain != 0), plain, wide.astype(FLOAT32))
        return quantize(steps, self.unit)


def _as_columns(b: np.ndarray) -> np.ndarray:
    return b[:, None] if b.ndim == 1 else b


def _per_line(name: str, values: np.ndarray, matrices: np.ndarray, axis: int) -> np.ndarray:
    """One value, or one for each row (axis -2) or column (-1), shaped to broadcast."""
    if values.size == 1:
        return values.reshape(())
    lines = (matrices.shape[-2], 1) if axis == -2 else (1, matrices.shape[-1])
    shapes = ((matrices.shape[axis],), (*matrices.shape[:-2], *lines))
    if values.shape not in shapes:
        raise ValueError(
            f"{name} must be one number or have shape {shapes[0]} or {shapes[1]}, "
            f"not {values.shape}"
        )
    return values.reshape(lines) if values.ndim == 1 else values


def _centered_product(a: np.ndarray, a_zero_point: Any, b: np.ndarray, b_zero_point: Any) -> Any:
    """`(a - a_zero_point) @ (b - b_zero_point)` as int32, with vectors made into matrices."""
    a, b = np.atleast_2d(a), _as_columns(b)
    left, row_shift = _split_zero("a", a, a_zero_point, -2)
    right, column_shift = _split_zero("b", b, b_zero_point, -1)
    sums = matmul(activation("a", left), weight("b", right, -1), BARE_SUMS)
    if not (row_shift.any() or column_shift.any()):
        return sums
    length = a.shape[-1]
    rows = a.sum(-1, INT64, keepdims=True) - length * int(left.qparams.zero_point)
    columns = b.sum(-2, INT64, keepdims=True) - length * int(right.qparams.zero_point)
    exact = sums - row_shift * columns - column_shift * (rows - length * row_shift)
    if (exact != exact.astype(INT32)).any():
        raise ValueError(f"the sums of {length} products are more than int32 holds")
    return exact.astype(INT32)


def _split_zero(
    name: str, codes: np.ndarray, zero_point: Any, axis: int
) -> tuple[Quantized, np.ndarray]:
    """The codes with one zero point for the kernel, and how far each line's own is from it."""
    label = f"{name}_zero_point"
    _code_dtype(label, zero_point, codes.dtype)
    zero = _per_line(label, _zeros(label, zero_point), codes, axis)
    if (zero != zero.astype(codes.dtype)).any():
        raise ValueError(f"{label} must be within {codes.dtype}, not {zero_point}")
    shared = int(zero.mean()) if zero.size else 0
    return Quantized(codes, QParams(codes.dtype, 1, shared)), zero - shared


def _check_attributes(function: str, names: Collection[str]) -> None:
    allowed = _ConvAttributes.__annotations__
    for name in names:
        if name not in allowed:
            raise TypeError(f"{function} has the attributes {', '.join(allowed)}, not {name!r}")


def _convolve(
    x_inputs: tuple[Any, Any, Any],
    w_inputs: tuple[Any, Any, Any],
    bias: np.ndarray | None,
    out: _Output | None,
    /,
    *,
    auto_pad: str | bytes = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    device, x = host_array("x", x_inputs[0], _BYTES)
    w = host_array("w", w_inputs[0], _BYTES)[1]
    if x.ndim not in (3, 4) or w.ndim != x.ndim:
        raise ValueError(f"x and w must both have 3 or 4 axes, not shapes {x.shape} and {w.shape}")
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape must be that of w, {w.shape[2:]}, not {kernel_shape}")
    rank = x.ndim - 2
    strides, dilations = _ints("strides", strides, rank, 1), _ints("dilations", dilations, rank, 1)
    extents = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilations, strict=True)]
    padding = _padding(auto_pad, pads, x.shape[2:], extents, strides)
    if rank == 1:
        x, w = x[:, :, None], w[:, :, None]
        strides, dilations, padding = (1, *strides), (1, *dilations), ((0, 0), *padding)
    _code_dtype("x_zero_point", x_inputs[2], x.dtype)
    _code_dtype("w_zero_point", w_inputs[2], w.dtype)
    x_scale, w_scale = _scales("x_scale", x_inputs[1]), _scales("w_scale", w_inputs[1])
    x_qparams = _unit_qparams("x", x.dtype, x_scale, x_inputs[2])
    w_qparams = _unit_qparams("w", w.dtype, w_scale, w_inputs[2], axis=0)
    options: dict[str, Any] = {"stride": strides, "padding": padding, "dilation": dilations}
    if out is not None and _are_positive(x_scale, w_scale, out.scale):
        filters = Quantized(w, _with_scale(w_qparams, w_scale))
        images = Quantized(x, _with_scale(x_qparams, x_scale))
        layer = QConv2d(filters, bias, groups=group, **options)
        y = layer(images, _with_scale(out.unit, out.scale)).codes
    else:
        layer = QConv2d(Quantized(w, w_qparams), bias, groups=group, **options)
        y = layer.accumulate(Quantized(x, x_qparams))
        if out is not None:
            sums = y if bias is None else y + bias.astype(INT64)[:, None, None]
            y = out.codes_of(sums, x_scale.reshape(()), w_scale.reshape(-1, 1, 1))
    return device.export(y[:, :, 0] if rank == 1 else y)


def _ints(name: str, values: Sequence[int] | None, count: int, least: int) -> tuple[int, ...]:
    """An attribute with `count` integers, whose default is the least that each may be."""
    if values is None:
        return (least,) * count
    if np.shape(values) != (count,):
        raise ValueError(f"{name} must have {count} integers, not {values!r}")
    return tuple(checks.integer(name, value, least) for value in values)


def _padding(
    auto_pad: str | bytes,
    pads: Sequence[int] | None,
    sizes: Sequence[int],
    extents: Sequence[int],
    strides: Sequence[int],
) -> tuple[tuple[int, int], ...]:
    """Before and after, for each axis."""
    mode = auto_pad.decode() if isinstance(auto_pad, bytes) else auto_pad
    checks.choice("auto_pad", mode, ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
    ends = _ints("pads", pads, 2 * len(sizes), 0)
    if mode != "NOTSET" and any(ends):
        raise ValueError(f"pads must not be given with auto_pad={mode!r}, but are {pads}")
    if not mode.startswith("SAME"):
        return tuple(zip(ends[: len(sizes)], ends[len(sizes) :], strict=True))
    pairs = map(same_padding, sizes, extents, strides)
    return tuple((a, b) if mode == "SAME_UPPER" else (b, a) for a, b in pairs)
