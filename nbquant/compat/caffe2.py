"""Caffe2's fused 8-bit row-wise operators: each row's codes, then a float32 scale and bias."""

from typing import Any

import nbquant as nq

__all__ = ["float_to_fused_8bit_rowwise_quantized", "fused_8bit_rowwise_quantized_to_float"]


def float_to_fused_8bit_rowwise_quantized(x: Any) -> Any:
    """`FloatToFused8BitRowwiseQuantized`: a last axis of `n` values becomes `n + 8` bytes."""
    return nq.encode(x, "rowwise8")


def fused_8bit_rowwise_quantized_to_float(data: Any) -> Any:
    """`Fused8BitRowwiseQuantizedToFloat`."""
    return nq.decode(data, "rowwise8")
