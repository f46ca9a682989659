"""Slow and obvious versions of the layers, and random operands for them."""

import math
from fractions import Fraction

import numpy as np

import nbquant as nq


def random_quantized(rng, shape, dtype="uint8", axis=None, symmetric=False):
    """Codes over the whole range, with a scale and a zero point for each index of `axis`."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    channels = () if axis is None else shape[axis]
    zero = (low + high) // 2 if symmetric else rng.integers(low, high, channels)
    qparams = nq.QParams(dtype, rng.uniform(0.005, 0.02, channels), zero, axis=axis)
    return nq.Quantized(rng.integers(low, high, shape, dtype), qparams)


def centered(x):
    """`codes - zero_point`, as int64."""
    codes, qparams = x
    shape = [1] * codes.ndim
    if qparams.axis is not None:
        shape[qparams.axis] = -1
    return codes.astype(np.int64) - qparams.zero_point.reshape(shape)


def both(option):
    return option if isinstance(option, tuple) else (option, option)


def windows(x, kernel, stride=1, padding=0, dilation=1, fill=0):
    """Axes: image, channel, output row, output column, tap row, tap column."""
    (sy, sx), (dy, dx) = both(stride), both(dilation)
    padded = np.pad(x, ((0, 0), (0, 0), *map(both, both(padding))), constant_values=fill)
    extent = ((kernel[0] - 1) * dy + 1, (kernel[1] - 1) * dx + 1)
    view = np.lib.stride_tricks.sliding_window_view(padded, extent, (2, 3))
    return view[:, :, ::sy, ::sx, ::dy, ::dx]


def conv2d(x, w, groups=1, **options):
    """In NCHW, and in the dtype of the operands."""
    pairs = zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    parts = [
        np.einsum("ncyxij,ocij->noyx", windows(a, w.shape[2:], **options), b) for a, b in pairs
    ]
    return np.concatenate(parts, 1)


def fixed_point(total, ratio, double):
    """One sum times `ratio`, in exact arithmetic."""
    fraction, exponent = math.frexp(ratio)
    mantissa = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    exact = Fraction(total * mantissa, 2**31)
    if not double or exponent >= 0:
        return math.floor(exact * Fraction(2) ** exponent + Fraction(1, 2))
    high = math.floor(exact + Fraction(1, 2))
    magnitude = math.floor(Fraction(abs(high), 2**-exponent) + Fraction(1, 2))
    return magnitude if high >= 0 else -magnitude


def requantized(sums, x_scale, w_scale, bias, out, name, relu=False):
    """The codes of sums whose last axis is the channel."""
    step = x_scale * w_scale
    is_float = bias.dtype.kind == "f"
    total = sums + (np.rint(bias / step).astype(np.int64) if is_float else bias)
    if name == "fbgemm" and is_float:
        steps = np.rint((sums.astype(np.float32) + bias / step) * (step / out.scale))
    elif name in ("onnxruntime", "fbgemm"):
        steps = np.rint(total.astype(np.float32) * (step / out.scale))
    else:
        ratio = float(x_scale) * w_scale.astype(np.float64) / float(out.scale)
        steps = np.frompyfunc(fixed_point, 3, 1)(total, ratio, name == "fixed_point_double")
    lowest = int(out.zero_point) if relu else out.format.min
    return np.clip(steps + int(out.zero_point), lowest, out.format.max).astype(out.format.dtype)
