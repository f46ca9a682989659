"""Quantization-aware training in PyTorch."""

from nbquant._base import public as _public
from nbquant.torch import _transforms  # noqa: F401 (it registers the operators' rules)
from nbquant.torch._functional import fake_quantize
from nbquant.torch._learned import LearnableFakeQuantize
from nbquant.torch._observed import FakeQuantize

__all__ = ["FakeQuantize", "LearnableFakeQuantize", "fake_quantize"]

_public.publish(__name__)
