"""How a `FakeQuantize` keeps its state: as buffers, in a `state_dict` and in a pickle."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from nbquant._base import checks
from nbquant._base.blocks import Shape
from nbquant._interop.frameworks import torch_library
from nbquant._observers.observer import Observer, blank_state, ledger_of, use_ledger
from nbquant._observers.state import State
from nbquant._values.qparams import QParams
from nbquant.torch._ledger import BUFFERS, TensorLedger
from nbquant.torch._observing import handle_for

_LIBRARY = torch_library()


class ObserverKeeper(nn.Module):
    """The buffers are not persistent: a `state_dict` has copies, under the first release's keys."""

    #: The delayed calls that are to come. The first call that is not delayed makes it -1.
    countdown: Tensor | None
    #: A copy of that, which spares a GPU the wait once the delay is over.
    _left: int
    _observer: Observer
    _ledger: TensorLedger

    def __init__(self, observer: Observer, quant_delay: int, observe_in_eval: bool) -> None:
        super().__init__()
        self.observer, self._handle = observer, handle_for(self)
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
            ledger = _tensor_ledger(observer)
            use_ledger(observer, ledger)
        if "_ledger" in vars(self):
            self._ledger.dismiss(self)
        self._observer, self._ledger = observer, ledger
        ledger.serve(self)

    def _observes(self) -> bool:
        return self.observer_enabled and (self.training or self._observes_in_eval)

    def _has_other_buffers(self) -> bool:
        """As under `torch.func.functional_call`. Any that have no shape yet can hold nothing."""
        lo: Any = self._buffers[BUFFERS[0]]
        return lo is not self._ledger.tensors.min and lo.numel() > 0

    def _follow_buffers(self) -> None:
        """Gives the observer any buffers that were assigned, unless they are a tracer's."""
        tensors = State(*(getattr(self, name) for name in BUFFERS))
        if self._has_other_buffers() and not (
            _LIBRARY.is_watched(tensors.min) or tensors.min.is_meta
        ):
            self._ledger.adopt(tensors)

    def _with_buffers(self, *buffers: Any) -> Self:
        """A stand-in that works on those of the observer's state, and on a countdown."""
        twin, observer = object.__new__(type(self)), copy.copy(self._observer)
        ledger = _tensor_ledger(observer)
        ledger.adopt(State(*buffers[:-1]))
        use_ledger(observer, ledger)
        own = {"_observer": observer, "_ledger": ledger, "_buffers": {"countdown": buffers[-1]}}
        vars(twin).update(vars(self) | own, _left=-1 if buffers[-1] is None else 0)
        return twin

    def _read_countdown(self) -> None:
        countdown = self.countdown
        if self._left >= 0 and countdown is not None and not _LIBRARY.is_watched(countdown):
            self._left = int(countdown)

    def _set_delay(self, calls: int) -> None:
        self._left = calls or -1
        place = self._ledger.tensors.min.device
        with _LIBRARY.unobserved(), torch.inference_mode(False):
            countdown = torch.tensor(self._left, device=place)
        has_delay = calls or self._quant_delay
        self.register_buffer("countdown", countdown if has_delay else None, persistent=False)

    def _current_qparams(self) -> QParams:
        return self._ledger.choice(self._observer.qparams)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """No cast touches the state, and it moves only to a device that the kernels run on."""
        self._follow_buffers()
        # `share_memory` works in place.
        place, *_ = (fn(tensor).device for tensor in self._ledger.tensors if tensor is not None)
        if place.type in ("cpu", "cuda"):
            self._ledger.move(place)
        countdown = self.countdown
        self._buffers.update(dict.fromkeys((*BUFFERS, "countdown")))
        super()._apply(fn, recurse)
        self._ledger.serve(self)
        self.countdown = (
            None if countdown is None else countdown.to(self._ledger.tensors.min.device)
        )
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The observer holds the state, as in the first release."""
        self._follow_buffers()
        self._read_countdown()
        state = super().__getstate__()
        own = (*BUFFERS, "countdown")
        state["_buffers"] = {k: v for k, v in state["_buffers"].items() if k not in own}
        state |= {"observer": state.pop("_observer"), "_delay_left": max(state.pop("_left"), 0)}
        return {key: value for key, value in state.items() if key not in ("_ledger", "_handle")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_observes_in_eval": False, **state}
        observer, calls = state.pop("observer"), state.pop("_delay_left")
        former = ("_qparams", "_chosen_from", "_was_delayed")
        super().__setstate__({key: value for key, value in state.items() if key not in former})
        self.observer, self._handle = observer, handle_for(self)
        self._set_delay(calls)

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
        fields = blank_state(self._observer, _first_shape(self._observer))._asdict()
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
        self._follow_buffers()
        rest, inner = dict(state_dict), f"{prefix}observer."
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
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _first_shape(observer: Observer) -> Shape:
    """That of the ranges before any data."""
    return () if observer.scheme.axis is None and observer.scheme.block is None else (0,)


def _tensor_ledger(observer: Observer) -> TensorLedger:
    blank = blank_state(observer, ())

    def of_shape(shape: Shape) -> State:
        return State(*(a if a is None else np.broadcast_to(a, (*shape, *a.shape)) for a in blank))

    return TensorLedger(ledger_of(observer), of_shape, _first_shape(observer))


def _has_range(state: dict[str, Any]) -> bool:
    """A partial load can fill in the placeholders and leave the flag as it was."""
    return "min" in state and bool(torch.as_tensor(state["min"]).isfinite().any())
