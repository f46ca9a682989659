"""The operators on a packed weight, which they take as its data and its `description`."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nbquant._base import checks
from nbquant._base.blocks import Granularity, Shape, checked_shape
from nbquant._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, UINT8
from nbquant._values.descriptions import fields_of, format_fields, format_from
from nbquant._values.qparams import SCALE_FORMATS
from nbquant._values.rule import checked_rule
from nbquant._values.scheme import Scheme, recipe_of
from nbquant.cpu._addresses import on_addresses
from nbquant.nn._operands import check_features, host_array
from nbquant.nn._packed import lookup
from nbquant.nn._packed.fields import PANEL
from nbquant.nn._packed.kernel import Product, product_for
from nbquant.nn._packed.multipliers import LONGEST_SPAN, InputRounding
from nbquant.nn._packed.planes import STEP
from nbquant.nn._packed.weights import Form, ForQParams, for_qparams
from nbquant.torch._direct import allocator, with_address
from nbquant.torch._registration import batching_of, derivatives_of, operator, shapes_of
from nbquant.torch._transforms import Gradients, one_by_one, only_first

FLOATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_FLOATS, _INDICES = tuple(FLOATS.values()), (INT64, INT32)
#: A tensor's shape and dtype.
_Form: TypeAlias = tuple[Shape, Any]


def description_of(shape: Shape, scheme: Scheme, panel: int) -> str:
    """All that says what the data means. `state_dict`s and exported graphs hold it."""
    recipe = recipe_of(scheme)
    format, zero = recipe.rule.format, recipe.choose.zero_dtype
    fields = {
        "shape": list(shape),
        "panel": panel,
        "format": format_fields(format),
        **recipe.granularity._asdict(),
        "scale": recipe.scale_format.name,
        "zero_point": None if zero is None else (FLOAT32 if zero == FLOAT32 else format.dtype).name,
        "tensor_scale": recipe.tensor_scale is not False,
    }
    return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def arrangement_for(description: str) -> ForQParams:
    fields = fields_of(description)
    rule = checked_rule(format_from(**fields["format"]), "nearest_even", "divide", True)
    if fields["panel"] not in (1, PANEL) or rule.format.bits > 8:
        raise ValueError(f"the weight's description is not one of this release: {description}")
    held = fields["zero_point"] and checks.dtype(
        "zero_point", fields["zero_point"], (FLOAT32, rule.format.dtype)
    )
    form = Form(
        rule,
        Granularity.checked(fields["axis"], fields["block"]),
        checks.dtype("scale", fields["scale"], SCALE_FORMATS),
        checks.flag("tensor_scale", fields["tensor_scale"]),
        None if held is None else FLOAT32 if held == FLOAT32 else INT32,
        held,
    )
    return for_qparams(checked_shape(fields["shape"]), form, fields["panel"])


def product_of(description: str, group: int) -> Product:
    """`group` is the most inputs that share a scale, or 0 to multiply them as floats."""
    arrangement = arrangement_for(description)
    if arrangement.panel != PANEL or group not in (0, STEP, LONGEST_SPAN):
        raise ValueError(f"no product has groups of {group} for the weight {description}")
    return product_for(arrangement, InputRounding(group, limits_pairs=True) if group else None)


def _checked_vector(
    name: str, form: _Form, size: int, dtypes: tuple[np.dtype, ...]
) -> tuple[int, np.dtype]:
    if form[0] != (size,):
        raise ValueError(f"{name} must have shape ({size},), not {tuple(form[0])}")
    return size, checks.dtype(f"{name}'s dtype", form[1], dtypes)


def _vector(name: str, tensor: Tensor, size: int, dtype: np.dtype) -> np.ndarray:
    array = host_array(name, tensor)[1]
    _checked_vector(name, (array.shape, array.dtype), size, (dtype,))
    return np.ascontiguousarray(array)


def data_of(tensor: Tensor, arrangement: ForQParams) -> np.ndarray:
    return _vector("packed_weight", tensor, arrangement.nbytes, UINT8)


@functools.lru_cache(maxsize=4096)
def _linear_routine(
    description: str, group: int, x: _Form, data: _Form, bias: _Form | None
) -> tuple[Callable[[], Tensor], Callable[..., None]]:
    """What allocates a result, and what fills it."""
    arrangement = arrangement_for(description)
    (outputs, _), dtype = arrangement.shape, checks.dtype("x's dtype", x[1], _FLOATS)
    check_features(tuple(x[0]), arrangement.shape)
    result = *x[0][:-1], outputs
    arrays = (
        (math.prod(x[0]), dtype),
        _checked_vector("packed_weight", data, arrangement.nbytes, (UINT8,)),
        bias and _checked_vector("bias", bias, outputs, _FLOATS),
        (math.prod(result), dtype),
    )
    return allocator(result, dtype), on_addresses(product_of(description, group).plan, *arrays)


def packed_linear(
    x: Tensor, data: Tensor, bias: Tensor | None, description: str, group: int
) -> Tensor:
    x, x_address = with_address("x", x)
    data, data_address = with_address("packed_weight", data)
    bias_address = bias_form = None
    if bias is not None:
        bias, bias_address = with_address("bias", bias)
        bias_form = bias.shape, bias.dtype
    forms = (x.shape, x.dtype), (data.shape, data.dtype), bias_form
    allocate, fill = _linear_routine(description, group, *forms)
    y = allocate()
    fill(x_address, data_address, bias_address, y.data_ptr())
    return y


def packed_rows(indices: Tensor, data: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    device, rows = host_array("input", indices, _INDICES)
    table, rows = arrangement_for(description), np.asarray(rows, order="C")
    y = lookup.rows_of(device, table, data_of(data, table), rows, FLOATS.get(dtype, FLOAT32))
    return device.export(y).to(dtype)


def packed_bags(
    indices: Tensor,
    bounds: Tensor,
    factors: Tensor | None,
    data: Tensor,
    description: str,
    mode: str,
    padding: int,
) -> Tensor:
    """For the arguments, see `lookup.Bags`."""
    checks.choice("mode", mode, ("sum", "mean", "max"))
    table, (device, rows) = arrangement_for(description), host_array("input", indices, _INDICES)
    bags = lookup.Bags(
        _vector("offsets", bounds, max(bounds.numel(), 1), INT64),
        padding,
        None if factors is None else _vector("per_sample_weights", factors, rows.size, FLOAT32),
    )
    y = lookup.pooled(device, table, data_of(data, table), rows.ravel(), bags, mode)
    return device.export(y)


linear, rows, bags = operator(packed_linear), operator(packed_rows), operator(packed_bags)


def values(data: Tensor, description: str, count: int, dtype: torch.dtype) -> Tensor:
    """The whole weight, which has `count` rows."""
    return rows(torch.arange(count, device=data.device), data, description, dtype)


@shapes_of(linear)
def _outputs(x: Tensor, data: Tensor, bias: Any, description: str, _: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], arrangement_for(description).shape[0]))


@shapes_of(rows)
def _a_row_each(indices: Tensor, data: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, arrangement_for(description).shape[1]), dtype=dtype)


@shapes_of(bags)
def _a_row_per_bag(indices: Tensor, bounds: Tensor, *others: Any) -> Tensor:
    shape = bounds.shape[0] - 1, arrangement_for(others[2]).shape[1]
    return indices.new_empty(shape, dtype=torch.float32)


@derivatives_of(linear)
class _PackedLinear:
    """Those of `x @ weight.T + bias`: the rounding of the input passes them unchanged."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, data, _, ctx.description, _ = inputs
        ctx.save_for_backward(data)
        ctx.save_for_forward(data)
        ctx.shape, ctx.dtype = output.shape, output.dtype

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return only_first(ctx, None)
        dx = dy @ values(ctx.saved_tensors[0], ctx.description, dy.shape[-1], dy.dtype)
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return dx, None, dbias, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, _: None, dbias: Tensor | None, *__: None) -> Tensor:
        if tangent is None:
            return dbias.expand(ctx.shape).to(ctx.dtype, copy=True)  # type: ignore[union-attr]
        return linear(tangent, *ctx.saved_tensors, dbias, ctx.description, 0)


@derivatives_of(bags)
class _PackedBags:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        indices, bounds, _, data, ctx.description, _, ctx.padding = inputs
        ctx.save_for_backward(indices, bounds, data)
        ctx.save_for_forward(indices, bounds, data)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return only_first(ctx, None)
        indices, bounds, data = ctx.saved_tensors
        bag = torch.bucketize(torch.arange(indices.shape[0]), bounds, right=True) - 1
        # Indices after the last bound are in no bag.
        own = torch.nn.functional.pad(dy, (0, 0, 0, 1))[bag]
        sums = (own * rows(indices, data, ctx.description, dy.dtype)).sum(-1)
        return None, None, sums.masked_fill(indices == ctx.padding, 0), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        indices, bounds, data = ctx.saved_tensors
        return bags(indices, bounds, tangents[2], data, ctx.description, "sum", ctx.padding)


@batching_of(linear)
@batching_of(rows)
def _more_rows(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    if any(dim is not None for dim in in_dims[1:]):
        return one_by_one(op, size, in_dims, *arguments)
    return op(arguments[0].movedim(in_dims[0], 0), *arguments[1:])


batching_of(bags)(one_by_one)
