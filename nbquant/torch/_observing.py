"""A `FakeQuantize`'s whole call as one operator, for compilers and transforms.

The operator finds its module by a number. So a graph holds none of the state, whose shape only the
first batch decides, and one graph serves every module, observer and mode. It cannot be saved.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from nbquant._interop.frameworks import torch_library
from nbquant.torch import _ops
from nbquant.torch._registration import batching_of, derivatives_of, operator, shapes_of
from nbquant.torch._transforms import ThroughMask, one_by_one

_MODULES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def handle_for(module: Any) -> Tensor:
    """Its number. As a tensor, that is an input of a graph, and not a reason for a new one."""
    _MODULES[number := next(_NUMBERS)] = module
    with torch_library().unobserved(), torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def call_module(
    x: Tensor,
    handle: Tensor,
    unique: Tensor,
    seed: Tensor | None,
    lo: Tensor | None,
    hi: Tensor | None,
    nonfinite: Tensor | None,
    histogram: Tensor | None,
    countdown: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result and its mask. Any buffers take the place of the module's own, and are updated.

    `unique` is a new `torch.empty`, without which a compiler would merge two calls on one input.
    """
    module = _MODULES[int(handle)]
    if lo is not None:
        module = module._with_buffers(lo, hi, nonfinite, histogram, countdown)  # noqa: SLF001
    return module._with_mask(_ops.dense("x", x), _ops.seed_number(seed, x))  # noqa: SLF001


# A CUDA graph of the compiler's own would replay what one call chose to do.
call = operator(call_module, torch.Tag.cudagraph_unsafe)
torch.fx.node.has_side_effect(call)
shapes_of(call)(_ops.result_and_mask)
derivatives_of(call)(ThroughMask)


@batching_of(call)
def _as_one_batch(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    """Blocks and noise leave no room for another axis, so then each example is a batch."""
    x, handle, _, seed, *_ = arguments
    scheme = _MODULES[int(handle)].observer.scheme
    if scheme.block is not None or seed is not None or any(d is not None for d in in_dims[1:]):
        return one_by_one(op, size, in_dims, *arguments)
    end = 0 if scheme.axis is None or scheme.axis < 0 else -1
    return tuple(each.movedim(end, 0) for each in op(x.movedim(in_dims[0], end), *arguments[1:]))
