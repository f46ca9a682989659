"""From `QParams` to the operators, in code that `torch.compile` can trace."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbquant._arithmetic.elementwise import RoundTrip
from nbquant._arithmetic.rounding import checked_seed
from nbquant._backend.device import Device
from nbquant._base import checks
from nbquant._base.typing import Integer
from nbquant._interop.arrays import take
from nbquant._interop.tensor_checks import check_dispatchable, symbolic_tracing_error
from nbquant._ops.apply import apply_step
from nbquant._values.qparams import QParams, scaling_of
from nbquant.cpu._device import HOST
from nbquant.torch import _ops
from nbquant.torch._direct import direct_view, straight_through

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def fake_quantize(x: Tensor, qp: QParams, *, seed: Integer | None = None) -> Tensor:
    """`nbquant.fake_quantize`, whose gradient passes wherever the clamp changed nothing.

    Without a `seed`, stochastic rounding draws one from torch's CPU generator.

    Returns a tensor of the dtype of `x`. Raises `TypeError` unless `x` is a tensor of floats.

    >>> import torch
    >>> x = torch.tensor([1.2, 100.0], requires_grad=True)
    >>> nq.torch.fake_quantize(x, nq.QParams("int8", scale=0.5)).sum().backward()
    >>> x.grad
    tensor([1., 0.])
    """
    check_input(x)
    return apply_qparams(x, qp, seed)


def apply_qparams(x: Tensor, qp: QParams, seed: Integer | None = None) -> Tensor:
    """`fake_quantize`, for an `x` that has been checked."""
    if (direct := direct_view(x)) is None:
        operands = operands_of(qp, x)
        # `torch.jit.trace` checks its graph against one that it makes without gradients.
        if x.requires_grad and torch.is_grad_enabled() and not torch.jit.is_tracing():
            return _ops.fake_quantize_with_mask(x, *operands, seed_tensor(qp.rounding, seed))[0]
        return _ops.fake_quantize(x, *operands, seed_tensor(qp.rounding, seed))
    (device, array, with_mask), scaling = direct, scaling_of(qp)
    if seed is None and scaling.rule.is_random:
        seed = _ops.seed_number(seed_tensor("stochastic"), x)
    result = apply_step(RoundTrip(scaling.rule.method, with_mask), scaling, device, array, seed)
    return straight_through(x, device, *result) if with_mask else device.export(result)


def check_input(x: Any) -> None:
    if type(x) is not Tensor:
        if isinstance(x, torch.fx.Proxy):
            raise symbolic_tracing_error("x")
        checks.instance("x", x, Tensor)
    if x.dtype not in _FLOATS:
        raise TypeError(f"x must be a tensor of float16, bfloat16, float32, float64, not {x.dtype}")
    check_dispatchable("x", x)


def operands_of(qp: QParams, x: Tensor | None = None) -> tuple[Any, ...]:
    """The qparams as an operator takes them. The tensors share their memory: never change them."""
    scaling = scaling_of(qp)
    settings, arrays = scaling.portable
    if not (x is None or torch.compiler.is_compiling() or (scaling.home.is_host and not x.is_cuda)):
        # The qparams keep this copy, whereas the operator would make one on every call. It must,
        # though, for an `x` that is traced or wrapped, which only the dispatcher can take.
        with contextlib.suppress(TypeError):
            device = take("x", x)[0]
            return *(None if a is None else device.export(a) for a in scaling.on(device)), settings
    return *map(_as_tensor, arrays), settings


def _as_tensor(array: Any) -> Tensor | None:
    if array is None or isinstance(array, Tensor):
        return array
    # Whatever torch's default device is.
    return torch.as_tensor(array, device="cpu" if isinstance(array, np.ndarray) else None)


def device_of(x: Tensor) -> Device:
    """The device to ask whether a CUDA graph is capturing. A traced or wrapped `x` has none."""
    try:
        return HOST if torch.compiler.is_compiling() else take("x", x)[0]
    except (TypeError, ValueError):
        return HOST


def seed_tensor(rounding: str, seed: Integer | None = None) -> Tensor | None:
    if seed is not None:
        seed = checked_seed(seed)
    if rounding != "stochastic":
        return None
    if seed is None:
        return torch.randint(2**62, (1,), device="cpu")
    return torch.tensor(seed if seed < 2**63 else seed - 2**64, device="cpu")
