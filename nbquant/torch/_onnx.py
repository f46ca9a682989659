"""What stands for the kernels while either of torch's ONNX exporters traces a model.

Only operators of opset 19 are used, so narrow codes travel as bytes, and blocks as rows.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from nbquant._arithmetic.scales import middle, reach
from nbquant._base.blocks import Granularity
from nbquant._base.dtypes import FLOAT32
from nbquant._base.formats import Format, Int
from nbquant._interop.frameworks import torch_library
from nbquant._values.rule import Rule
from nbquant._values.scaling import Scaling
from nbquant._values.scheme import Scheme, recipe_of
from nbquant.cpu._device import HOST

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Dynamo would take torch's own answer for False, and so hide why an export was refused."""
    return torch.onnx.is_in_onnx_export()


def has_codes_of(format: Format) -> bool:
    return format.bits <= 8 if isinstance(format, Int) else str(format) in _FLOAT8


def whole_arrays(scaling: Scaling) -> tuple[Tensor, Tensor | None] | None:
    """The scale and the zero point as constants. None unless each zero point is a code."""
    format, (scale, zero, tensor_scale) = scaling.rule.format, scaling.on(HOST)
    if zero is not None:
        codes = np.rint(zero).clip(format.min, format.max) if isinstance(format, Int) else 0
        if (zero != codes).any():
            return None
    scale = scale if tensor_scale is None else scale * tensor_scale
    return torch.tensor(scale), None if zero is None else torch.tensor(zero)


def constant_codes(codes: np.ndarray) -> Tensor:
    if codes.dtype.kind in "iu":
        return torch.from_numpy(codes)
    with torch_library().unobserved():
        return torch.from_numpy(codes.view(np.uint8)).view(getattr(torch, codes.dtype.name))


def dequantized(
    codes: Tensor, scale: Tensor, zero: Tensor | None, granularity: Granularity
) -> Tensor:
    """For whole zero points. The result is float32."""
    return _by_axis(_dequantize, codes, scale, _like(codes.dtype, zero, scale), granularity)


