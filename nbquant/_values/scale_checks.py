"""Validates the scales and zero points that a caller gives to `QParams`."""

from typing import Any

import numpy as np

from nbquant._backend.device import Device
from nbquant._base.blocks import Granularity
from nbquant._base.dtypes import FLOAT32, FLOAT64
from nbquant._interop.arrays import take
from nbquant._values.rule import Rule
from nbquant._values.scaling import Scales

#: Scales between these, and their reciprocals, are normal float32 numbers in any float mode.
_LOWEST_PLAIN, _HIGHEST_PLAIN = 1e-37, 1e37


def plain_scales(rule: Rule, scale: Any, zero: Any) -> Scales | None:
    """Those of two Python numbers that are well inside every limit below, and otherwise None."""
    if type(scale) is not float or type(zero) is not int:
        return None
    lowest, highest, dtype = rule.whole_zeros
    if not (_LOWEST_PLAIN < scale < _HIGHEST_PLAIN and lowest <= zero <= highest):
        return None
    return Scales(np.array(scale, FLOAT32), np.array(zero, dtype) if zero else None)


def host_numbers(name: str, value: Any) -> tuple[Device, np.ndarray]:
    home, array = take(name, value)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, FLOAT64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return home, home.download(array)


def check_rank(scale: np.ndarray, granularity: Granularity) -> None:
    axis, block = granularity
    if isinstance(block, tuple):
        fits, allowed = scale.ndim == len(block), f"have {len(block)} axes for block={block}"
    elif block is not None:
        fits, allowed = scale.ndim >= 1, f"have the input's rank for block={block}"
    elif axis is not None:
        fits, allowed = scale.ndim == 1, f"have one value per channel for axis={axis}"
    else:
        fits, allowed = scale.ndim == 0, "be one number unless axis or block is given"
    if not fits:
        raise ValueError(f"scale must {allowed}, not shape {scale.shape}")


def _refuse(name: str, allowed: str, values: np.ndarray, bad: np.ndarray) -> None:
    """Raises for the first of `values` that is `bad`."""
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        place = f" at index {index}" if index else ""
        raise ValueError(f"{name} must be {allowed}, not {values[index]!s}{place}")


def positive_float32(name: str, values: np.ndarray, allow_nan: bool = False) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = values.astype(FLOAT32, order="C")
    bad = (result <= 0) | (np.isinf(result) if allow_nan else ~np.isfinite(result))
    _refuse(name, "positive and finite as a float32", values, bad)
    return result


def check_usable(rule: Rule, scale: np.ndarray, tensor_scale: np.ndarray | None) -> None:
    with np.errstate(over="ignore"):
        if tensor_scale is not None:
            positive_float32("scale times tensor_scale", scale * tensor_scale, allow_nan=True)
        if rule.arithmetic != "divide":
            reciprocal = (1 if tensor_scale is None else 1 / tensor_scale) / scale
            allowed = f"large enough to invert for arithmetic={rule.arithmetic!r}"
            _refuse("scale", allowed, scale, np.isinf(reciprocal))


def zero_points(rule: Rule, zero_point: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    zero = host_numbers("zero_point", zero_point)[1]
    if zero.ndim and zero.shape != shape:
        raise ValueError(f"zero_point must be one number or have shape {shape}, not {zero.shape}")
    if not np.can_cast(zero.dtype, np.int64, "same_kind"):
        dtype = FLOAT32
        with np.errstate(over="ignore"):
            _refuse("zero_point", "finite as a float32", zero, ~np.isfinite(zero.astype(dtype)))
    else:
        (lo, hi, dtype), exact = rule.whole_zeros, zero.astype(FLOAT64)
        allowed = f"from {lo} to {hi} for {rule.format}"
        _refuse("zero_point", allowed, zero, (exact < lo) | (exact > hi))
        if not exact.any():
            return None
    return np.broadcast_to(zero, shape).astype(dtype, order="C")
