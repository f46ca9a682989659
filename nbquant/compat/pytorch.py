"""PyTorch's quantization operators, with its arguments and, on finite input, its bits.

They take any array, and never import torch. Where PyTorch wraps around or loses a NaN, they follow
nbquant's rules: out of range saturates by sign, and fake quantization keeps NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbquant._arithmetic.codes import IntCodes
from nbquant._arithmetic.elementwise import RuleStep
from nbquant._arithmetic.step import Site
from nbquant._backend.device import Device
from nbquant._base import checks
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64
from nbquant._base.eager import eager
from nbquant._base.formats import FormatLike, Int, int8, int32, uint2, uint4, uint8
from nbquant._base.typing import Arithmetic, ArrayLike, ArrayT, Operand
from nbquant._interop.arrays import Source
from nbquant._lanes import Lanes, fma, isnan, static, where
from nbquant._ops.apply import apply_step, fake_quantize_backward, quantize
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scale_checks import host_numbers

__all__ = [
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "fake_quantize_per_tensor_affine_backward",
    "fake_quantize_per_tensor_affine_forward",
    "quantize_per_channel",
    "quantize_per_tensor",
]

_FORMATS = {"quint8": uint8, "qint8": int8, "qint32": int32, "quint4x2": uint4, "quint2x4": uint2}
_FORMATS |= {format.name: format for format in _FORMATS.values()}
_PER_TENSOR_ARITHMETIC: dict[int, Arithmetic] = {8: "reciprocal_fma", 32: "reciprocal_add"}


@eager
def quantize_per_tensor(
    input: ArrayLike[ArrayT], scale: Operand, zero_point: Operand, dtype: FormatLike
) -> Quantized[ArrayT]:
    """`dtype` is one of PyTorch's quantized dtypes, its name, or the format or dtype of its codes.

    `quint4x2` and `quint2x4` give one code per element: `nbquant.pack` packs them.

    >>> from nbquant.compat import pytorch
    >>> pytorch.quantize_per_tensor([1.0, 200.0], 0.5, 10, "quint8").codes
    array([ 12, 255], dtype=uint8)
    """
    format = _format(dtype)
    qp = _per_tensor(
        format, scale, zero_point, _PER_TENSOR_ARITHMETIC.get(format.bits, "reciprocal")
    )
    return Quantized(quantize(input, qp), qp)


@eager
def quantize_per_channel(
    input: ArrayLike[ArrayT], scales: Operand, zero_points: Operand, axis: int, dtype: FormatLike
) -> Quantized[ArrayT]:
    """Like `quantize_per_tensor`, with a scale and an integer or float zero point per channel.

    >>> from nbquant.compat import pytorch
    >>> pytorch.quantize_per_channel([1.0, 1.0], [0.5, 0.25], [0, 10], 0, "qint8").codes
    array([ 2, 14], dtype=int8)
    """
    axis = checks.integer("axis", axis)
    qp = QParams(_format(dtype), scales, zero_points, axis=axis, arithmetic="reciprocal_add")
    return Quantized(quantize(input, qp), qp)


@eager
def fake_quantize_per_tensor_affine(
    input: ArrayLike[ArrayT], scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> ArrayT:
    """Rounds to the codes from `quant_min` to `quant_max`, and back. It records no gradient.

    A float zero point loses its fraction, here and in every operator that is per tensor.

    >>> from nbquant.compat import pytorch
    >>> pytorch.fake_quantize_per_tensor_affine([1.2, 200.0], 0.5, 0, 0, 255)
    array([  1. , 127.5])
    """
    qp = _per_tensor(_between(quant_min, quant_max), scale, zero_point)
    return _fake_quantize(Source("input", input), qp, FLOAT32)


@eager
def fake_quantize_per_channel_affine(
    input: ArrayLike[ArrayT],
    scale: Operand,
    zero_point: Operand,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> ArrayT:
    """Like `fake_quantize_per_tensor_affine`. The zero points may be integers or floats.

    >>> from nbquant.compat import pytorch
    >>> pytorch.fake_quantize_per_channel_affine([1.2, 1.2], [0.5, 0.25], [0, 0], 0, 0, 255)
    array([1.  , 1.25])
    """
    source, axis = Source("input", input), checks.integer("axis", axis)
    format = _between(quant_min, quant_max)
    qp = QParams(format, scale, zero_point, axis=axis, arithmetic="reciprocal")
    return _fake_quantize(source, qp, source.compute_dtype, per_channel=True)


@eager
def fake_quantize_per_tensor_affine_forward(
    X: ArrayLike[ArrayT],
    scale: Operand,
    zero_point: Operand,
    num_bits: int = 8,
    quant_delay: int = 0,
    iter: int = 0,
) -> ArrayT:
    """The operator of 2019, on unsigned codes. Up to `iter == quant_delay > 0` it copies `X`.

    >>> from nbquant.compat import pytorch
    >>> pytorch.fake_quantize_per_tensor_affine_forward([1.2, 200.0], 0.5, 0)
    array([  1. , 127.5])
    """
    source, qp = Source("X", X), _unsigned(num_bits, scale, zero_point)
    if _is_delayed(quant_delay, iter):
        return _copy(source, source.array)
    return _fake_quantize(source, qp, source.compute_dtype)


@eager
def fake_quantize_per_tensor_affine_backward(
    X: ArrayLike[ArrayT],
    dY: Operand,
    scale: Operand,
    zero_point: Operand,
    num_bits: int = 8,
    quant_delay: int = 0,
    iter: int = 0,
) -> ArrayT:
    """`dY` where the forward operator did not clamp, and 0 elsewhere.

    >>> from nbquant.compat import pytorch
    >>> pytorch.fake_quantize_per_tensor_affine_backward([1.2, 200.0], [3.0, 3.0], 0.5, 0)
    array([3., 0.])
    """
    qp = _unsigned(num_bits, scale, zero_point)
    if _is_delayed(quant_delay, iter):
        source = Source("X", X)
        return _copy(source, source.companion("dY", dY, COMPUTE_DTYPE))
    return fake_quantize_backward(dY, X, qp)


@static
class _TorchRoundTrip(RuleStep):
    """Like the core's, but for the precision in which PyTorch takes each step."""

    #: The dtype in which a code is scaled back, unless it is per channel with a float zero point.
    product: np.dtype
    #: Only these operators add a float zero point before they round.
    per_channel: bool

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        (scale, zero), product = site.block, self.product
        codes = self.method.outline.codes(site.operands, True)
        assert isinstance(codes, IntCodes)
        reciprocal = (1.0 / scale).to(x.dtype)
        if zero is None or zero.dtype.kind != "f" or not self.per_channel:
            steps, offset = x * reciprocal, zero
        else:
            steps, offset, product = fma(x, reciprocal, zero.to(x.dtype)).to(FLOAT32), None, FLOAT64
        level = codes.round(steps, "nearest_even", None, offset).level
        level = level.to(np.promote_types(level.dtype, product))
        centered = level if zero is None else level - zero.to(level.dtype)
        y = centered.to(product) * scale.to(product)
        return (where(isnan(x), x, y.to(x.dtype)),)


