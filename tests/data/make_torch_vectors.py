"""Writes torch_vectors.safetensors: small inputs, and what PyTorch makes of them.

PyTorch is removing its quantized tensors, and these outlive them. They come from torch 2.13.0 on an
x86-64 CPU with AVX-512:

    python -m tests.data.make_torch_vectors
"""

import warnings
from pathlib import Path

import numpy as np
import safetensors.numpy

import nbquant as nq
from tests.support import from_torch, random_qparams, tie_heavy, to_torch

PATH = Path(__file__).with_name("torch_vectors.safetensors")

FORMATS = {"quint8": nq.uint8, "qint8": nq.int8, "qint32": nq.int32}
FORMATS |= {"quint4x2": nq.uint4, "quint2x4": nq.uint2}

#: The operator, the codes, the kind of zero point and the input's dtype.
CASES = [
    *(f"quantize_per_tensor-{codes}-int-float32" for codes in FORMATS),
    "quantize_per_channel-qint8-int-float32",
    "quantize_per_channel-qint32-int-float32",
    "quantize_per_channel-quint8-float-float32",
    "quantize_per_channel-quint4x2-float-float32",
    "fake_quantize_per_tensor_affine-qint8-int-float32",
    "fake_quantize_per_tensor_affine-qint8-int-float16",
    "fake_quantize_per_tensor_affine-qint8-int-bfloat16",
    "fake_quantize_per_tensor_affine-qint8-int-float64",
    "fake_quantize_per_channel_affine-qint8-int-float32",
    "fake_quantize_per_channel_affine-qint8-int-float64",
    "fake_quantize_per_channel_affine-quint8-float-float32",
    "fake_quantize_per_channel_affine-quint8-float-float16",
    "fake_quantize_per_channel_affine-quint8-float-float64",
]


def inputs(case, shape):
    operator, codes, zero, dtype = case.split("-")
    axis = 0 if "channel" in operator else None
    # PyTorch's int32 codes go through float32, so they are of use only near zero.
    format = nq.int16 if codes == "qint32" else FORMATS[codes]
    qp = random_qparams(format, shape, zero, seed=1, axis=axis)
    x = tie_heavy(qp, shape, dtype, edges=[0.0, -0.0, 1e-40, 6e4, -6e4])
    return {"x": x, "scale": np.array(qp.scale), "zero_point": np.array(qp.zero_point)}


def call(library, case, x, scale, zero_point, dtype_of=str):
    operator, codes, *_ = case.split("-")
    format = FORMATS[codes]
    qparams = (scale, zero_point, 0) if "channel" in operator else (float(scale), int(zero_point))
    target = (format.min, format.max) if "fake" in operator else (dtype_of(codes),)
    return getattr(library, operator)(x, *qparams, *target)


def torch_results(case, x, scale, zero_point):
    import torch

    with warnings.catch_warnings(action="ignore"):
        tensors = map(to_torch, (x, scale, zero_point))
        result = call(torch, case, *tensors, lambda name: getattr(torch, name))
        if not result.is_quantized:
            return {"values": from_torch(result)}
        codes, bits = result.int_repr().numpy(), FORMATS[case.split("-")[1]].bits
        if bits < 8:
            codes = codes.reshape(-1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        return {"codes": codes.reshape(x.shape), "values": result.dequantize().numpy()}


if __name__ == "__main__":
    arrays = {}
    for case in CASES:
        given = inputs(case, (4, 64))
        arrays |= {f"{case}/{k}": v for k, v in (given | torch_results(case, **given)).items()}
    safetensors.numpy.save_file(arrays, PATH)