def round_trip(
    x: Tensor, scale: Tensor, zero: Tensor | None, rule: Rule, granularity: Granularity
) -> Tensor:
    """`fake_quantize`, for whole zero points."""
    format = rule.format
    if not has_codes_of(format):
        _refuse(f"the format {format}", "integers of up to 8 bits, " + " and ".join(_FLOAT8))
    if rule.rounding != "nearest_even" or not rule.saturate:
        _refuse(f"rounding={rule.rounding!r} with saturate={rule.saturate}", "their defaults")
    dtype = getattr(torch, format.dtype.name)

    def there_and_back(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
        if not isinstance(format, Int):
            # onnxruntime 1.32 drops a ReLU that comes right before, as if the codes had no sign.
            x = _node("Neg", (_node("Neg", (x,), x.dtype),), x.dtype)
        codes = _node("QuantizeLinear", (x, scale, zero), dtype, axis)
        if isinstance(format, Int) and format.max - format.min < 255:
            ends = (torch.tensor(end, dtype=dtype) for end in (format.min, format.max))
            codes = _node("Clip", (codes, *ends), dtype)
        return _dequantize(codes, scale, zero, axis)

    zero = _like(dtype, zero, scale)
    return _by_axis(there_and_back, x.float(), scale, zero, granularity).to(x.dtype)


def round_trip_by(x: Tensor, scheme: Scheme) -> Tensor:
    """`fake_quantize_dynamic`, for finite values."""
    recipe, values = recipe_of(scheme), x.float()
    format, (axis, block) = recipe.rule.format, recipe.granularity
    is_plain = recipe.scale_format == FLOAT32 and recipe.tensor_scale is False
    if not is_plain or recipe.clip_search or recipe.from_mean or isinstance(block, tuple):
        _refuse(f"the choice of scales by {scheme}", "float32 scales from a range, without tiles")
    if scheme.mapping == "float" or middle(format) % 1:
        refuse_float_zeros()
    if block is None:
        rows = values.reshape(-1) if axis is None else _rows_along(values, axis)
        return round_trip(x, *_chosen(rows, scheme), recipe.rule, recipe.granularity)

    def round_rows(rows: Tensor) -> Tensor:
        return round_trip(rows, *_chosen(rows, scheme), recipe.rule, Granularity(0))

    axis = -1 if axis is None else axis
    return by_groups(round_rows, values.transpose(axis, -1), block).transpose(axis, -1).to(x.dtype)


def by_groups(apply: Callable[[Tensor], Tensor], x: Tensor, group: int) -> Tensor:
    """Calls `apply` with each group of the last axis as a row. Zeros pad a short one."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % group))
    return apply(padded.reshape(-1, group)).reshape(padded.shape)[..., : x.shape[-1]]


def refuse_float_zeros() -> NoReturn:
    _refuse("zero points that are floats", "whole ones")


def _refuse(what: str, allowed: str) -> NoReturn:
    raise ValueError(f"ONNX's QuantizeLinear cannot stand for {what}: it takes {allowed}")


def _rows_along(x: Tensor, axis: int) -> Tensor:
    return x.transpose(axis, 0).reshape(x.shape[axis], -1)


def _chosen(rows: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of each row."""
    recipe = recipe_of(scheme)
    format = recipe.rule.format
    if scheme.mapping == "symmetric":
        scale = (rows.abs().amax(-1) / reach(format)).clamp(min=recipe.smallest_scale)
        return scale, torch.full_like(scale, middle(format))
    lo, hi = rows.amin(-1).clamp(max=0), rows.amax(-1).clamp(min=0)
    scale = ((hi - lo) / (format.max - format.min)).clamp(min=recipe.smallest_scale)
    return scale, (format.min - (lo / scale).round()).clamp(format.min, format.max)


def _like(dtype: torch.dtype, zero: Tensor | None, scale: Tensor) -> Tensor:
    """ONNX takes the type of the codes from their zero point."""
    return (torch.zeros_like(scale) if zero is None else zero).to(dtype)


def _by_axis(
    apply: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    granularity: Granularity,
) -> Tensor:
    """Calls `apply(x, scale, zero, axis)`, if need be with each run of a block as a row."""
    if granularity.block is None:
        return apply(x, scale, zero, (granularity.axis or 0) % max(x.ndim, 1))
    shape = tuple(map(int, x.shape))
    lengths = [n or whole for n, whole in zip(granularity.lengths(shape), shape, strict=True)]
    run = math.gcd(lengths[-1], shape[-1])
    blocks = torch.arange(scale.numel()).reshape(scale.shape)
    for axis, (length, whole) in enumerate(zip(lengths, shape, strict=True)):
        starts = torch.arange(0, whole, run if axis == x.ndim - 1 else 1)
        blocks = blocks.index_select(axis, starts // length)
    if blocks.numel() > scale.numel():
        scale, zero = scale.flatten()[blocks], zero.float().flatten()[blocks].to(zero.dtype)
    return apply(x.reshape(-1, run), scale.flatten(), zero.flatten(), 0).reshape(shape)


def _dequantize(codes: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    return _node("DequantizeLinear", (codes, scale, zero), torch.float32, axis)


def _node(
    name: str, inputs: tuple[Tensor, ...], dtype: torch.dtype, axis: int | None = None
) -> Tensor:
    """Its result has the shape of the first input, and no meaningful values."""
    attributes: dict[str, Any] = {} if axis is None else {"axis": axis}
    if torch.jit.is_tracing():
        return _TracedNode.apply(name, attributes, dtype, *inputs)
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


class _TracedNode(torch.autograd.Function):
    """`torch.onnx.ops.symbolic`, for the exporter that is built on TorchScript."""

    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, dtype: Any, *inputs: Tensor) -> Tensor:
        return torch.zeros_like(inputs[0], dtype=dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, dtype: Any, *inputs: Any) -> Any:
        return graph.op(name, *inputs, **{f"{key}_i": value for key, value in attributes.items()})
