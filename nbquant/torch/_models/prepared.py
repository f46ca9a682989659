"""The module that `prepare` puts in the place of a layer."""

from typing import Any

import torch
from torch import Tensor, nn

from nbquant._values.scheme import Scheme
from nbquant.torch._functional import apply_scheme
from nbquant.torch._models.layer_kinds import LayerLike
from nbquant.torch._observed import FakeQuantize


class PreparedLayer(LayerLike):
    """What `prepare` makes of a `Linear`, `Conv1d` or `Conv2d`: it rounds its input and its weight.

    `weight` and `bias` are the layer's parameters, and `scheme` is for the weight. Its children,
    which may be None, are the `FakeQuantize` `input_quantizer`, and a folded `norm` and `pool`.

    >>> import torch
    >>> layer = nq.torch.prepare(torch.nn.Linear(2, 2))
    >>> _ = layer(torch.tensor([0.0, 127.5]))
    >>> layer.input_quantizer.qparams()
    QParams(uint8, scale=0.5, zero_point=0)
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    norm: Any
    input_quantizer: FakeQuantize | None
    #: For one among converted layers, whose channels-last images it must not pass on.
    returns_contiguous = False

    def __init__(
        self,
        layer: Any,
        scheme: Scheme,
        input_quantizer: FakeQuantize | None,
        norm: nn.Module | None,
        pool: nn.Module | None,
        hides_strides: bool,
    ) -> None:
        """It takes over the layer's parameters, the norm and the pool."""
        super().__init__()
        self._take_options(layer)
        self.scheme, self.hides_strides = scheme, hides_strides
        self.register_parameter("weight", layer.weight)
        self.register_parameter("bias", layer.bias)
        self.input_quantizer = input_quantizer and input_quantizer.train(self.training)
        self.norm, self.pool = norm, pool

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.input_quantizer is None else self.input_quantizer(input)
        if self.norm is not None:
            self._check_batched(x)
            if self.norm.training:
                return self._pooled(self.norm(self._before_norm(x)))
        weight, bias = self.folded()
        bias = None if bias is None else bias.to(self.weight.dtype)
        y = self._pooled(self._in_floats(x, self._rounded(weight), bias))
        return y.contiguous() if self.returns_contiguous else y

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, with the running statistics of any norm, and before rounding."""
        if self.norm is None:
            return self.weight, self.bias
        gain, mean = self._gain(), self.norm.running_mean
        bias = gain * (-mean if self.bias is None else self.bias - mean)
        bias = bias if self.norm.bias is None else bias + self.norm.bias
        return self.weight * self._per_row(gain), bias

    def _before_norm(self, x: Tensor) -> Tensor:
        """The weight is rounded as it will be once folded, but the norm still sees the batch."""
        gain = self._gain().detach()
        # A channel that is switched off still needs a gradient, to be switched on.
        gain = self._per_row(torch.where(gain.abs() < 2.0**-12, 1, gain))
        return self._in_floats(
            x, (self._rounded(self.weight * gain) / gain).to(self.weight.dtype), self.bias
        )

    def _gain(self) -> Tensor:
        """In float32 at least, where rounding it does not move codes."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        gain = (self.norm.running_var.to(dtype) + self.norm.eps).rsqrt()
        return gain if self.norm.weight is None else gain * self.norm.weight

    def _per_row(self, numbers: Tensor) -> Tensor:
        return numbers.reshape(-1, *[1] * (self._axes + 1))

    def _rounded(self, weight: Tensor) -> Tensor:
        rows = apply_scheme(weight.flatten(1), self.scheme)
        return rows.reshape(weight.shape).to(self.weight.dtype)

    def _get_name(self) -> str:
        return f"Prepared{self._kind_name()}"

    def extra_repr(self) -> str:
        return f"{self._sizes}, {self.scheme}"
