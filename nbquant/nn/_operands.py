"""Checks the arrays and qparams that the layers take."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.device import Device
from nbquant._base import checks
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import FLOAT32, INT64, INTEGERS, UINT8
from nbquant._base.formats import Int
from nbquant._interop.arrays import take, take_typed
from nbquant._ops.apply import UNPACK_ADVICE, check_codes
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.rule import largest_byte
from nbquant.cpu._device import HOST


class Affine(NamedTuple):
    """The qparams of an activation, as plain numbers."""

    format: Int
    #: A float32 value.
    scale: float
    zero: int

    @property
    def reach(self) -> int:
        """The largest `|code - zero|`, for any code of the dtype."""
        return max(self.zero + self.lift, 255 - self.zero - self.lift)

    @property
    def lift(self) -> int:
        """What kernels add to a code to make it unsigned, by flipping its top bit."""
        return 128 if self.format.signed else 0


class Activation(NamedTuple):
    device: Device
    codes: np.ndarray
    affine: Affine


class Weight(NamedTuple):
    codes: np.ndarray
    #: float32, one for each output channel.
    scale: np.ndarray
    #: int64, one for each output channel.
    zero: np.ndarray


def host_array(
    name: str, value: Any, dtypes: Collection[np.dtype] | None = None
) -> tuple[Device, np.ndarray]:
    device, array = take(name, value) if dtypes is None else take_typed(name, value, dtypes)
    if not device.is_host:
        raise ValueError(f"{name} must be on the CPU, where the layers run, not on {device.name}")
    return device, array


def activation(name: str, value: Any) -> Activation:
    device, codes, qparams = _quantized(name, value)
    return Activation(device, codes, affine(f"{name}.qparams", qparams))


def affine(name: str, qparams: Any) -> Affine:
    format = _byte_format(name, qparams)
    if qparams.axis is not None or qparams.block is not None:
        raise ValueError(f"{name} must be per tensor, not {_granularity(qparams)}")
    scale, zero = _scale_and_zero(name, qparams)
    return Affine(format, float(scale), int(zero))


def output_affine(out_qparams: Any) -> Affine | None:
    if out_qparams is None:
        return None
    result = affine("out_qparams", out_qparams)
    if out_qparams.rounding != "nearest_even":
        raise ValueError(
            f"out_qparams must have rounding='nearest_even', not {out_qparams.rounding!r}: "
            "the operation decides how its result is rounded"
        )
    return result


def weight(name: str, value: Any, channel_axis: int = 0) -> Weight:
    """Codes that have one scale, or one for each index of `channel_axis`."""
    _, codes, qparams = _quantized(name, value)
    channels = codes.shape[channel_axis] if codes.ndim > 1 else 1
    rank = max(codes.ndim, 1)
    axes = (channel_axis % rank, channel_axis % rank - rank)
    if qparams.block is not None or qparams.axis not in (None, *axes):
        raise ValueError(
            f"{name}.qparams must be per tensor or per output channel (axis={axes[0]}), "
            f"not {_granularity(qparams)}"
        )
    scale, zero = _scale_and_zero(f"{name}.qparams", qparams)
    if scale.shape not in ((), (channels,)):
        raise ValueError(
            f"{name}.qparams must have {channels} scales for codes of shape {codes.shape}, "
            f"not {scale.size}"
        )
    return Weight(codes, np.full(channels, scale), np.full(channels, zero).astype(INT64))


def bias(value: Any, channels: int, dtypes: Collection[np.dtype]) -> np.ndarray:
    array = host_array("bias", value, dtypes)[1]
    if array.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one for each output channel, not {array.shape}"
        )
    return array


def finite_bias(bias: np.ndarray) -> np.ndarray:
    """A copy of a float bias, as float32."""
    with np.errstate(over="ignore"):
        result = bias.astype(FLOAT32)
    check_bias(bias, np.isfinite(result), "finite as a float32")
    return result


def check_bias(bias: np.ndarray, is_allowed: np.ndarray, allowed: str) -> None:
    if not is_allowed.all():
        index = is_allowed.argmin()
        raise ValueError(f"bias must be {allowed}, not {bias[index]!s} at index {index}")


def check_features(shape: Shape, weight_shape: Shape) -> None:
    if shape[-1:] != weight_shape[1:]:
        raise ValueError(
            f"x must have {weight_shape[1]} features on its last axis for a weight of shape "
            f"{weight_shape}, not shape {shape}"
        )


def _quantized(name: str, value: Any) -> tuple[Device, np.ndarray, QParams]:
    if not (isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], QParams)):
        raise TypeError(f"{name} must be a Quantized(codes, qparams), not {type(value).__name__}")
    format = _byte_format(f"{name}.qparams", value[1])
    device, codes = host_array(f"{name}.codes", value[0], INTEGERS)
    if codes.dtype != format.dtype:
        check_codes(f"{name}.codes", device, codes, format.min, format.max)
        codes = codes.astype(format.dtype)
    elif codes.dtype == UINT8 and (largest := largest_byte(format)) is not None:
        check_codes(f"{name}.codes", device, codes, 0, largest, UNPACK_ADVICE)
    return device, codes, value[1]


def _byte_format(name: str, qparams: Any) -> Int:
    format = checks.instance(name, qparams, QParams).format
    if not isinstance(format, Int) or format.bits > 8:
        raise TypeError(f"{name} must have an integer format of at most 8 bits, not {format}")
    return format


def _scale_and_zero(name: str, qparams: QParams) -> tuple[np.ndarray, Any]:
    scale, zero, tensor_scale = scaling_of(qparams).on(HOST)
    if zero is not None and zero.dtype.kind == "f":
        bad = zero != np.clip(np.rint(zero), qparams.format.min, qparams.format.max)
        if bad.any():
            raise ValueError(
                f"{name} must have zero points that are codes of {qparams.format}, "
                f"not {zero[bad][0]!s}"
            )
    return scale if tensor_scale is None else scale * tensor_scale, 0 if zero is None else zero


def _granularity(qparams: QParams) -> str:
    return f"axis={qparams.axis}, block={qparams.block}"


def exported(device: Device, result: np.ndarray, out_qparams: QParams | None) -> Any:
    array = device.export(result)
    return array if out_qparams is None else Quantized(array, out_qparams)
