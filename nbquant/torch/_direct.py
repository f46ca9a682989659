"""Calls the kernels without an operator, if nothing is there to see one.

The dispatcher and a backward pass in Python take ten times as long as a small call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Order, Shape
from nbquant._base.dtypes import FLOAT32
from nbquant._base.eager import is_compiled
from nbquant._interop.frameworks import torch_library
from nbquant._interop.recycling import SMALLEST_RECYCLED
from nbquant.cpu._caches import ALIGNED_BYTES
from nbquant.nn._operands import host_array

_LIBRARY = torch_library()
#: Beyond this, the two passes of `torch.where` cost more than they save.
_MOST_WITH_GRADIENT = 1 << 16


def _is_seen(x: Tensor) -> bool:
    return is_compiled() or forward_ad._current_level >= 0 or _LIBRARY.is_watched(x)  # noqa: SLF001


def is_direct(x: Tensor, other: Tensor | None = None) -> bool:
    """Whether an operator's kernel can be called in its place, on these and on constants."""
    if _is_seen(x):
        return False
    needs_gradient = x.requires_grad or (other is not None and other.requires_grad)
    return not (x.is_meta or (needs_gradient and torch.is_grad_enabled()))


def direct_view(x: Tensor) -> tuple[Device, Array, bool] | None:
    """Its device, its array, and whether it needs a gradient. None if it needs an operator."""
    if _is_seen(x):
        return None
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if needs_gradient and x.numel() > _MOST_WITH_GRADIENT:
        return None
    taken = _LIBRARY.take_contiguous(x)
    return None if taken is None else (*taken, needs_gradient)


def with_address(name: str, tensor: Tensor, is_dense: bool = False) -> tuple[Tensor, int]:
    """The tensor or a copy, on the host, and its address. Unless it `is_dense`, in C order."""
    try:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start, is_plain = storage.data_ptr(), tensor.is_cpu and not tensor.is_neg()
        is_whole = start and address + tensor.nbytes <= start + storage.nbytes()
        if is_plain and is_whole and (is_dense or tensor.is_contiguous()) and not tensor.is_nested:
            return tensor, address
    except RuntimeError:
        pass  # It has no storage, or no strides.
    host_array(name, tensor)
    copy = tensor.detach().resolve_neg()
    copy = copy if is_dense else copy.contiguous()
    return copy, copy.data_ptr()


def allocator(shape: Shape, dtype: np.dtype, order: Order = None) -> Callable[[], Tensor]:
    """Of uninitialized results on the host."""
    size = math.prod(shape) * dtype.itemsize
    if size < ALIGNED_BYTES and dtype == FLOAT32 and order is None:
        return lambda: torch.from_numpy(np.empty(shape, FLOAT32))
    if size >= SMALLEST_RECYCLED:
        return lambda: _LIBRARY.host.export(_LIBRARY.host.empty(shape, dtype, order))
    like = _LIBRARY.host.export(_LIBRARY.host.empty(shape, dtype, order))
    return functools.partial(
        torch.empty_strided, shape, like.stride(), dtype=like.dtype, device=like.device
    )


def straight_through(x: Tensor, device: Device, y: Array, mask: Array | None = None) -> Any:
    """`y` as a tensor, whose gradient passes to `x` inside the mask, if there is one."""
    values = device.export(y)
    if mask is None:
        return values
    # This has that gradient, in torch's own code. Only its values are not ours.
    result = torch.where(device.export(mask), x, values)
    result.data = values
    return result
