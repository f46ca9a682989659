"""Weights for `PackedLinear`, and what its results must be, in float64."""

import math

import numpy as np

import nbquant as nq

_EPSILON = 2.0**-24


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weight_in(kind, rows, columns):
    """`kind` is a scheme or a layout. The rows differ in size, and so do the stretches of each."""
    w = normal(rows, columns, seed=1) + 0.3
    w *= np.exp(normal(rows, 1, seed=2)) * (1.5 + np.sin(np.arange(columns, dtype=np.float32) / 9))
    return (
        (nq.encode(w, kind), kind, columns)
        if isinstance(kind, str)
        else nq.quantize_dynamic(w, kind)
    )


def values_of(weight):
    if isinstance(weight, nq.Packed):
        return weight.dequantize()
    return nq.dequantize(*weight) if isinstance(weight, nq.Quantized) else nq.decode(*weight)


def input_group(weight):
    """The columns that share an input's scale, as the manual gives them."""
    if isinstance(weight[1], str):
        by_layout = {"q2_k": 16, "q3_k": 16, "q6_k": 16}
        return by_layout.get(weight[1], 32)
    block, columns = weight.qparams.block, weight.codes.shape[1]
    width = block[1] if isinstance(block, tuple) else 1 if weight.qparams.axis == 1 else block
    group = 512 if (width or columns) >= columns else math.gcd(width, 512)
    return group if isinstance(weight.qparams.format, nq.Int) and group >= 16 else 32


def rounded_to_int8(x, group, limits_pairs=False):
    padded = np.pad(x.astype(np.float32), ((0, 0), (0, -x.shape[1] % group)))
    groups = padded.reshape(len(x), -1, group)
    scale = np.maximum(np.abs(groups).max(2, keepdims=True) / np.float32(127), np.float32(2**-126))
    if limits_pairs:
        sizes = np.abs(np.dstack([groups, groups[..., ::2] + groups[..., 1::2]]))
        scale = np.maximum(sizes.max(2, keepdims=True) / np.float32(126), np.float32(2**-126))
    steps = np.rint(groups * (1 / scale))
    return (steps.astype(np.float64) * scale).reshape(padded.shape)[:, : x.shape[1]]


def check_product(y, x, weight, bias=0, activations=None, limits_pairs=False):
    """Each output is within a few roundings of float32, at the size of the terms that it sums."""
    w = values_of(weight).astype(np.float64)
    x = (
        rounded_to_int8(x, input_group(weight), limits_pairs)
        if activations
        else x.astype(np.float64)
    )
    assert (y.shape, y.dtype) == ((len(x), len(w)), np.float32)
    limit = 8 * _EPSILON * (np.abs(x) @ np.abs(w).T + np.abs(bias))
    np.testing.assert_array_less(np.abs(y - (x @ w.T + bias)), limit + 2.0**-140)
