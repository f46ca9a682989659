"""Observers: statistics over many batches, and the qparams that they lead to."""

from __future__ import annotations

import copy
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from nbquant._arithmetic.scales import middle
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base import checks
from nbquant._base.blocks import Grid, Shape, grid_of
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, INT64
from nbquant._base.eager import eager
from nbquant._base.typing import Operand
from nbquant._interop.arrays import (
    Source,
    check_same_device,
    export_copy,
    lazy_version,
    take_typed,
)
from nbquant._observers.ledger import Ledger
from nbquant._observers.routines import plan_training, plan_union, plan_update
from nbquant._observers.state import State, check_same_blocks, checked_state
from nbquant._ops.choosing import scales_from_range
from nbquant._values.qparams import QParams, qparams_from
from nbquant._values.scheme import Scheme, recipe_of
from nbquant.cpu._device import HOST


# docs/architecture.md lists the hooks of a subclass.
class Observer:
    """Statistics over many batches: call `update` with each, and then `qparams`.

    This is the base class of `MinMaxObserver`, `MovingAverageObserver` and `HistogramObserver`.
    `scheme` says which blocks are observed, and how their range becomes qparams. One with
    `clip_search` or a mean magnitude raises `ValueError`.

    >>> isinstance(nq.MinMaxObserver(nq.Scheme("int8")), nq.Observer)
    True
    """

    def __init__(self, scheme: Scheme) -> None:
        self._scheme, self._ledger = checks.instance("scheme", scheme, Scheme), Ledger()
        if scheme.clip_search:
            raise ValueError(
                "scheme must not have clip_search, which needs all the data at once: "
                "use choose_qparams, or a HistogramObserver"
            )
        if recipe_of(scheme).from_mean:
            raise ValueError(
                "scheme must have scale_from='range', which is all that an observer keeps: "
                "use choose_qparams"
            )
        #: One for each process, since a fork can inherit a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self.reset()

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    def reset(self) -> Self:
        """Forgets everything that was observed."""
        self._ledger.store(HOST, None, self._empty_state)
        return self

    def update(self, x: Operand) -> Self:
        """Takes in a batch. NaNs and infinities are counted in `nonfinite`, and skipped.

        On the CPU they also cause a warning. On a GPU that would wait for the device.
        Threads may share an observer: their updates take turns.

        Returns the observer. Raises `ValueError` if `x` gives scales of another shape than before.
        """
        observed = self._observed_lazily if lazy_version(x) else self._observed
        with self._lock():
            self._store(*observed(x))
        return self

    def _lock(self) -> threading.Lock:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.Lock())

    def _store(self, device: Device, state: State | None, skipped: int) -> None:
        if skipped:
            message = f"{type(self).__name__} skipped {skipped} NaN or infinite values"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._ledger.store(device, state, self._empty_state)

    @eager
    def _observed(self, x: Any) -> tuple[Device, State | None, int]:
        """The device and the state after a batch, and how many of its values to warn of."""
        source, granularity = Source("x", x), recipe_of(self._scheme).granularity
        device, grid = source.device, grid_of(source.array.shape, granularity, source.order)
        if not grid.size:
            return self._ledger.device, self._ledger.state, 0
        lo, hi, count, _ = before = self._state_for(device, grid.scale_shape, "x")
        settings = (granularity, (lo.shape, lo.dtype, self._weight))
        skipped, lo, hi, count = device.perform(plan_update, settings, source.array, lo, hi, count)
        after = self._after_batch(before, State(lo, hi, count), source, grid)
        return device, after, _count(device, skipped)

    def _observed_lazily(self, x: Any) -> tuple[Device, State | None, int]:
        """`_observed`, with all of a Dask array as one batch."""
        if not self._takes_chunks():
            raise TypeError(
                f"x must be in memory, not a Dask array: {type(self).__name__} reads whole "
                "batches, and defines no _after_chunks"
            )
        lazy_version(x).check_call("x", x)
        take_typed("x", np.zeros(0, x.dtype), COMPUTE_DTYPE)
        grid = grid_of(x.shape, recipe_of(self._scheme).granularity)
        if not grid.size:
            return self._ledger.device, self._ledger.state, 0
        before = self._state_for(HOST, grid.scale_shape, "x")
        batch = _reduce(MinMaxObserver(self._scheme), x, grid.scale_shape)

        def reread(start: State) -> State:
            return _reduce(copy.copy(self).reset(), x, grid.scale_shape, start.min, start.max)

        after = self._after_chunks(before, self._observe(HOST, before, batch), reread)
        return HOST, after, int(batch.nonfinite.sum())

    @property
    @eager
    def min(self) -> Any:
        """The low end of each block's range: +inf until it has seen a finite value."""
        return export_copy(self._ledger.device, self._current().min)

    @property
    @eager
    def max(self) -> Any:
        """The high end of each block's range: -inf until it has seen a finite value."""
        return export_copy(self._ledger.device, self._current().max)

    @property
    def nonfinite(self) -> int:
        """How many NaNs and infinities were skipped."""
        return int(self._ledger.device.download(self._current().nonfinite).sum())

    @eager
    def qparams(self) -> QParams:
        """The scheme's qparams for the range observed. Before any data, a tensor's scale is 1.

        With `axis` or `block`, it raises `ValueError` before any data.
        """
        scheme, recipe, device = self._scheme, recipe_of(self._scheme), self._ledger.device
        if self._ledger.state is not None:
            scales = scales_from_range(device, recipe, *self._range(self._current()))
            return qparams_from(recipe.scaling(device, scales))
        if scheme.axis is not None or scheme.block is not None:
            raise ValueError("the observer must see data first: it knows no shape for the scale")
        format, options = recipe.rule.format, recipe.rule.options
        return QParams(
            format, 1.0, 0 if format.min <= 0 <= format.max else middle(format), **options
        )

    def state_dict(self) -> dict[str, np.ndarray]:
        """What was observed, as new NumPy arrays. It is empty before the first update."""
        fields = self._ledger.state._asdict() if self._ledger.state else {}
        return {
            k: np.array(self._ledger.device.download(v)) for k, v in fields.items() if v is not None
        }

    @eager
    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Replaces what was observed with the `state_dict` of an observer like this one."""
        if not checks.instance("state", state, Mapping):  # type: ignore[type-abstract]
            return self.reset()
        self._ledger.store(
            HOST, checked_state(state, self._scheme, self._empty_state), self._empty_state
        )
        return self

    @property
    def _weight(self) -> float | None:
        """How far a batch moves the range toward its own. None is for their union."""
        return None

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments after the scheme."""
        return {}

    def _own_attributes(self) -> dict[str, Any]:
        """The attributes that a subclass or a user added."""
        common = ("_scheme", "_locks", "_ledger")
        return {name: value for name, value in vars(self).items() if name not in common}

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._options()
        rest = {k: v for k, v in self._own_attributes().items() if k.lstrip("_") not in options}
        return (
            rebuild_observer,
            (type(self), self._scheme, options, self.state_dict()),
            rest or None,
        )

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        result = memo[id(self)] = type(self).__new__(type(self))
        own = copy.deepcopy(self._own_attributes(), memo)
        vars(result).update(vars(self) | own, _locks={}, _ledger=self._ledger.copy())
        return result

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"{type(self).__name__}({self._scheme!r}{options})"

    def _empty_state(self, shape: Shape) -> State:
        lo, hi = (np.full(shape, end, FLOAT32) for end in (np.inf, -np.inf))
        return State(lo, hi, np.zeros(shape, INT64))

    def _current(self) -> State:
        self._ledger.note_use(self._ledger.device)
        return self._ledger.state or self._empty_state(())

    def _state_for(self, device: Device, shape: Shape, name: str) -> State:
        """The state, on the device of new data. State on the host follows the data."""
        state = self._ledger.state or self._empty_state(shape)
        check_same_blocks(name, state.min.shape, shape)
        if not self._ledger.device.is_host:
            check_same_device(name, device, self._ledger.device)
        self._ledger.note_use(device)
        if device.name == self._ledger.device.name:
            return state
        return State(*(None if a is None else device.fetch(a, self._ledger.device) for a in state))

    def _observe(self, device: Device, state: State, other: State) -> State:
        """The range and the count of both."""
        settings = (self._weight, other.min.dtype)
        return State(*device.perform(plan_union, settings, *state[:3], *other[:3]))

    def _after_batch(self, before: State, after: State, source: Source, grid: Grid) -> State:
        """The new state, from `after`, which has only the new range and `nonfinite`."""
        return after

    def _after_chunks(self, before: State, after: State, reread: Callable[[State], State]) -> State:
        """`_after_batch` for a Dask array, on the host.

        `reread(start)` gives each chunk to an empty observer like this one, whose range starts as
        that of `start`, and merges them.
        """
        return after

    @classmethod
    def _takes_chunks(cls) -> bool:
        """False if a subclass changed how a batch is read, but not how chunks are."""
        hooks = {"_observed", "_after_batch", "_after_chunks"}
        return "_after_chunks" in next(vars(c) for c in cls.__mro__ if hooks & vars(c).keys())

    def _range(self, state: State) -> tuple[Array, Array]:
        """The range that the qparams cover."""
        return state.min, state.max


