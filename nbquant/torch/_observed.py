"""`FakeQuantize`: qparams that follow an observer."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nbquant._backend.device import not_capturable
from nbquant._base import checks
from nbquant._base.blocks import Granularity, Shape
from nbquant._base.dtypes import FLOAT64
from nbquant._base.eager import eager, is_compiled
from nbquant._interop.frameworks import torch_library
from nbquant._observers.observer import (
    Observer,
    blank_state,
    ledger_of,
    observe_and_round,
    use_ledger,
)
from nbquant._observers.state import State
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scheme import Scheme
from nbquant.torch import _observing, _onnx, _ops
from nbquant.torch._direct import direct_view, straight_through
from nbquant.torch._functional import (
    apply_qparams,
    check_input,
    check_rank,
    device_of,
    operands_of,
    seed_tensor,
)
from nbquant.torch._ledger import BUFFERS, TensorLedger
from nbquant.torch._observing import is_in_backward_pass

_Model = TypeVar("_Model", bound=nn.Module)
_LIBRARY = torch_library()


class FakeQuantize(nn.Module):
    """In training mode, updates `observer` with its input. Then applies the observer's qparams.

    The input passes unchanged for the first `quant_delay` calls in training mode, and with a
    warning, while no data has been seen. Nothing is counted in eval mode, nor observed unless
    `observe_in_eval`. Neither happens in a backward pass, where activation checkpointing repeats
    the latest call. The module keeps `observer` itself, whose state moves into its buffers.

    Raises `TypeError` unless `observer` is an `Observer`, and `ValueError` for a negative delay.

    >>> import torch
    >>> module = nq.torch.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int8")))
    >>> module(torch.tensor([0.0, 1.2, 127.5])).tolist()
    [0.0, 1.0, 127.5]
    """

    #: The delayed calls that are to come. The first call that is not delayed makes it -1.
    countdown: Tensor | None

    def __init__(
        self, observer: Observer, quant_delay: int = 0, *, observe_in_eval: bool = False
    ) -> None:
        super().__init__()
        self.observer = observer
        self.observer_enabled = self.fake_quant_enabled = True
        self._observes_in_eval = checks.flag("observe_in_eval", observe_in_eval)
        self._quant_delay = checks.integer("quant_delay", quant_delay, 0)
        self._set_delay(self._quant_delay)

    @property
    def observer(self) -> Observer:
        return self._observer

    @observer.setter
    def observer(self, observer: Observer) -> None:
        ledger = ledger_of(checks.instance("observer", observer, Observer))
        if not isinstance(ledger, TensorLedger):
            ledger = TensorLedger.replacing(ledger, _placeholders(observer))
            use_ledger(observer, ledger)
        if "_ledger" in vars(self):
            self._ledger.dismiss(self)
        self._observer, self._ledger = observer, ledger
        self._settings = _observing.observer_text(observer)
        ledger.serve(self)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        if x.is_meta:
            return x.clone()
        if is_compiled() or _LIBRARY.is_watched(x) or self._has_other_buffers():
            if _onnx.is_exporting():
                return self._applied(x, self._left > 0)
            if self._settings is not None and not _is_patched(self._observer):
                return self._through_operators(x, self._settings)
        observes = self._observes()
        if observes and self._left < 0 and (y := self._in_one_routine(x)) is not None:
            return y
        return self._applied(
            x, self._advance(x, observes) if observes or self._left >= 0 else False
        )

    @torch.compiler.disable
    def qparams(self) -> QParams:
        """The qparams that `forward` applies, until the observer next changes."""
        self._follow_buffers()
        qp = self._current_qparams()
        scale, zero_point, tensor_scale, settings = operands_of(qp)
        return _ops.as_qparams(
            scale, zero_point, tensor_scale, settings, scaling_of(qp).scale_format
        )

    @property
    def scale(self) -> Tensor:
        return self.qparams().scale

    @property
    def zero_point(self) -> Tensor:
        return self.qparams().zero_point

    @property
    def quant_delay(self) -> int:
        return self._quant_delay

    # `model.apply` may give these four any module as `self`.

    def enable_observer(self, enabled: bool = True) -> Self:
        if isinstance(self, FakeQuantize):
            self.observer_enabled = checks.flag("enabled", enabled)
            self._prepare_to_compile()
        return self

    def disable_observer(self) -> Self:
        return FakeQuantize.enable_observer(self, False)

    def enable_fake_quant(self, enabled: bool = True) -> Self:
        if isinstance(self, FakeQuantize):
            self.fake_quant_enabled = checks.flag("enabled", enabled)
        return self

    def disable_fake_quant(self) -> Self:
        return FakeQuantize.enable_fake_quant(self, False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._prepare_to_compile()
        return self

    def extra_repr(self) -> str:
        in_eval = ", observe_in_eval=True" if self._observes_in_eval else ""
        return f"{self._observer!r}, quant_delay={self._quant_delay}{in_eval}"

    def _observes(self) -> bool:
        return self.observer_enabled and (self.training or self._observes_in_eval)

    def _applied(self, x: Tensor, is_delayed: bool) -> Tensor:
        if is_delayed or not self.fake_quant_enabled:
            return x
        # A compiled graph cannot ask for the state, and so relies on `_prepare_to_compile`.
        qp = self._ledger.chosen if torch.compiler.is_dynamo_compiling() else None
        qp = qp or self._qparams_after_data(x)
        return x if qp is None else apply_qparams(x, qp)

    def _in_one_routine(self, x: Tensor) -> Tensor | None:
        """What `forward` gives while it observes, if it can be done so."""
        direct = direct_view(x) if self.fake_quant_enabled else None
        if direct is None or is_in_backward_pass():
            return None
        results = observe_and_round(self._observer, *direct)
        return None if results is None else straight_through(x, direct[0], *results)

    def _through_operators(self, x: Tensor, settings: str) -> Tensor:
        observes, is_delayed = self._observes(), None
        if observes and x.numel():
            form = _scale_shape(x, self._observer.scheme), x.dtype == torch.float64, x.device
            if not self._ledger.holds(*form):
                _make_room(self, *form)
            _observing.observe(x.detach(), *self._tensors(), settings)
        if self.countdown is not None:
            if self.training:
                _observing.count_down(self.countdown)
            is_delayed = self.countdown >= (0 if self.training else 1)
        if not self.fake_quant_enabled:
            return x
        has_seen = x.is_cuda and (observes or self._ledger.has_seen)
        operands = settings, is_delayed, has_seen, seed_tensor(self._observer.scheme.rounding)
        return _observing.fake_quantize_observed(x, *self._tensors(), *operands)[0]

    def _tensors(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in BUFFERS])

    def _has_other_buffers(self) -> bool:
        """As under `torch.func.functional_call`, or in a replica of `DataParallel`."""
        return self._buffers[BUFFERS[0]] is not self._ledger.tensors.min

    def _follow_buffers(self) -> None:
        """Gives the observer any buffers that were assigned, unless they are a tracer's."""
        tensors = State(*self._tensors())
        if self._has_other_buffers() and not (
            _LIBRARY.is_watched(tensors.min) or tensors.min.is_meta
        ):
            self._ledger.adopt(tensors)

    @eager
    def _advance(self, x: Tensor, observes: bool) -> bool:
        """Observes and counts a call, unless it is a recomputation. True if it is delayed."""
        is_new, is_captured = not is_in_backward_pass(), self._left >= 0 and device_of(x).graph()
        if not is_captured:
            self._read_countdown()
        elif self.training and self._left:
            raise not_capturable("the count of quant_delay", "capture once the delay is over")
        if observes and is_new:
            self._observer.update(x)
        if self.training and is_new and self.countdown is not None and self._left >= 0:
            self._left -= 1
            self.countdown.fill_(self._left)
        return self._left >= (0 if self.training else 1)

    def _read_countdown(self) -> None:
        """`_left` is a copy, which spares a GPU the wait once the delay is over."""
        if (
            self._left >= 0
            and self.countdown is not None
            and not _LIBRARY.is_watched(self.countdown)
        ):
            self._left = int(self.countdown)

    def _set_delay(self, calls: int) -> None:
        self._left: int = calls or -1
        place = self._ledger.tensors.min.device
        with _LIBRARY.unobserved(), torch.inference_mode(False):
            countdown = (
                torch.tensor(self._left, device=place) if calls or self._quant_delay else None
            )
        self.register_buffer("countdown", countdown, persistent=False)

    @eager
    def _qparams_after_data(self, x: Tensor) -> QParams | None:
        if has_qparams(self):
            return self._current_qparams()
        if _onnx.is_exporting():
            raise ValueError("a FakeQuantize must see data before it is exported to ONNX")
        if x.numel():
            _observing.warn_of_no_data()
        return None

    def _current_qparams(self) -> QParams:
        return self._ledger.choice(self._observer.qparams)

    def _prepare_to_compile(self) -> None:
        """Chooses the frozen qparams of an observer that no operator can stand for."""
        is_opaque = self._settings is None or _is_patched(self._observer)
        if self._ledger.state is not None and is_opaque and not self._observes():
            self._current_qparams()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only the device is taken from `fn`, and only one that the kernels run on."""
        self._follow_buffers()
        ledger, old = self._ledger, self._ledger.tensors.min
        place = fn(old.new_empty(0)).device
        if place != old.device and place.type in ("cpu", "cuda"):
            ledger.make_room(blank_state(self._observer, tuple(old.shape)), place)
            self._read_countdown()
            self._set_delay(max(self._left, 0))
            self._prepare_to_compile()
        own = {name: self._buffers[name] for name in (*BUFFERS, "countdown")}
        self._buffers.update(dict.fromkeys(own))
        super()._apply(fn, recurse)
        self._buffers.update(own)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The observer holds the state, as in the first release."""
        self._follow_buffers()
        self._read_countdown()
        state = super().__getstate__()
        own = (*BUFFERS, "countdown")
        state["_buffers"] = {k: v for k, v in state["_buffers"].items() if k not in own}
        state |= {"observer": state.pop("_observer"), "_delay_left": max(state.pop("_left"), 0)}
        return {key: value for key, value in state.items() if key not in ("_ledger", "_settings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_observes_in_eval": False, **state}
        observer, calls = state.pop("observer"), state.pop("_delay_left")
        former = ("_qparams", "_chosen_from", "_was_delayed")
        super().__setstate__({key: value for key, value in state.items() if key not in former})
        self.observer = observer
        self._set_delay(calls)
        self._prepare_to_compile()

    def _switches(self) -> dict[str, Any]:
        """What `state_dict` holds besides the observer's state."""
        self._read_countdown()
        switches = {
            name: getattr(self, name) for name in ("observer_enabled", "fake_quant_enabled")
        }
        return switches | {"delay_left": max(self._left, 0)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._follow_buffers()
        state = self._observer.state_dict()
        for name, value in (self._switches() | {"observed": bool(state)}).items():
            destination[prefix + name] = torch.tensor(value, device="cpu")
        for name, array in (state or self._blank_state_dict()).items():
            destination[f"{prefix}observer.{name}"] = torch.from_numpy(array)

    def _blank_state_dict(self) -> dict[str, np.ndarray]:
        """Loaders ask only for the keys that a module has."""
        fields = _placeholders(self._observer)._asdict()
        return {name: array for name, array in fields.items() if array is not None}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, inner = dict(state_dict), f"{prefix}observer."
        self._follow_buffers()
        keys = {name: prefix + name for name in self._switches()}
        missing_keys += [key for key in keys.values() if key not in rest]
        saved = {name: rest.pop(key) for name, key in keys.items() if key in rest}
        state = {k.removeprefix(inner): rest.pop(k) for k in state_dict if k.startswith(inner)}
        # Older state has no such flag, and no keys for an observer that had seen nothing.
        observed = rest.pop(f"{prefix}observed", None)
        try:
            if state and (observed is None or observed or _has_range(state)):
                self.observer.load_state_dict(state)
            elif observed:
                missing_keys += [inner + name for name in self._blank_state_dict()]
            elif observed is not None or len(saved) == len(keys):
                self.observer.reset()
        except (TypeError, ValueError) as error:
            error_msgs.append(f"in {inner[:-1]}, {error}")
        else:
            if "delay_left" in saved:
                self._set_delay(int(saved.pop("delay_left")))
            for name, value in saved.items():
                setattr(self, name, bool(value))
        self._prepare_to_compile()
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def freeze(model: _Model) -> _Model:
    """Stops every `FakeQuantize` in `model` from observing, in place, and returns the model.

    Raises `TypeError` unless it is a module.

    >>> import torch
    >>> model = torch.nn.Sequential(nq.torch.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int8"))))
    >>> nq.torch.freeze(model)[0].observer_enabled
    False
    """
    for module in checks.instance("model", model, nn.Module).modules():
        if isinstance(module, FakeQuantize):
            module.disable_observer()
    return model


def has_qparams(module: FakeQuantize) -> bool:
    """Whether it has seen data, or its observer has a way of its own to choose."""
    observer = module.observer
    is_usual = type(observer).qparams is Observer.qparams and "qparams" not in vars(observer)
    return not is_usual or ledger_of(observer).state is not None


def _is_patched(observer: Observer) -> bool:
    return "update" in observer.__dict__ or "qparams" in observer.__dict__


def _placeholders(observer: Observer) -> State:
    """Stands for the state before any data."""
    scheme = observer.scheme
    return blank_state(observer, () if scheme.axis is None and scheme.block is None else (0,))


def _scale_shape(x: Tensor, scheme: Scheme) -> Shape:
    """Only the lengths that matter are read, so the others can stay dynamic."""
    check_rank(x, scheme)
    if scheme.block is None:
        return () if scheme.axis is None else (operator.index(x.shape[scheme.axis]),)
    lengths = Granularity(scheme.axis, scheme.block).lengths(tuple(x.shape))
    return tuple(
        [-(-operator.index(n) // b) if b else 1 for n, b in zip(x.shape, lengths, strict=True)]
    )


@torch.compiler.assume_constant_result
def _make_room(module: FakeQuantize, shape: Shape, is_wide: bool, place: torch.device) -> bool:
    """Dynamo runs this while it traces, so even a first batch needs no break in the graph."""
    blank = blank_state(module.observer, shape)
    if is_wide:
        blank = blank._replace(min=blank.min.astype(FLOAT64), max=blank.max.astype(FLOAT64))
    module._ledger.make_room(blank, place)  # noqa: SLF001
    return True


def _has_range(state: dict[str, Any]) -> bool:
    """A partial load can fill in the placeholders and leave the flag as it was."""
    return "min" in state and bool(torch.as_tensor(state["min"]).isfinite().any())


# So `model.apply(torch.ao.quantization.disable_observer)` finds it, for as long as torch has that.
with contextlib.suppress(AttributeError):
    torch.ao.quantization.FakeQuantizeBase.register(FakeQuantize)
