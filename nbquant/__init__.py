"""Fast, bit-exact quantization kernels for NumPy and GPU arrays.

The input decides the device and the library of a result: NumPy, torch, JAX or CuPy. Numbers and
lists count as NumPy's. Values are float16, bfloat16, float32 or float64. A function that is given
`out` writes its result there and returns it. A bad argument raises `TypeError` or `ValueError`
before anything is written.

The examples assume `import numpy as np` and `import nbquant as nq`.
"""

# The disk cache comes first, to note the state of the package's files before they are read.
from nbquant._backend import disk_cache as _disk_cache  # noqa: F401

# isort: split
import typing as _typing

from nbquant import _former_modules
from nbquant._base import public as _public
from nbquant._base import submodules as _submodules
from nbquant._base.formats import (
    Codebook,
    Float,
    Format,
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
from nbquant._base.typing import Arithmetic, LayoutName, Rounding
from nbquant._observers.histogram import HistogramObserver
from nbquant._observers.inputs import InputObserver
from nbquant._observers.observer import MinMaxObserver, MovingAverageObserver, Observer
from nbquant._observers.observer import rebuild_observer as _rebuild_observer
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
from nbquant._ops.hadamard import hadamard
from nbquant._ops.quantized import Packed, Quantized
from nbquant._ops.scalars import ScalarFunctions, scalar_functions
from nbquant._ops.scalars import rebuild_scalar_function as _rebuild_scalar_function
from nbquant._saving.manifest import load, save
from nbquant._values.qparams import QParams
from nbquant._values.qparams import rebuild_qparams as _rebuild_qparams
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

# A type checker that saw `__getattr__` would accept any name.
if _typing.TYPE_CHECKING:
    from nbquant import checkpoint as checkpoint
    from nbquant import compat as compat
    from nbquant import jax as jax
    from nbquant import nn as nn
    from nbquant import torch as torch
else:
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
    "Arithmetic",
    "Codebook",
    "Float",
    "Format",
    "HistogramObserver",
    "InputObserver",
    "Int",
    "LayoutName",
    "MinMaxObserver",
    "MovingAverageObserver",
    "Observer",
    "Packed",
    "QParams",
    "Quantized",
    "Rounding",
    "ScalarFunctions",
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
    "hadamard",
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
    "scalar_functions",
    "uint2",
    "uint4",
    "uint8",
    "uint16",
    "unpack",
]

_public.publish(__name__)
# Pickles name these, so they stay here for good.
_public.pickle_as(__name__, "_rebuild_observer", _rebuild_observer)
_public.pickle_as(__name__, "_rebuild_qparams", _rebuild_qparams)
_public.pickle_as(__name__, "_rebuild_scalar_function", _rebuild_scalar_function)
_former_modules.install({name: globals()[name] for name in __all__})
