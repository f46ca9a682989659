"""The kernels as operators in `torch.ops.nbquant`.

An operator takes qparams as three tensors and their `settings_text`, and a scheme as its
`scheme_text`. It never reads their values on the host, so it waits for a GPU only to copy many
scales there. `seed` is None, or an int64 tensor on the CPU: 0-d if the user gave it, and of shape
`(1,)` if it is drawn anew for each call.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbquant._base.dtypes import FLOAT32, INT32, INT64
from nbquant._interop.arrays import check_same_device, take, take_typed
from nbquant._ops import apply, choose
from nbquant._values.descriptions import settings_from
from nbquant._values.qparams import QParams, qparams_from
from nbquant._values.scaling import Scales, Scaling
from nbquant._values.scheme import scheme_from
from nbquant.torch._registration import operator, shapes_of


def as_qparams(
    scale: Tensor,
    zero_point: Tensor | None,
    tensor_scale: Tensor | None,
    settings: str,
    scale_format: np.dtype = FLOAT32,
) -> QParams:
    """Shares the tensors' memory. Their dtypes and shapes are checked, but not their values."""
    home, block = take_typed("scale", scale, (FLOAT32,))

    def view(name: str, tensor: Tensor | None, shape: Any, *dtypes: np.dtype) -> Any:
        if tensor is None:
            return None
        device, array = take_typed(name, tensor, dtypes)
        check_same_device(name, device, home)
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
        return home.dense(array)

    scales = Scales(
        home.dense(block),
        view("zero_point", zero_point, block.shape, INT32, INT64, FLOAT32),
        view("tensor_scale", tensor_scale, (), FLOAT32),
    )
    return qparams_from(Scaling(*settings_from(settings), scale_format, home, scales))


def dense(name: str, x: Tensor) -> Tensor:
    """`x`, laid out like `torch.empty_like(x)`. Results are then laid out as compilers are told."""
    if x.is_contiguous() or x.stride() == torch.empty_like(x, device="meta").stride():
        return x
    # torch would copy from memory that is not there.
    take(name, x)
    return x.clone()


def seed_number(seed: Tensor | None, x: Tensor) -> int | None:
    if seed is not None and seed.ndim:
        take("x", x)[0].check_can_draw_seed()
    return None if seed is None else int(seed) % 2**64


@operator
def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    tensor_scale: Tensor | None,
    settings: str,
    seed: Tensor | None,
) -> Tensor:
    """Keeps `x` for the backward pass, which also has LSQ's gradients for the qparams."""
    qp = as_qparams(scale, zero_point, tensor_scale, settings)
    return apply.fake_quantize(dense("x", x), qp, seed=seed_number(seed, x))


@operator
def fake_quantize_with_mask(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    tensor_scale: Tensor | None,
    settings: str,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Keeps only the mask for the backward pass, in which the qparams are constants."""
    qp = as_qparams(scale, zero_point, tensor_scale, settings)
    return apply.fake_quantize(dense("x", x), qp, return_mask=True, seed=seed_number(seed, x))


@operator
def fake_quantize_unclipped(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    tensor_scale: Tensor | None,
    settings: str,
    seed: Tensor | None,
) -> Tensor:
    """Passes the whole gradient."""
    return fake_quantize(x, scale, zero_point, tensor_scale, settings, seed)


@operator
def fake_quantize_dynamic(x: Tensor, scheme: str, seed: Tensor | None) -> Tensor:
    """Passes the whole gradient."""
    return choose.fake_quantize_dynamic(
        dense("x", x), scheme_from(scheme), seed=seed_number(seed, x)
    )


@operator
def fake_quantize_dynamic_with_mask(
    x: Tensor, scheme: str, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    qp = choose.choose_qparams(x := dense("x", x), scheme_from(scheme))
    return apply.fake_quantize(x, qp, return_mask=True, seed=seed_number(seed, x))


@operator
def quantize_gradient(x: Tensor, scheme: str, seed: Tensor | None) -> Tensor:
    """A copy of `x`. Its rule for the backward pass does the work."""
    take("x", x)
    return x.clone()


@operator
def apply_mask(dy: Tensor, mask: Tensor) -> Tensor:
    return apply.apply_mask(dense("dy", dy), mask)


@operator
def learnable_backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    tensor_scale: Tensor | None,
    settings: str,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    qp = as_qparams(scale, zero_point, tensor_scale, settings)
    dx, dscale, dzero = apply.learnable_backward(dy, dense("x", x), qp, seed=seed_number(seed, x))
    return dx, dscale.float().contiguous(), dzero.float().contiguous()


@shapes_of(fake_quantize)
@shapes_of(fake_quantize_unclipped)
@shapes_of(fake_quantize_dynamic)
@shapes_of(quantize_gradient)
@shapes_of(apply_mask)
def _like_the_first(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


@shapes_of(fake_quantize_with_mask)
@shapes_of(fake_quantize_dynamic_with_mask)
def result_and_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


@shapes_of(learnable_backward)
def _three_gradients(dy: Tensor, x: Tensor, scale: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sums = (x.new_empty(scale.shape, dtype=torch.float32) for _ in range(2))
    return torch.empty_like(x, dtype=dy.dtype), *sums
