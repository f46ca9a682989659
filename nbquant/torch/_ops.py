"""The kernels as operators in `torch.ops.nbquant`.

An operator takes qparams as three tensors and their `settings_text`. It never reads their values on
the host, so it waits for a GPU only to copy many scales there. `seed` is a 0-d int64 tensor on the
CPU, or None.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import nbquant
from nbquant._arrays import check_same_device, take_typed
from nbquant._descriptions import settings_from
from nbquant._dtypes import FLOAT32, INT32, INT64
from nbquant._qparams import QParams, Scales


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
    return QParams._trusted(*settings_from(settings), scale_format, home, scales)


def _dense(x: Tensor) -> Tensor:
    """`x`, laid out like `torch.empty_like(x)`. Results are then laid out as compilers are told."""
    if x.is_contiguous() or x.stride() == torch.empty_like(x, device="meta").stride():
        return x
    return x.clone()


def _number(seed: Tensor | None) -> int | None:
    return None if seed is None else int(seed) % 2**64


@torch.library.custom_op("nbquant::fake_quantize", mutates_args=())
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
    return nbquant.fake_quantize(_dense(x), qp, seed=_number(seed))


@torch.library.custom_op("nbquant::fake_quantize_with_mask", mutates_args=())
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
    return nbquant.fake_quantize(_dense(x), qp, return_mask=True, seed=_number(seed))


@torch.library.custom_op("nbquant::apply_mask", mutates_args=())
def apply_mask(dy: Tensor, mask: Tensor) -> Tensor:
    return nbquant.apply_mask(_dense(dy), mask)


@torch.library.custom_op("nbquant::learnable_backward", mutates_args=())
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
    dx, dscale, dzero = nbquant.learnable_backward(dy, _dense(x), qp, seed=_number(seed))
    return dx, dscale.float().contiguous(), dzero.float().contiguous()


fake_quantize.register_fake(lambda x, *_: torch.empty_like(x))
apply_mask.register_fake(lambda dy, mask: torch.empty_like(dy))


@fake_quantize_with_mask.register_fake
def _result_and_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


@learnable_backward.register_fake
def _three_gradients(dy: Tensor, x: Tensor, scale: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sums = (x.new_empty(scale.shape, dtype=torch.float32) for _ in range(2))
    return torch.empty_like(x, dtype=dy.dtype), *sums


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.settings, seed = inputs
    ctx.save_for_backward(*tensors, seed)


def _learned_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, scale, zero_point, tensor_scale, seed = ctx.saved_tensors
    dx, dscale, dzero = learnable_backward(
        dy, x, scale, zero_point, tensor_scale, ctx.settings, seed
    )
    if tensor_scale is not None:
        dscale = dscale * tensor_scale
    dzero = dzero.to(scale.device) if ctx.needs_input_grad[2] else None
    return dx, dscale.to(scale.device), dzero, None, None, None


def _keep_output_mask(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Otherwise every backward pass would fill a tensor of zeros as the mask's gradient.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _keep_input_mask(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _masked_gradient(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    dx = None if dy is None else apply_mask(dy, *ctx.saved_tensors)
    return dx, *[None] * (len(ctx.needs_input_grad) - 1)


fake_quantize.register_autograd(_learned_gradients, setup_context=_keep_inputs)
fake_quantize_with_mask.register_autograd(_masked_gradient, setup_context=_keep_output_mask)
apply_mask.register_autograd(_masked_gradient, setup_context=_keep_input_mask)