def observe_and_round(
    observer: Observer, device: Device, x: Array, with_mask: bool
) -> tuple[Array, Array | None] | None:
    """`update`, and `fake_quantize` with the new qparams, as one routine.

    None, with nothing done, unless the observer only keeps a range, and has one on this device.
    """
    ledger, recipe = observer._ledger, recipe_of(observer._scheme)
    is_patched = "update" in vars(observer) or "qparams" in vars(observer)
    if type(observer) not in _RANGE_KEEPERS or is_patched or recipe.rule.is_random or not x.size:
        return None
    with observer._lock():
        if (state := ledger.state) is None or ledger.device is not device:
            return None
        lo, hi, count, _ = state
        ledger.note_use(device)
        settings = (recipe, (lo.shape, lo.dtype, observer._weight), with_mask, ledger.is_writable)
        y, mask, skipped, lo, hi, count = device.perform(plan_training, settings, x, lo, hi, count)
        observer._store(device, State(lo, hi, count), _count(device, skipped))
    return y, mask


def _count(device: Device, skipped: Array) -> int:
    """Reading it on a GPU would wait for the device."""
    return int(skipped.sum()) if device.is_host and np.count_nonzero(skipped) else 0


def ledger_of(observer: Observer) -> Ledger:
    return observer._ledger


