"""The documented behaviour in plain, slow NumPy, from the public attributes of the arguments.

Floats and codebooks are rounded by searching a table of their values, and a fused multiply-add is
done in exact fractions, so that nothing here shares a trick with the kernels.
"""

import functools
import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

import nbquant as nq

quietly = np.errstate(all="ignore")


def widened(x):
    """`x` in the dtype that it is computed in."""
    with np.errstate(invalid="ignore"):
        return np.asarray(x, np.float64 if x.dtype.itemsize == 8 else np.float32)


# Granularity


def _block_lengths(shape, axis, block):
    if isinstance(block, tuple):
        return block
    lengths = [None if block is None else 1] * len(shape)
    if block is not None:
        lengths[-1 if axis is None else axis] = block
    elif axis is not None:
        lengths[axis] = 1
    return lengths


def _block_slices(shape, axis, block):
    return [
        [slice(None)] if length is None else [slice(i, i + length) for i in range(0, n, length)]
        for n, length in zip(shape, _block_lengths(shape, axis, block), strict=True)
    ]


def scale_shape(shape, axis=None, block=None):
    if block is None:
        return () if axis is None else (shape[axis],)
    return tuple(len(slices) for slices in _block_slices(shape, axis, block))


def per_block(reduce, x, axis=None, block=None):
    """`reduce` of each block of `x`, in the shape of the scale."""
    blocks = itertools.product(*_block_slices(x.shape, axis, block))
    return np.array([reduce(x[(*index, ...)]) for index in blocks]).reshape(
        scale_shape(x.shape, axis, block)
    )


def per_element(values, shape, axis=None, block=None):
    """The value of each element's block."""
    numbers = [
        np.zeros(n, int) if length is None else np.arange(n) // length
        for n, length in zip(shape, _block_lengths(shape, axis, block), strict=True)
    ]
    counts = [len(slices) for slices in _block_slices(shape, axis, block)]
    return np.asarray(np.reshape(values, counts)[np.ix_(*numbers)])


# Rounding


def _goes_up(rounding, x, below, above, below_is_even):
    """Whether `x`, which lies between two neighbours, is rounded to the upper one."""
    middle = below / 2 + above / 2
    tie_goes_up = {"nearest_even": ~below_is_even, "nearest_away": x > 0, "nearest_up": True}
    if rounding in tie_goes_up:
        return (x > middle) | ((x == middle) & tie_goes_up[rounding])
    upward = {"toward_zero": middle < 0, "floor": False, "ceil": True}[rounding]
    return (x >= above) | ((x > below) & upward)


def _round_to_integer(x, rounding):
    x = x.astype(np.float64)
    below = np.floor(x)
    return below + _goes_up(rounding, x, below, below + 1, below % 2 == 0)


@functools.cache
def magnitudes(format):
    """A float format's finite values from zero up, by code, and then the one that would follow."""
    e, m = format.exponent_bits, format.mantissa_bits
    reserved = {"ieee": 2**m, "fn": 1, "fnuz": 0, "none": 0}[format.specials]
    exponent, mantissa = np.divmod(np.arange(2 ** (e + m) - reserved + 1), 2**m)
    return ((exponent > 0) + mantissa / 2**m) * 2.0 ** (np.maximum(exponent, 1) - format.bias)


def _round_to_float(x, format, rounding, saturate):
    table, x = magnitudes(format), x.astype(np.float64)
    beyond = table.size - 1
    inner = np.clip(np.searchsorted(table, abs(x), "right") - 1, 0, beyond - 1)
    up = _goes_up(rounding, x, table[inner], table[inner + 1], inner % 2 == 0)
    down = ~_goes_up(rounding, x, -table[inner + 1], -table[inner], inner % 2 == 1)
    place = np.where(abs(x) >= table[-1], beyond, inner + np.where(x < 0, down, up))
    inside = (place < beyond) & ~np.isnan(x)
    level = table[np.minimum(place, beyond - 1)]
    if not saturate:
        inward = {"toward_zero": True, "floor": x > 0, "ceil": x < 0}.get(rounding, False)
        overflow = np.inf if format.specials == "ieee" else np.nan
        level = np.where(inside | (inward & np.isfinite(x)), level, overflow)
    level = np.where(np.isnan(x), np.nan, np.copysign(level, x))
    if format.specials == "none":
        level = np.where(np.isnan(x), -table[-2], level)
    return (level + 0.0 if format.specials == "fnuz" else level), inside


