"""The one operator of every converted layer: a 2-D convolution from floats, by way of codes."""

import functools
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32
from nbquant._ops.apply import apply_step
from nbquant._ops.quantized import Quantized
from nbquant._values.descriptions import fields_of, settings_from
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scaling import Scaling
from nbquant.nn import _operands
from nbquant.nn._layers import QConv2d, convolve_into
from nbquant.torch import _ops
from nbquant.torch._registration import batching_of, derivatives_of, operator, shapes_of
from nbquant.torch._transforms import Gradients, masked, one_by_one, only_first


class Options(NamedTuple):
    """Exported graphs hold these as text, so their names must stay."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    channels_last: bool
    #: The `settings_text` of the input's qparams.
    input: str

    def text(self) -> str:
        return json.dumps(self._asdict())


@functools.lru_cache(maxsize=1024)
def _options(text: str) -> Options:
    return Options(**fields_of(text))


class _Ready(NamedTuple):
    #: What the buffers were when the rest was made.
    stamp: Any
    layer: QConv2d
    scaling: Scaling
    affine: _operands.Affine


#: By the tensor of codes. The order in which the kernels read them depends on the CPU.
_READY = WeakIdKeyDictionary()


def forget(codes: Tensor) -> None:
    _READY.pop(codes, None)


def _ready(text: str, *buffers: Tensor) -> _Ready:
    stamp = text, [(t.data_ptr(), t.is_inference() or t._version) for t in buffers]
    ready = _READY.get(buffers[0])
    if ready is None or ready.stamp != stamp:
        options = _options(text)
        codes, scale, zero, bias, *numbers = (
            _operands.host_array("a buffer", t)[1] for t in buffers
        )
        weight = Quantized(
            codes.reshape(*codes.shape[:2], *(1, 1, *codes.shape[2:])[-2:]),
            QParams(codes.dtype, scale, zero, axis=0),
        )
        layer = QConv2d(weight, bias, **dict(zip(options._fields[:4], options, strict=False)))
        rule, _ = settings_from(options.input)
        qp = QParams(rule.format, *numbers, **rule.options)
        ready = _READY[buffers[0]] = _Ready(stamp, layer, scaling_of(qp), _operands.affine("x", qp))
    return ready


def int8_conv2d(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    input_zero_point: Tensor,
    options: str,
) -> Tensor:
    """`codes` may lack its third axis, or its last two. The result is float32."""
    _, layer, scaling, affine = _ready(
        options, codes, scale, zero_point, bias, input_scale, input_zero_point
    )
    device, images = _operands.host_array("x", x, COMPUTE_DTYPE)
    rounded = apply_step(scaling.rule.quantize, scaling, device, images, None, affine.format.dtype)
    order = (0, 2, 3, 1) if _options(options).channels_last else None
    allocate = functools.partial(device.empty, dtype=FLOAT32, order=order)
    return device.export(
        convolve_into(allocate, layer, _operands.Activation(device, rounded, affine))
    )


conv2d = operator(int8_conv2d)


def weight_values(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    rows = (codes.flatten(1).float() - zero_point[:, None]) * scale[:, None]
    return rows.reshape(codes.shape)


def _filters(*weight: Tensor) -> Tensor:
    values = weight_values(*weight)
    return values.reshape(*values.shape[:2], *(1, 1, *values.shape[2:])[-2:])


@shapes_of(conv2d)
def _images(x: Tensor, codes: Tensor, *others: Any) -> Tensor:
    stride, padding, dilation, _, channels_last, _ = _options(others[-1])
    axes = zip(x.shape[2:], (1, 1, *codes.shape[2:])[-2:], stride, padding, dilation, strict=True)
    sizes = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    if channels_last:
        return x.new_empty((x.shape[0], *sizes, codes.shape[0]), dtype=torch.float32).permute(
            0, 3, 1, 2
        )
    return x.new_empty((x.shape[0], codes.shape[0], *sizes), dtype=torch.float32)


@derivatives_of(conv2d)
class _Int8Conv2d:
    """Those of the prepared layer, by its input alone."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, text = inputs
        ctx.options = _options(text)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return only_first(ctx, None)
        x, filters, mask = _linearized(ctx)
        dx = torch.nn.grad.conv2d_input(x.shape, filters, dy, *ctx.options[:4])
        return only_first(ctx, masked(dx.to(x.dtype), mask))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, *_: Any) -> Tensor | None:
        _, filters, mask = _linearized(ctx)
        inside = masked(tangent, mask)
        return (
            None
            if inside is None
            else torch.conv2d(inside.float(), filters, None, *ctx.options[:4])
        )


def _linearized(ctx: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The input, the weight's values, and where the input was in range."""
    x, *weight, _, scale, zero_point = (tensor.detach() for tensor in ctx.saved_tensors)
    _, mask = _ops.fake_quantize_with_mask(x, scale, zero_point, None, ctx.options.input, None)
    return x, _filters(*weight), mask


@batching_of(conv2d)
def _more_images(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    if any(dim is not None for dim in in_dims[1:]):
        return one_by_one(op, size, in_dims, *arguments)
    x = arguments[0].movedim(in_dims[0], 0)
    return op(x.flatten(0, 1), *arguments[1:]).unflatten(0, x.shape[:2])