def use_ledger(observer: Observer, ledger: Ledger) -> None:
    observer._ledger = ledger


def options_of(observer: Observer) -> dict[str, Any]:
    """The constructor's arguments after the scheme."""
    return observer._options()


def blank_state(observer: Observer, shape: Shape) -> State:
    return observer._empty_state(shape)


def rebuild_observer(
    kind: type[Observer], scheme: Scheme, options: dict[str, Any], state: dict[str, Any]
) -> Observer:
    """Pickles refer to this function by name."""
    return kind(scheme, **options).load_state_dict(state)


def _reduce(empty: Observer, x: Any, scale_shape: Shape, *start: np.ndarray) -> State:
    """The state of an `empty` observer after a Dask array. It begins with any range in `start`."""
    observe, granularity = (
        functools.partial(_observe_chunk, empty),
        recipe_of(empty.scheme).granularity,
    )
    merged = lazy_version(x).reduce_chunks(observe, _merged, x, granularity, *start)
    parts = [(index, State(**observer.state_dict())) for index, observer in merged]
    state, dtype = empty._empty_state(scale_shape), parts[0][1].min.dtype
    state = state._replace(min=state.min.astype(dtype), max=state.max.astype(dtype))
    for index, part in parts:
        for array, piece in zip(state, part, strict=True):
            if array is not None:
                array[index] = piece
    return state


def _observe_chunk(empty: Observer, chunk: Any, *start: np.ndarray) -> Observer:
    observer = copy.copy(empty)
    if start:
        lo, hi = (end.copy() for end in start)
        observer._ledger.state = empty._empty_state(lo.shape)._replace(min=lo, max=hi)
    # The caller warns of skipped values, once.
    observer._ledger = Ledger(*observer._observed(chunk)[:2])
    return observer


def _merged(first: MergeableObserver, second: MergeableObserver) -> MergeableObserver:
    return first.merge(second)


class MergeableObserver(Observer):
    def merge(self, other: Self) -> Self:
        """A new observer that has seen the data of both.

        Raises `TypeError` if `other` has another class, and `ValueError` if it has other options.
        """
        checks.instance("other", other, type(self))
        if (other._scheme, other._options()) != (self._scheme, self._options()):
            raise ValueError(f"other must be set up like {self!r}, not {other!r}")
        if self._ledger.state is None or other._ledger.state is None:
            return copy.copy(other if self._ledger.state is None else self)
        result = copy.copy(
            other if self._ledger.device.is_host and not other._ledger.device.is_host else self
        )
        device, shape = result._ledger.device, other._ledger.state.min.shape
        first, second = (part._state_for(device, shape, "other") for part in (self, other))
        result._ledger.state = self._after_merge(
            device, first, second, self._observe(device, first, second)
        )
        return result

    def _after_merge(self, device: Device, first: State, second: State, union: State) -> State:
        return union


class MinMaxObserver(MergeableObserver):
    """Keeps the smallest and largest value of each block.

    It takes the arguments of `Observer`. `merge` joins observers that saw different data.

    >>> observer = nq.MinMaxObserver(nq.Scheme("int8"))
    >>> observer.update([0.0, 1.0]).update([127.5]).qparams()
    QParams(int8, scale=0.5, zero_point=-128)
    """


class MovingAverageObserver(Observer):
    """Starts from the first batch's extremes, and moves `averaging_constant` toward the next.

    Raises `ValueError` unless `averaging_constant` is from 0 to 1. For `scheme`, see `Observer`.

    >>> observer = nq.MovingAverageObserver(nq.Scheme("int8"), averaging_constant=0.25)
    >>> float(observer.update([0.0, 4.0]).update([0.0, 8.0]).max)
    5.0
    """

    def __init__(self, scheme: Scheme, averaging_constant: float = 0.01) -> None:
        super().__init__(scheme)
        self._averaging_constant = checks.finite("averaging_constant", averaging_constant)
        if not 0 <= averaging_constant <= 1:
            raise ValueError(f"averaging_constant must be from 0 to 1, not {averaging_constant}")

    @property
    def averaging_constant(self) -> float:
        return self._averaging_constant

    def _options(self) -> dict[str, Any]:
        return {"averaging_constant": self._averaging_constant}

    @property
    def _weight(self) -> float | None:
        return self._averaging_constant


_RANGE_KEEPERS = (MinMaxObserver, MovingAverageObserver)
