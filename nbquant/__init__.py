"""Fast, bit-exact quantization kernels for NumPy and GPU arrays."""

# The disk cache comes first, to note the state of the package's files before they are read.
from nbquant._backend import disk_cache as _disk_cache  # noqa: F401

# isort: split
from nbquant import _former_modules
from nbquant._base import submodules as _submodules
from nbquant._base.formats import (
    Codebook,
    Float,
    Int,
    float4_e2m1fn,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    int2,
    int4,
    int8,
    int16,
    int32,
    nf4,
    uint2,
    uint4,
    uint8,
    uint16,
)
from nbquant._observers.histogram import HistogramObserver
from nbquant._observers.observer import MinMaxObserver, MovingAverageObserver
from nbquant._ops.apply import (
    apply_mask,
    dequantize,
    fake_quantize,
    fake_quantize_backward,
    gradient_mask,
    learnable_backward,
    quantize,
)
from nbquant._ops.bytes import LAYOUTS, decode, embedding_bag, encode, pack, unpack
from nbquant._ops.choose import choose_qparams, fake_quantize_dynamic, minmax, quantize_dynamic
from nbquant._saving.manifest import load, save
from nbquant._values.qparams import QParams, Quantized
from nbquant._values.scheme import (
    MXFP4,
    MXFP6_E2M3,
    MXFP6_E3M2,
    MXFP8,
    MXFP8_E5M2,
    MXINT8,
    NF4,
    NVFP4,
    Scheme,
)

__version__ = "0.1.0"
__getattr__ = _submodules.on_demand(__name__, "checkpoint", "compat", "jax", "nn", "torch")

__all__ = [
    "LAYOUTS",
    "MXFP4",
    "MXFP6_E2M3",
    "MXFP6_E3M2",
    "MXFP8",
    "MXFP8_E5M2",
    "MXINT8",
    "NF4",
    "NVFP4",
    "Codebook",
    "Float",
    "HistogramObserver",
    "Int",
    "MinMaxObserver",
    "MovingAverageObserver",
    "QParams",
    "Quantized",
    "Scheme",
    "apply_mask",
    "choose_qparams",
    "decode",
    "dequantize",
    "embedding_bag",
    "encode",
    "fake_quantize",
    "fake_quantize_backward",
    "fake_quantize_dynamic",
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "gradient_mask",
    "int2",
    "int4",
    "int8",
    "int16",
    "int32",
    "learnable_backward",
    "load",
    "minmax",
    "nf4",
    "pack",
    "quantize",
    "quantize_dynamic",
    "save",
    "uint2",
    "uint4",
    "uint8",
    "uint16",
    "unpack",
]

_former_modules.install({name: globals()[name] for name in __all__})