def _round_to_codebook(x, format, rounding):
    table = np.array(format.values, x.dtype)
    table = np.array([2 * table[0] - table[1], *table, 2 * table[-1] - table[-2]])
    below = np.clip(np.searchsorted(table, x, "right") - 1, 0, table.size - 2)
    place = below + _goes_up(rounding, x, table[below], table[below + 1], np.True_)
    place = np.where(np.isnan(x), 0, place)
    inside = (place > 0) & (place < table.size - 1)
    return table[np.clip(place, 1, table.size - 2)].astype(np.float64), inside


def fma(a, b, c):
    """`a * b + c`, rounded once to the dtype of `a`."""
    a, b, c = np.broadcast_arrays(a, b, c)
    result = np.array(a.astype(np.float64) * b + c, a.dtype)
    for i in map(tuple, np.argwhere(np.isfinite(result) & (a != 0))):
        exact = Fraction(float(a[i])) * Fraction(float(b[i])) + Fraction(float(c[i]))
        guess = a.dtype.type(float(exact))
        near = [guess, *(np.nextafter(guess, a.dtype.type(end)) for end in (-np.inf, np.inf))]
        result[i] = min(filter(np.isfinite, near), key=lambda y: abs(Fraction(float(y)) - exact))
    return result


# The equation


class Params(NamedTuple):
    """Qparams for each element, in the dtype of the computation. `zero` is float64."""

    scale: np.ndarray
    reciprocal: np.ndarray
    zero: np.ndarray


def _params(qp, shape, dtype):
    def spread(values, dtype):
        return per_element(np.asarray(values), shape, qp.axis, qp.block).astype(dtype)

    scale = spread(qp.scale, dtype)
    reciprocal = 1 / scale
    if qp.tensor_scale is not None:
        reciprocal = 1 / np.asarray(qp.tensor_scale, dtype) / spread(qp.stored_scale, dtype)
    return Params(scale, reciprocal, spread(qp.zero_point, np.float64))


@quietly
def rounded(x, qp):
    """The number that each code stands for, as float64, and whether the clamp left it alone."""
    x, format = widened(x), qp.format
    scale, reciprocal, zero = _params(qp, x.shape, x.dtype)
    afterwards = np.zeros_like(zero)
    if isinstance(format, nq.Int) and qp.arithmetic in ("divide", "reciprocal"):
        afterwards = np.trunc(zero)
    before = (zero - afterwards).astype(x.dtype)
    steps = x / scale if qp.arithmetic == "divide" else x * reciprocal
    moved = fma(x, reciprocal, before) if qp.arithmetic == "reciprocal_fma" else steps + before
    steps = np.where(before == 0, steps, moved)
    if isinstance(format, nq.Float):
        return _round_to_float(steps, format, qp.rounding, qp.saturate)
    if isinstance(format, nq.Codebook):
        return _round_to_codebook(steps, format, qp.rounding)
    whole = _round_to_integer(steps, qp.rounding) + afterwards
    level = np.where(np.isnan(whole), format.min, np.clip(whole, format.min, format.max))
    return level + 0.0, level == whole


@quietly
def levels_of(codes, format):
    """The number that each code stands for, as float64."""
    if isinstance(format, nq.Codebook):
        return np.array(format.values)[codes]
    if isinstance(format, nq.Int) or codes.dtype.kind != "u":
        return codes.astype(np.float64)
    table = magnitudes(format)[:-1]
    negative, place = np.divmod(codes.astype(int), 2 ** (format.bits - 1))
    level = np.where(place < table.size, table[np.minimum(place, table.size - 1)], np.nan)
    if format.specials == "ieee":
        level = np.where(place == table.size, np.inf, level)
    if format.specials == "fnuz":
        level = np.where((place == 0) & (negative == 1), np.nan, level)
    return np.where(negative, -level, level)


@quietly
def values_of(levels, qp, dtype):
    compute = widened(np.empty(0, dtype)).dtype
    scale, _, zero = _params(qp, levels.shape, compute)
    return np.asarray((levels - (zero + 0.0)).astype(compute) * scale).astype(dtype)


def fake_quantize(x, qp):
    return np.where(np.isnan(widened(x)), x, values_of(rounded(x, qp)[0], qp, x.dtype))


