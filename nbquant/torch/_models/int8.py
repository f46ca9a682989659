"""The module that `convert` puts in the place of a prepared layer."""

import copy
from typing import Any

import torch
from torch import Tensor

from nbquant._base.blocks import TENSOR, Granularity
from nbquant._ops.quantized import Quantized
from nbquant._values.descriptions import settings_from, settings_text
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.rule import checked_rule
from nbquant.torch import _onnx
from nbquant.torch._direct import is_direct
from nbquant.torch._models import int8_ops
from nbquant.torch._models.described import Described
from nbquant.torch._models.layer_kinds import LayerLike
from nbquant.torch._models.lazy_weight import weight_from
from nbquant.torch._models.prepared import PreparedLayer

#: The operator's tensors, after the input.
_BUFFERS = (
    *("weight_codes", "weight_scale", "weight_zero_point", "bias"),
    *("input_scale", "input_zero_point"),
)


class Int8Layer(Described, LayerLike):
    """What `convert` makes of a `PreparedLayer`. It runs the kernels of `nn.QConv2d`, on the CPU.

    It quantizes its input, sums the products of codes exactly, and returns floats. Its buffers are
    `weight_codes`, `weight_scale`, `weight_zero_point`, `bias`, `input_scale` and
    `input_zero_point`. `weight` has the values of the codes.

    >>> import torch
    >>> layer = nq.torch.prepare(torch.nn.Linear(2, 2))
    >>> _ = layer(torch.tensor([0.0, 127.5]))
    >>> nq.torch.convert(layer).input_scale
    tensor(0.5000)
    """

    def __init__(
        self, layer: PreparedLayer, weight: Quantized[Tensor], bias: Tensor | None, input: QParams
    ) -> None:
        """`weight` has a row of codes for each output. All the tensors are on the CPU."""
        super().__init__()
        self._take_options(layer)
        self._has_norm = layer.norm is not None
        (codes, qp), outputs = weight, len(layer.weight)
        tensors = (
            codes.reshape(layer.weight.shape),
            qp.scale.expand(outputs),
            qp.zero_point.to(codes.dtype).expand(outputs),
            torch.zeros(outputs, device="cpu") if bias is None else bias.detach().float().cpu(),
            input.scale.cpu(),
            input.zero_point.int().cpu(),
        )
        for name, tensor in zip(_BUFFERS, tensors, strict=True):
            self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))
        rounding = "nearest_even" if input.rounding == "stochastic" else input.rounding
        rule = checked_rule(scaling_of(input).rule.format, rounding, input.arithmetic, True)
        self._input_settings = settings_text(rule, TENSOR)
        ends = (f"from {each.min} to {each.max}" for each in (qp.format, rule.format))
        self._describe("weights {}, and inputs {}".format(*ends), layer.weight.dtype)
        self.pool = copy.deepcopy(layer.pool)
        options, pool = self._operator_options(layer.hides_strides), layer.pool
        window = pool and [pool.kernel_size, pool.stride, pool.padding, pool.dilation]
        self._options, self._direct_options = options.text(), options._replace(pool=window).text()

    @property
    def weight(self) -> Tensor:
        codes, scale, zero_point, *_ = self._tensors()

        def decode() -> Tensor:
            return int8_ops.weight_values(codes, scale, zero_point).to(self._dtype)

        return weight_from(codes, decode, codes.shape, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self._has_norm:
            self._check_batched(input)
        direct = is_direct(input)
        if not direct and _onnx.is_exporting():
            return self._pooled(self._for_onnx(input))
        x, buffers = self._as_images(input), self._tensors()
        if direct:
            y = int8_ops.int8_conv2d(x, self._direct_options, *buffers)
        else:
            y = self._pooled(int8_ops.conv2d(x, self._options, *buffers))
        if not self._axes:
            y = y.reshape(*input.shape[:-1], y.shape[1])
        elif input.ndim != 4:
            y = y.squeeze(2) if self._axes == 1 else y
            y = y.squeeze(0) if input.ndim == self._axes + 1 else y
        return y if input.dtype == torch.float32 else y.to(input.dtype)

    def _tensors(self) -> list[Any]:
        buffers = self._buffers
        return [buffers[name] for name in _BUFFERS]

    def _as_images(self, x: Tensor) -> Tensor:
        if not self._axes:
            if x.shape[-1:] != (self.in_features,):
                raise ValueError(
                    f"input must have {self.in_features} features on its last axis, "
                    f"not shape {tuple(x.shape)}"
                )
            return x.reshape(-1, x.shape[-1], 1, 1)
        if x.ndim - self._axes not in (1, 2):
            raise ValueError(
                f"input must have {self._axes + 2} axes, or one fewer, not shape {tuple(x.shape)}"
            )
        x = self._padded(x)
        x = x.unsqueeze(0) if x.ndim == self._axes + 1 else x
        return x.unsqueeze(2) if self._axes == 1 else x

    def _operator_options(self, hides_strides: bool) -> int8_ops.Options:
        if not self._axes:
            return int8_ops.Options([1, 1], [0, 0], [1, 1], 1, True, self._input_settings)
        stride, dilation = ([1, *option][-2:] for option in (self.stride, self.dilation))
        padding = [0, *self._zeros_to_add()][-2:]
        return int8_ops.Options(
            stride, padding, dilation, self.groups, hides_strides, self._input_settings
        )

    def _for_onnx(self, x: Tensor) -> Tensor:
        codes, weight_scale, weight_zero, bias, scale, zero_point = self._tensors()
        weight = _onnx.dequantized(codes, weight_scale, weight_zero, Granularity(0))
        rounded = _onnx.round_trip(
            x.float(), scale, zero_point, *settings_from(self._input_settings)
        )
        return self._in_floats(rounded, weight, bias).to(x.dtype)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        # A tensor that was made in inference mode does not count its changes.
        int8_ops.forget(self._tensors()[0])
        super()._load_from_state_dict(*arguments)

    def _get_name(self) -> str:
        return f"Int8{self._kind_name()}"

    def extra_repr(self) -> str:
        return self._sizes
