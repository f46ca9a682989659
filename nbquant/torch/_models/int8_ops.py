"""The one operator of every converted layer: a 2-D convolution from floats, by way of codes."""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32
from nbquant._ops.quantized import Quantized
from nbquant._values.descriptions import fields_of, settings_from
from nbquant._values.qparams import QParams
from nbquant.nn._operands import host_array
from nbquant.nn._static import Orders, StaticConvolution
from nbquant.nn._window import Sliding, pair
from nbquant.torch import _ops
from nbquant.torch._direct import allocator, with_address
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
    #: The size, stride, padding and dilation of a max pool. The operator itself never has one.
    pool: list[Any] | None = None

    def text(self) -> str:
        return json.dumps(self._asdict())


@functools.lru_cache(maxsize=1024)
def _options(text: str) -> Options:
    return Options(**fields_of(text))


class _Ready:
    """A layer as the kernels take it, which depends on the CPU, and so cannot be its buffers."""

    def __init__(self, text: str, buffers: tuple[Tensor, ...]) -> None:
        self._stamp, options = _stamp(text, buffers), _options(text)
        codes, scale, zero, bias, *numbers = (
            host_array("a buffer", each.detach())[1] for each in buffers
        )
        weight = Quantized(_with_four_axes(codes), QParams(codes.dtype, scale, zero, axis=0))
        rule, _ = settings_from(options.input)
        qparams = QParams(rule.format, *numbers, **rule.options)
        windows = [(weight.codes.shape[2:], *options[:3]), *filter(None, [options.pool])]
        slidings = (Sliding.checked(pair("kernel_size", size), *rest) for size, *rest in windows)
        self._layer = StaticConvolution(weight, bias, qparams, options.groups, *slidings)
        self._is_interleaved = options.channels_last
        self._routines: dict[Any, tuple[Callable[[], Tensor], Callable[[int, int], None]]] = {}
        # While these live, no other tensor can have an address that is in the stamp.
        self._storages = [each.untyped_storage() for each in buffers]
        self._numbers = [scale, zero, bias, *numbers]
        self._content = [each.tobytes() for each in self._numbers]

    def is_for(self, text: str, buffers: tuple[Tensor, ...]) -> bool:
        """torch counts no write to `.data`, so all but the codes are compared."""
        return self._stamp == _stamp(text, buffers) and self._content == [
            each.tobytes() for each in self._numbers
        ]

    def __call__(self, x: Tensor) -> Tensor:
        is_interleaved = x.layout == torch.strided and x.is_contiguous(memory_format=_LAST)
        x, address = with_address("x", x, is_interleaved)
        key = x.shape, x.dtype, is_interleaved
        allocate, fill = self._routines.get(key) or self._prepare(x, key)
        y = allocate()
        fill(address, y.data_ptr())
        return y

    def _prepare(self, x: Tensor, key: Any) -> tuple[Callable[[], Tensor], Callable[..., None]]:
        images, orders = host_array("x", x, COMPUTE_DTYPE)[1], Orders(key[2], self._is_interleaved)
        shape = self._layer.result_shape(images.shape)
        allocate = allocator(shape, FLOAT32, (0, 2, 3, 1) if orders.result else None)
        fill = self._layer.routine(images.shape, images.dtype, orders)
        if len(self._routines) >= _MOST_SHAPES:
            self._routines.clear()
        return self._routines.setdefault(key, (allocate, fill))


_LAST = torch.channels_last
_MOST_SHAPES = 64
#: By the `id` of the codes, for as long as they live.
_READY: dict[int, _Ready | None] = {}


def _stamp(text: str, buffers: tuple[Tensor, ...]) -> list[Any]:
    """Where the buffers are, and how often the codes were changed, if torch counts that."""
    codes = buffers[0]
    return [text, codes.is_inference() or codes._version, *map(Tensor.data_ptr, buffers)]


def forget(codes: Tensor) -> None:
    if id(codes) in _READY:
        _READY[id(codes)] = None


def _with_four_axes(weight: Any) -> Any:
    return weight.reshape(*weight.shape[:2], *(1, 1, *weight.shape[2:])[-2:])


def int8_conv2d(
    x: Tensor,
    options: str,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    input_zero_point: Tensor,
) -> Tensor:
    """`codes` may lack its third axis, or its last two. The result is float32."""
    buffers = codes, scale, zero_point, bias, input_scale, input_zero_point
    ready = _READY.get(id(codes))
    if ready is None or not ready.is_for(options, buffers):
        if id(codes) not in _READY:
            weakref.finalize(codes, _READY.pop, id(codes), None)
        ready = _READY[id(codes)] = _Ready(options, buffers)
    return ready(x)


conv2d = operator(int8_conv2d)


def weight_values(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    rows = (codes.flatten(1).float() - zero_point[:, None]) * scale[:, None]
    return rows.reshape(codes.shape)


@shapes_of(conv2d)
def _images(x: Tensor, options: str, codes: Tensor, *others: Tensor) -> Tensor:
    stride, padding, dilation, _, channels_last, *_ = _options(options)
    axes = zip(x.shape[2:], (1, 1, *codes.shape[2:])[-2:], stride, padding, dilation, strict=True)
    sizes = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    if channels_last:
        pixels = x.new_empty((x.shape[0], *sizes, codes.shape[0]), dtype=torch.float32)
        return pixels.permute(0, 3, 1, 2)
    return x.new_empty((x.shape[0], codes.shape[0], *sizes), dtype=torch.float32)


@derivatives_of(conv2d)
class _Int8Conv2d:
    """Those of the prepared layer, by its input alone."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, text, *buffers = inputs
        ctx.options = _options(text)
        ctx.save_for_backward(x, *buffers)
        ctx.save_for_forward(x, *buffers)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return only_first(ctx, None)
        x, filters, mask = _linearized(ctx)
        dx = conv2d_input(x.shape, filters, dy, *ctx.options[:4])
        return only_first(ctx, masked(dx.to(x.dtype), mask))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, *_: Any) -> Tensor | None:
        filters, mask = _linearized(ctx)[1:]
        if (inside := masked(tangent, mask)) is None:
            return None
        return torch.conv2d(inside.float(), filters, None, *ctx.options[:4])


def _linearized(ctx: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The input, the weight's values, and where the input was in range."""
    x, *weight, _, scale, zero_point = (tensor.detach() for tensor in ctx.saved_tensors)
    _, mask = _ops.fake_quantize_with_mask(x, scale, zero_point, None, ctx.options.input, None)
    return x, _with_four_axes(weight_values(*weight)), mask


@batching_of(conv2d)
def _more_images(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    if any(dim is not None for dim in in_dims[1:]):
        return one_by_one(op, size, in_dims, *arguments)
    x = arguments[0].movedim(in_dims[0], 0)
    return op(x.flatten(0, 1), *arguments[1:]).unflatten(0, x.shape[:2])
