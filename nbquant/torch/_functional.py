"""From `QParams` and schemes to the operators, in code that `torch.compile` can trace."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbquant._arithmetic.elementwise import RoundTrip
from nbquant._arithmetic.rounding import checked_seed
from nbquant._backend.device import Device
from nbquant._base import checks
from nbquant._base.blocks import Granularity
from nbquant._base.typing import Integer
from nbquant._interop.arrays import take
from nbquant._interop.frameworks import torch_library
from nbquant._interop.tensor_checks import check_dispatchable, symbolic_tracing_error
from nbquant._ops.apply import apply_step
from nbquant._ops.choose import fake_quantize_dynamic
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scaling import Scaling
from nbquant._values.scheme import Scheme, scheme_text
from nbquant.cpu._device import HOST
from nbquant.torch import _onnx, _ops
from nbquant.torch._direct import direct_view, straight_through

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def fake_quantize(
    x: Tensor,
    qp: QParams | Scheme,
    *,
    seed: Integer | None = None,
    clip_gradient: bool | None = None,
) -> Tensor:
    """`nbquant.fake_quantize`, or with a `Scheme`, `fake_quantize_dynamic`, with a gradient.

    With `clip_gradient`, that passes wherever the clamp changed nothing, and otherwise everywhere.
    It is on by default for `QParams`, and off for a `Scheme`, whose scales are constants to it.
    Without a `seed`, stochastic rounding draws one from torch's CPU generator.

    Returns a tensor of the dtype of `x`. Raises `TypeError` unless `x` is a tensor of floats.

    >>> import torch
    >>> x = torch.tensor([1.2, 100.0], requires_grad=True)
    >>> nq.torch.fake_quantize(x, nq.QParams("int8", scale=0.5)).sum().backward()
    >>> x.grad
    tensor([1., 0.])
    >>> nq.torch.fake_quantize(x, nq.MXFP8).tolist()
    [1.25, 96.0]
    """
    check_input(x)
    if clip_gradient is not None:
        checks.flag("clip_gradient", clip_gradient)
    if isinstance(qp, Scheme):
        return apply_scheme(x, qp, seed, bool(clip_gradient))
    if not isinstance(qp, QParams):
        raise TypeError(f"qp must be a QParams or a Scheme, not {type(qp).__name__}")
    if clip_gradient is None or clip_gradient or _onnx.is_exporting():
        return apply_qparams(x, qp, seed)
    return _ops.fake_quantize_unclipped(x, *operands_of(qp, x), seed_tensor(qp.rounding, seed))


def quantize_gradient(x: Tensor, scheme: Scheme, *, seed: Integer | None = None) -> Tensor:
    """A copy of `x`, whose gradient is fake-quantized with `scheme` on its way back.

    For `seed` and the errors, see `fake_quantize`.

    >>> import torch
    >>> x = torch.ones(2, requires_grad=True)
    >>> nq.torch.quantize_gradient(x, nq.MXFP8).backward(torch.tensor([1.2, 100.0]))
    >>> x.grad.tolist()
    [1.25, 96.0]
    """
    check_input(x)
    checks.instance("scheme", scheme, Scheme)
    # The backward pass would be a late and obscure place for this error.
    Granularity(scheme.axis, scheme.block).lengths(tuple(x.shape))
    if _onnx.is_exporting():
        return x
    return _ops.quantize_gradient(x, scheme_text(scheme), seed_tensor(scheme.rounding, seed))


def apply_scheme(
    x: Tensor, scheme: Scheme, seed: Integer | None = None, clips: bool = False
) -> Tensor:
    """`fake_quantize`, for an `x` that has been checked."""
    direct, drawn = direct_view(x), seed_tensor(scheme.rounding, seed)
    if direct is not None and not direct[2]:
        return fake_quantize_dynamic(x, scheme, seed=_ops.seed_number(drawn, x))
    if _onnx.is_exporting():
        return _onnx.round_trip_by(x, scheme)
    if clips:
        return _ops.fake_quantize_dynamic_with_mask(x, scheme_text(scheme), drawn)[0]
    return _ops.fake_quantize_dynamic(x, scheme_text(scheme), drawn)


def apply_qparams(x: Tensor, qp: QParams, seed: Integer | None = None) -> Tensor:
    """`fake_quantize`, for an `x` that has been checked."""
    if (direct := direct_view(x)) is None:
        if _onnx.is_exporting():
            return _for_onnx(x, scaling_of(qp))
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


def _for_onnx(x: Tensor, scaling: Scaling) -> Tensor:
    if (arrays := _onnx.whole_arrays(scaling)) is None:
        _onnx.refuse_float_zeros()
    return _onnx.round_trip(x, *arrays, scaling.rule, scaling.granularity)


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
    if torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
        return tuple([exported_operand(qp, i) for i in range(4)])
    scaling = scaling_of(qp)
    settings, arrays = scaling.portable
    if not (x is None or torch.compiler.is_compiling() or (scaling.home.is_host and not x.is_cuda)):
        # The qparams keep this copy, whereas the operator would make one on every call. It must,
        # though, for an `x` that is traced or wrapped, which only the dispatcher can take.
        with contextlib.suppress(TypeError):
            device = take("x", x)[0]
            return *(None if a is None else device.export(a) for a in scaling.on(device)), settings
    return *map(_as_tensor, arrays), settings


@torch.compiler.assume_constant_result
def exported_operand(qp: QParams, index: int) -> Any:
    """A strict export would keep a NumPy array as a tensor without values."""
    settings, arrays = scaling_of(qp).portable
    with torch_library().unobserved():
        return (*map(_as_tensor, arrays), settings)[index]


def _as_tensor(array: Any) -> Tensor | None:
    if array is None or isinstance(array, Tensor):
        return array
    # Whatever torch's default device is.
    return torch.as_tensor(array, device="cpu" if isinstance(array, np.ndarray) else None)


def without_cast(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: it may move a tensor, but `.half()` must not round a scale."""

    def moved(tensor: Tensor) -> Tensor:
        result = change(tensor)
        return result if result.dtype == tensor.dtype else tensor.to(result.device)

    return moved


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
