"""PyTorch: whole models in fewer bits, and quantization-aware training."""

from nbquant._base import public as _public
from nbquant.torch import _transforms  # noqa: F401 (it registers the operators' rules)
from nbquant.torch._functional import fake_quantize, quantize_gradient
from nbquant.torch._learned import LearnableFakeQuantize
from nbquant.torch._models.dynamic import quantize_model
from nbquant.torch._models.int8 import Int8Layer
from nbquant.torch._models.packed import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear
from nbquant.torch._models.prepared import PreparedLayer
from nbquant.torch._models.static import convert, prepare
from nbquant.torch._observed import FakeQuantize, freeze

__all__ = [
    "FakeQuantize",
    "Int8Layer",
    "LearnableFakeQuantize",
    "PreparedLayer",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "QuantizedLinear",
    "convert",
    "fake_quantize",
    "freeze",
    "prepare",
    "quantize_gradient",
    "quantize_model",
]

_public.publish(__name__)