@quietly
def learnable_terms(dy, x, qp, grad_factor=1.0):
    """What each element adds to `dscale` and to `dzero`, as float64."""
    level, inside = rounded(x, qp)
    scale, _, zero = _params(qp, x.shape, np.float64)
    x, dy = x.astype(np.float64), dy.astype(np.float64) * grad_factor
    dscale = dy * np.where(inside, level - zero - x / scale, level - zero)
    return dscale, np.where(inside, 0, -dy * scale)


# Choosing qparams


def minmax(x, axis=None, block=None):
    x = widened(x)
    lo = per_block(lambda b: b[np.isfinite(b)].min(initial=np.inf), x, axis, block)
    hi = per_block(lambda b: b[np.isfinite(b)].max(initial=-np.inf), x, axis, block)
    return lo.astype(x.dtype), hi.astype(x.dtype)


@quietly
def qparams_for_range(lo, hi, scheme):
    """The scale and zero point, for ranges that overflow nothing and a scale that is not E8M0."""
    format = scheme.format
    is_int = isinstance(format, nq.Int)
    lowest, highest = format.min, format.max
    if scheme.reduce_range:
        lowest, highest = lowest // 2, highest // 2
    limits = ml_dtypes.finfo(scheme.scale_format)
    smallest = scheme.min_scale or (2.0**-23 if is_int else 2.0**-126)
    smallest = max(smallest, float(limits.smallest_subnormal))

    def stored(scale):
        scale = np.clip(scale, smallest, float(limits.max)).astype(np.float32)
        return _in_scale_format(scale, scheme)

    if scheme.mapping == "float":
        lo, hi = np.where(lo <= hi, lo, 0), np.where(lo <= hi, hi, 0)
        scale = (hi - lo) / (highest - lowest)
        scale = stored(np.where(scale > min(smallest, 2.0**-23), scale, 1))
        return scale, (lowest - lo / scale).astype(np.float32)
    lo, hi = np.minimum(lo, 0), np.maximum(hi, 0)
    if scheme.mapping == "affine":
        scale = stored((hi - lo) / (highest - lowest))
        return scale, np.clip(lowest - np.rint(lo / scale).astype(int), lowest, highest)
    reach = (highest - lowest) / 2 if is_int else max(-lowest, highest)
    middle = (lowest + highest) / 2 if is_int else 0
    middle = middle if highest - lowest == 1 else math.ceil(middle)
    return stored(np.maximum(-lo, hi) / reach), np.full(lo.shape, middle)


def _in_scale_format(scale, scheme):
    stored = scale.astype(scheme.scale_format)
    if scheme.scale_rule == "rceil":
        following = (stored.view(f"u{stored.itemsize}") + 1).view(stored.dtype)
        stored = np.where(stored.astype(np.float32) < scale, following, stored)
    return stored.astype(np.float32)


def _power_of_two(magnitude, scheme):
    format = scheme.format
    reach = (format.max - format.min) / 2
    top, exponent = math.floor(math.log2(reach)), np.log2(magnitude.astype(np.float64))
    if scheme.scale_rule == "rceil":
        return 2 ** np.ceil(np.log2((magnitude / reach).astype(np.float64)))
    if scheme.scale_rule == "even":
        last_place = 2 ** (np.floor(exponent) - getattr(format, "mantissa_bits", top))
        exponent = np.log2(magnitude + last_place / 2)
    return 2 ** ((np.ceil if scheme.scale_rule == "ceil" else np.floor)(exponent) - top)


def _two_levels(magnitude, scheme):
    reach, largest = scheme.format.max, float(ml_dtypes.finfo(scheme.scale_format).max)
    tensor_scale = magnitude.max() / (reach * largest)
    stored = np.clip(magnitude / reach / tensor_scale, scheme.min_scale, largest)
    return tensor_scale * _in_scale_format(stored, scheme)


def choose(x, scheme):
    """With E8M0 scales or a chosen tensor scale, only for symmetric schemes and moderate values."""
    lo, hi = minmax(x, scheme.axis, scheme.block)
    if scheme.scale_format != "float8_e8m0fnu" and scheme.tensor_scale is not True:
        return qparams_for_range(lo, hi, scheme)
    formula = _two_levels if scheme.tensor_scale is True else _power_of_two
    return formula(np.maximum(-lo, hi), scheme).astype(np.float32), np.zeros(lo.shape, int)
