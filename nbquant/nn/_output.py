"""Output stages: what becomes of a tile's sums. docs/layers.md gives each formula."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbquant._arithmetic.step import as_operand, from_operand
from nbquant._base.dtypes import FLOAT32, FLOAT64, INT32, INT64
from nbquant._base.float_mode import with_subnormals
from nbquant._lanes import Lanes, Static, clamp, constant, maximum, static, where
from nbquant.nn._operands import Affine

REQUANTIZATIONS = ("onnxruntime", "fbgemm", "fixed_point_single", "fixed_point_double")
INT32_MAX = 2**31 - 1


class Formula(Static):
    #: `apply(sums, *per_channel, *limits)` returns what is stored.
    apply: Callable[..., Lanes]


class OutputStage(NamedTuple):
    formula: Formula
    #: Made by `per_channel`. The first is added to the sums, and wraps as they do.
    per_channel: tuple[np.ndarray, ...]
    limits: tuple[int, ...] = ()


@static
class _Sums(Formula):
    def apply(self, sums: Lanes, offset: Lanes) -> Lanes:
        return sums + offset


@static
class _Values(Formula):
    def apply(self, sums: Lanes, offset: Lanes, scale: Lanes, bias: Lanes, floor: Lanes) -> Lanes:
        return maximum((sums + offset).to(FLOAT32) * scale + bias, from_operand(floor, FLOAT32))


@static
class _FloatRescale(Formula):
    def apply(
        self, sums: Lanes, offset: Lanes, bias: Lanes, multiplier: Lanes, *limits: Lanes
    ) -> Lanes:
        return nearest_code(((sums + offset).to(FLOAT32) + bias) * multiplier, *limits)


@static
class _FixedPointRescale(Formula):
    """Shifts the product right twice: first with ties up, then with ties away from zero."""

    def apply(
        self,
        sums: Lanes,
        offset: Lanes,
        mantissa: Lanes,
        first: Lanes,
        second: Lanes,
        *limits: Lanes,
    ) -> Lanes:
        lowest, highest, zero = limits
        first, second, one = first.to(INT64), second.to(INT64), constant(1, INT64)
        steps = (sums + offset).to(INT64) * mantissa.to(INT64) + (one << first >> 1) >> first
        half = one << second >> 1
        steps = steps + where(steps < 0, maximum(half - 1, 0), half) >> second
        return clamp(steps, lowest, highest) + zero


def nearest_code(steps: Lanes, lowest: Lanes, highest: Lanes, zero: Lanes) -> Lanes:
    """An int32 whose low byte is the code. For the last three, see `code_limits`."""
    clamped = clamp(steps, lowest.to(FLOAT32), highest.to(FLOAT32))
    # Floats of this size are whole numbers, so the sum rounds to even and its low bits count.
    return (clamped + 1.5 * 2**23).view(INT32) + zero.to(INT32)


def code_limits(out: Affine, relu: bool = False) -> tuple[int, int, int]:
    """The least and the most steps that a code can be from the zero point, and the zero point."""
    return 0 if relu else out.format.min - out.zero, out.format.max - out.zero, out.zero


def per_channel(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values`, with room to load a whole tile's row at any of them."""
    result = np.zeros(len(values) + 64, dtype)
    result[: len(values)] = values
    return result


def plain_sums(offset: np.ndarray, dtype: np.dtype = INT32) -> OutputStage:
    return OutputStage(_Sums(), (per_channel(offset, dtype),))


class Sums(NamedTuple):
    """What is known about each output channel's sums before any is computed."""

    #: What the kernel's raw sum lacks.
    offset: np.ndarray
    #: No sum has a larger magnitude.
    bound: np.ndarray
    x_scale: float
    weight_scale: np.ndarray


@np.errstate(all="ignore")
@with_subnormals()
def output_stage(
    sums: Sums, bias: np.ndarray, out: Affine | None, relu: bool, requantization: str
) -> OutputStage:
    """The stage that gives codes of `out`, or else floats. `bias` is int64 or float32."""
    scale = np.float32(sums.x_scale) * sums.weight_scale
    _check_usable("x's scale times the weight's", scale, (scale > 0) & np.isfinite(scale))
    is_float = bias.dtype.kind == "f"
    steps = bias / scale if is_float else bias
    whole = np.rint(steps, dtype=FLOAT64)
    # A bias joins the integer sum if the formula says so, and if the total cannot overflow.
    joins = np.abs(whole) + sums.bound <= INT32_MAX
    if is_float and (out is None or requantization == "fbgemm"):
        joins[:] = False
    offset = per_channel(sums.offset + np.where(joins, whole, 0).astype(INT64), INT32)
    if out is None:
        rest = np.where(joins, 0, bias if is_float else bias * scale)
        arrays = (offset, per_channel(scale, FLOAT32), per_channel(rest, FLOAT32))
        return OutputStage(_Values(), arrays, (as_operand(0 if relu else -np.inf, FLOAT32),))
    limits = code_limits(out, relu)
    if requantization.startswith("fixed_point"):
        _check_usable("bias, in steps of the int32 sum that it is added to,", steps, joins)
        ratio = sums.x_scale * sums.weight_scale.astype(FLOAT64) / out.scale
        parts = _fixed_point(ratio, double=requantization == "fixed_point_double")
        factors = (per_channel(part, INT32) for part in parts)
        return OutputStage(_FixedPointRescale(), (offset, *factors), limits)
    multiplier = scale / np.float32(out.scale)
    _check_usable("the sum's scale over out_qparams'", multiplier, np.isfinite(multiplier))
    _check_usable("bias, in steps of the sum,", steps, np.isfinite(steps))
    rest = per_channel(np.where(joins, 0, steps), FLOAT32)
    return OutputStage(_FloatRescale(), (offset, rest, per_channel(multiplier, FLOAT32)), limits)


def _check_usable(what: str, values: np.ndarray, usable: np.ndarray) -> None:
    if not usable.all():
        channel = int(usable.argmin())
        raise ValueError(
            f"{what} is out of range in output channel {channel}: {values[channel]!s}. "
            "Choose less extreme scales"
        )


def _fixed_point(ratio: np.ndarray, double: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A 31-bit mantissa, and the two right shifts that make it `ratio`."""
    # Every sum but 0 saturates long before the ratio reaches this limit.
    fraction, exponent = np.frexp(np.minimum(ratio, 2.0**16))
    mantissa = np.floor(fraction * 2**31 + 0.5)
    carried = mantissa == 2**31
    exponent += carried
    mantissa = np.where(exponent < -31, 0, mantissa / (1 + carried))
    exponent = np.maximum(exponent, -31)
    second = np.maximum(-exponent, 0) * double
    return mantissa, 31 - exponent - second, second
