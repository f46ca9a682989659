"""A built-in observer's work as operators on its buffers, for compilers and transforms to see."""

import functools
import hashlib
import json
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbquant._interop.arrays import take
from nbquant._observers.histogram import HistogramObserver
from nbquant._observers.observer import (
    MinMaxObserver,
    MovingAverageObserver,
    Observer,
    blank_state,
    ledger_of,
    options_of,
    use_ledger,
)
from nbquant._observers.state import State
from nbquant._ops import apply
from nbquant._values.descriptions import fields_of
from nbquant._values.qparams import QParams
from nbquant._values.scheme import scheme_from, scheme_text
from nbquant.torch import _ops
from nbquant.torch._ledger import TensorLedger, is_blank
from nbquant.torch._registration import batching_of, derivatives_of, operator, shapes_of
from nbquant.torch._transforms import ThroughMask, one_by_one

_KINDS: dict[str, type[Observer]] = {
    k.__name__: k for k in (MinMaxObserver, MovingAverageObserver, HistogramObserver)
}
_MOST_SEARCHES = 1024
#: The qparams that histograms led to, by a digest. A frozen one is not searched at each call.
_SEARCHED: dict[tuple[str, bytes], QParams] = {}


def observer_text(observer: Observer) -> str | None:
    """None unless it is built in. Exported graphs hold this text, so its keys must stay."""
    if type(observer) not in _KINDS.values():
        return None
    fields = {"type": type(observer).__name__, "scheme": scheme_text(observer.scheme)}
    return json.dumps(fields | options_of(observer))


@functools.lru_cache(maxsize=1024)
def _constructor(settings: str) -> functools.partial[Observer]:
    fields = fields_of(settings)
    return functools.partial(
        _KINDS[fields.pop("type")], scheme_from(fields.pop("scheme")), **fields
    )


def _observer_of(settings: str, tensors: State) -> Observer:
    observer = _constructor(settings)()
    expected = blank_state(observer, (0,))
    for name, tensor, like in zip(State._fields, tensors, expected, strict=True):
        shape = None if like is None else (*tensors.min.shape, *like.shape[1:])
        dtype = tensors.min.dtype if name in ("min", "max") else torch.int64
        form = None if tensor is None else (tensor.shape, tensor.dtype, tensor.is_contiguous())
        if form != (None if like is None else (shape, dtype, True)):
            raise ValueError(f"observed_{name} must be dense {dtype} of shape {shape}, not {form}")
    use_ledger(observer, TensorLedger(tensors, has_seen=True))
    return observer


def is_in_backward_pass() -> bool:
    """By the test of `torch.utils.module_tracker`."""
    return torch._C._current_graph_task_id() != -1  # noqa: SLF001


def warn_of_no_data() -> None:
    warnings.warn(
        "a FakeQuantize that has seen no data passes its input unchanged: call it in training "
        "mode first, or load its state",
        RuntimeWarning,
        stacklevel=3,
    )


@functools.partial(operator, mutates=("lo", "hi", "nonfinite", "histogram"))
def observe(
    x: Tensor, lo: Tensor, hi: Tensor, nonfinite: Tensor, histogram: Tensor | None, settings: str
) -> None:
    """Does nothing in a backward pass, where activation checkpointing repeats a call."""
    if is_in_backward_pass():
        return
    tensors = State(lo, hi, nonfinite, histogram)
    ledger: Any = ledger_of(_observer_of(settings, tensors).update(x))
    if ledger.tensors is not tensors:
        raise ValueError(f"the buffers cannot hold the range of {x.dtype} on {x.device}")
    torch.autograd.graph.increment_version([t for t in tensors if t is not None])


@functools.partial(operator, mutates=("countdown",))
def count_down(countdown: Tensor) -> None:
    if not is_in_backward_pass():
        countdown.sub_(1).clamp_(min=-1)


@operator
def fake_quantize_observed(
    x: Tensor,
    lo: Tensor,
    hi: Tensor,
    nonfinite: Tensor,
    histogram: Tensor | None,
    settings: str,
    is_delayed: Tensor | None,
    has_seen: bool,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With its mask. On a GPU it waits, unless it `has_seen` data and has no delay."""
    if is_delayed is None or not is_delayed:
        observer = _observer_of(settings, State(lo, hi, nonfinite, histogram))
        ledger: Any = ledger_of(observer)
        if (has_seen and not ledger.device.is_host) or not is_blank(ledger.device, ledger.state):
            qp = observer.qparams() if histogram is None else _searched(observer, settings)
            x, number = _ops.dense("x", x), _ops.seed_number(seed, x)
            return apply.fake_quantize(x, qp, return_mask=True, seed=number)
        if x.numel():
            warn_of_no_data()
    take("x", x)
    return x.clone(), torch.ones_like(x, dtype=torch.bool)


def _searched(observer: Observer, settings: str) -> QParams:
    digest = hashlib.sha256()
    for array in observer.state_dict().values():
        digest.update(np.ascontiguousarray(array).data)
        digest.update(str(array.shape).encode())
    key = settings, digest.digest()
    if (qp := _SEARCHED.get(key)) is None:
        if len(_SEARCHED) >= _MOST_SEARCHES:
            _SEARCHED.clear()
        qp = _SEARCHED[key] = observer.qparams()
    return qp


shapes_of(fake_quantize_observed)(_ops.result_and_mask)
derivatives_of(fake_quantize_observed)(ThroughMask)


@shapes_of(observe)
@shapes_of(count_down)
def _nothing(*_: Any) -> None:
    return None


@batching_of(fake_quantize_observed)
def _per_example(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    x, lo, *_, seed = arguments
    if lo.ndim or seed is not None or any(dim is not None for dim in in_dims[1:]):
        return one_by_one(op, size, in_dims, *arguments)
    return op(x.movedim(in_dims[0], 0), *arguments[1:])


@batching_of(observe)
def _as_one_batch(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> None:
    """Blocks leave no room for another axis, so then each example is a batch."""
    x, *others, settings = arguments
    if in_dims[0] is not None and in_dims[1] is None:
        scheme = _constructor(settings).args[0]
        if scheme.block is None:
            end = 0 if (scheme.axis or 0) < 0 else -1
            return op(x.movedim(in_dims[0], end), *others, settings)
    return one_by_one(op, size, in_dims, *arguments)


@batching_of(count_down)
def _each(op: Any, size: int, in_dims: tuple[int | None, ...], countdown: Tensor) -> None:
    op(countdown)
