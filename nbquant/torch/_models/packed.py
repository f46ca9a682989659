"""The modules that `quantize_model` puts in the place of torch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbquant._base.blocks import Granularity
from nbquant._interop.tensor_checks import check_dispatchable
from nbquant._values.rule import rule_for
from nbquant._values.scheme import Scheme
from nbquant.nn._packed.fields import PANEL
from nbquant.nn._packed.multipliers import LARGEST_MEAN, LONGEST_SPAN
from nbquant.nn._packed.planes import STEP
from nbquant.torch import _onnx
from nbquant.torch._direct import is_direct
from nbquant.torch._models import packed_ops
from nbquant.torch._models.holder import Holder

#: The layers within a transformer seldom have more outputs for each input.
_MOST_WIDENING = 8
_INT8 = rule_for("int8", "nearest_even", "divide", True)


class QuantizedLinear(Holder):
    """What `quantize_model` makes of a `Linear`. It runs the kernels of `nn.PackedLinear`.

    `weight` has the values of its codes, and `packed()` returns those as a `Packed`. The gradient
    of its input is that of the float product.

    >>> import torch
    >>> nq.torch.quantize_model(torch.nn.Linear(64, 8))
    QuantizedLinear(64, 8, int8, axis=0, activations='dynamic')
    """

    _CAST = ("bias",)
    bias: Tensor | None
    #: What `convert` gives it, for an input that has a fixed range.
    input_quantizer: nn.Module | None

    def __init__(self, layer: nn.Module, weights: Scheme | Holder, activations: str | None) -> None:
        super().__init__(layer, weights, PANEL)
        self.out_features, self.in_features = self._shape
        self.activations = activations
        # Nothing evens out the errors of a vocabulary's head, and its inputs have huge outliers.
        is_head = self.out_features > _MOST_WIDENING * self.in_features
        self._group = STEP if is_head else LONGEST_SPAN
        bias: Any = layer.bias
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self.input_quantizer = None

    def forward(self, input: Tensor) -> Tensor:
        # A module's own `__getattr__` would take a tenth of a small call.
        buffers: Any = self._buffers
        quantizer = self.input_quantizer
        x = input if quantizer is None else quantizer(input)
        data, bias = buffers["packed_weight"], buffers["bias"]
        group = 0 if self.activations is None else self._group
        if is_direct(x, bias):
            return packed_ops.packed_linear(x, data, bias, self._description, group)
        if isinstance(x, Tensor):
            check_dispatchable("input", x)
        if _onnx.is_exporting():
            return functional.linear(self._rounded(x) if group else x, self._matrix(), bias)
        return packed_ops.linear(x, data, bias, self._description, group)

    def _rounded(self, x: Tensor) -> Tensor:
        """What the kernel makes of its input, for ONNX."""
        multiplier = packed_ops.product_of(self._description, self._group).multiplier

        def round_rows(rows: Tensor) -> Tensor:
            largest, reach = rows.abs().amax(1), 127
            if multiplier.limits_pairs:
                sums = (rows[:, ::2] + rows[:, 1::2]).abs().amax(1)
                largest, reach = torch.maximum(largest, sums), 2 * LARGEST_MEAN
            scale = (largest / reach).clamp(min=2.0**-126)
            # An input that is itself quantized has ties, which dividing would settle otherwise.
            rows = (rows * scale.reciprocal()[:, None]).round() * scale[:, None]
            return _onnx.round_trip(rows, scale, None, _INT8, Granularity(0))

        group = min(multiplier.group, self.in_features + self.in_features % 2)
        return _onnx.by_groups(round_rows, x.float(), group).to(x.dtype)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}"
        return f"{sizes}, {super().extra_repr()}, activations={self.activations!r}"


class _Table(Holder):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def __init__(self, layer: nn.Module, weights: Scheme | Holder) -> None:
        super().__init__(layer, weights, panel=1)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {super().extra_repr()}"


class QuantizedEmbedding(_Table):
    """What `quantize_model` makes of an `Embedding`. It decodes only the rows that are asked for.

    For `weight` and `packed()`, see `QuantizedLinear`. A bad index raises `IndexError`.

    >>> import torch
    >>> nq.torch.quantize_model(torch.nn.Embedding(100, 64), nq.NF4)
    QuantizedEmbedding(100, 64, nf4, block=64)
    """

    def forward(self, input: Tensor) -> Tensor:
        if is_direct(input):
            return packed_ops.packed_rows(input, self.packed_weight, self._description, self._dtype)
        if _onnx.is_exporting():
            return functional.embedding(input, self._matrix())
        return packed_ops.rows(input, self.packed_weight, self._description, self._dtype)


class QuantizedEmbeddingBag(_Table):
    """What `quantize_model` makes of an `EmbeddingBag`, with the same arguments and options.

    Bags are added up in float32, straight from the codes. For the rest, see `QuantizedEmbedding`.

    >>> import torch
    >>> bag = nq.torch.quantize_model(torch.nn.EmbeddingBag(100, 64, padding_idx=0))
    >>> bag(torch.tensor([[5, 7, 0], [9, 0, 0]])).shape
    torch.Size([2, 64])
    """

    mode: str
    include_last_offset: bool

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        factors, direct = per_sample_weights, is_direct(input, per_sample_weights)
        if not direct and _onnx.is_exporting():
            options: dict[str, Any] = {
                "include_last_offset": self.include_last_offset,
                "padding_idx": self.padding_idx,
            }
            return functional.embedding_bag(
                input,
                self._matrix(),
                offsets,
                mode=self.mode,
                per_sample_weights=factors,
                **options,
            )
        bounds = self._bounds(input, offsets)
        if factors is not None:
            if self.mode != "sum" or factors.shape != input.shape:
                raise ValueError(
                    f"per_sample_weights needs mode='sum' and shape {tuple(input.shape)}, "
                    f"not {self.mode!r} and {tuple(factors.shape)}"
                )
            factors = factors.float().flatten()
        padding = -1 if self.padding_idx is None else self.padding_idx
        weight = self.packed_weight, self._description
        pool = packed_ops.packed_bags if direct else packed_ops.bags
        return pool(input.flatten(), bounds, factors, *weight, self.mode, padding).to(self._dtype)

    def _bounds(self, input: Tensor, offsets: Tensor | None) -> Tensor:
        """Where each bag starts, and where the last one ends."""
        if input.is_nested:
            raise TypeError("input must not be nested: pass its values() and offsets()")
        if (input.ndim, None if offsets is None else offsets.ndim) not in ((2, None), (1, 1)):
            raise ValueError(
                "input must have two axes and no offsets, or one axis and offsets of one axis, not "
                f"{input.ndim} and {'none' if offsets is None else f'offsets of {offsets.ndim}'}"
            )
        if offsets is None:
            return torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
        if self.include_last_offset:
            return offsets.long()
        return functional.pad(offsets.long(), (0, 1), value=input.shape[0])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