def _fake_quantize(
    source: Source, qp: QParams, product: np.dtype, per_channel: bool = False
) -> Any:
    scaling = scaling_of(qp)
    step = _TorchRoundTrip(scaling.rule.method, product, per_channel)
    return source.deliver(apply_step(step, scaling, source.device, source.array))


def _copy(source: Source, array: Any) -> Any:
    result = source.result(array.dtype)
    source.device.copy(result, array)
    return source.deliver(result)


def _format(dtype: Any) -> Int:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return _FORMATS[checks.choice("dtype", name.lower().removeprefix("torch."), _FORMATS)]


def _between(quant_min: Any, quant_max: Any) -> Int:
    lowest = checks.integer("quant_min", quant_min)
    return Int.between(lowest, checks.integer("quant_max", quant_max, lowest + 1))


def _unsigned(num_bits: Any, scale: Any, zero_point: Any) -> QParams:
    format = Int(checks.integer("num_bits", num_bits, 1, 32), signed=False)
    return _per_tensor(format, scale, zero_point)


def _per_tensor(
    format: Int, scale: Any, zero_point: Any, arithmetic: Arithmetic = "reciprocal"
) -> QParams:
    home, scale = _one_number("scale", scale)
    zero = _one_number("zero_point", zero_point)[1]
    if not np.can_cast(zero.dtype, INT64, "same_kind"):
        zero = np.trunc(zero.astype(FLOAT64))
        # Beyond the codes it stays a float, since `QParams` take no such integer.
        zero = zero.astype(INT64) if format.min <= zero <= format.max else zero
    return QParams(format, home.export(home.upload(scale)), zero, arithmetic=arithmetic)


def _one_number(name: str, value: Any) -> tuple[Device, np.ndarray]:
    """PyTorch takes a tensor of any shape that has one element, and its observers give (1,)."""
    home, array = host_numbers(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, not shape {array.shape}")
    return home, array.reshape(())


def _is_delayed(quant_delay: Any, iter: Any) -> bool:
    delay = checks.integer("quant_delay", quant_delay, 0)
    return delay > 0 and checks.integer("iter", iter, 0) <= delay
