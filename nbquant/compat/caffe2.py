"""Caffe2's fused 8-bit row-wise operators: each row's codes, then a float32 scale and bias."""

from __future__ import annotations

import nbquant as nq
from nbquant._base.typing import ArrayLike, ArrayT

__all__ = ["float_to_fused_8bit_rowwise_quantized", "fused_8bit_rowwise_quantized_to_float"]


def float_to_fused_8bit_rowwise_quantized(x: ArrayLike[ArrayT]) -> ArrayT:
    """`FloatToFused8BitRowwiseQuantized`: a last axis of `n` values becomes `n + 8` bytes.

    It is `nbquant.encode(x, "rowwise8")`, with its errors.

    >>> nq.compat.caffe2.float_to_fused_8bit_rowwise_quantized(np.float32([0, 1.2, 255]))[:3]
    array([  0,   1, 255], dtype=uint8)
    """
    return nq.encode(x, "rowwise8")


def fused_8bit_rowwise_quantized_to_float(data: ArrayLike[ArrayT]) -> ArrayT:
    """`Fused8BitRowwiseQuantizedToFloat`.

    It is `nbquant.decode(data, "rowwise8")`, with its errors.

    >>> data = nq.encode(np.float32([0, 1.2, 255]), "rowwise8")
    >>> nq.compat.caffe2.fused_8bit_rowwise_quantized_to_float(data)
    array([  0.,   1., 255.], dtype=float32)
    """
    return nq.decode(data, "rowwise8")
