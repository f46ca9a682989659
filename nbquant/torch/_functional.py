"""From `QParams` to the operators, in code that `torch.compile` can trace."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from nbquant._arithmetic.rounding import checked_seed
from nbquant._backend.device import Device
from nbquant._base import checks
from nbquant._base.typing import Integer
from nbquant._interop.arrays import take
from nbquant._interop.tensor_checks import check_dispatchable, symbolic_tracing_error
from nbquant._values.qparams import QParams, scaling_of
from nbquant.cpu._device import HOST
from nbquant.torch import _ops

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
    operands = operands_of(qp, x)
    if x.requires_grad and torch.is_grad_enabled():
        return _ops.fake_quantize_with_mask(x, *operands, seed_tensor(qp.rounding, seed))[0]
    return _ops.fake_quantize(x, *operands, seed_tensor(qp.rounding, seed))


def check_input(x: Any) -> None:
    if isinstance(x, torch.fx.Proxy):
        raise symbolic_tracing_error("x")
    if checks.instance("x", x, Tensor).dtype not in _FLOATS:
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
    return *(None if a is None else torch.as_tensor(a) for a in arrays), settings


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
