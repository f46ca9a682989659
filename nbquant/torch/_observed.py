"""`FakeQuantize`: qparams that follow an observer."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from nbquant._backend.device import not_capturable
from nbquant._base import checks
from nbquant._base.eager import eager
from nbquant._observers.observer import Observer, blank_state, ledger_of, observe_and_round
from nbquant._values.qparams import QParams, scaling_of
from nbquant.torch import _ops
from nbquant.torch._direct import direct_view, straight_through
from nbquant.torch._functional import apply_qparams, check_input, device_of, operands_of


class FakeQuantize(nn.Module):
    """In training mode, updates `observer` with its input. Then applies the observer's qparams.

    The input passes unchanged for the first `quant_delay` calls in training mode. In eval mode
    nothing is observed or counted, nor in a backward pass, where activation checkpointing repeats
    the latest call. The module keeps `observer` itself, not a copy.

    Raises `TypeError` unless `observer` is an `Observer`, and `ValueError` for a negative delay.

    >>> import torch
    >>> module = nq.torch.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int8")))
    >>> module(torch.tensor([0.0, 1.2, 127.5])).tolist()
    [0.0, 1.0, 127.5]
    """

    #: What `state_dict` holds besides the observer's state.
    _SAVED = ("observer_enabled", "fake_quant_enabled", "_delay_left")
    #: Whether the latest call in training mode fell within the delay.
    _was_delayed = False

    def __init__(self, observer: Observer, quant_delay: int = 0) -> None:
        super().__init__()
        self.observer = checks.instance("observer", observer, Observer)
        self.observer_enabled = self.fake_quant_enabled = True
        self._quant_delay = self._delay_left = checks.integer("quant_delay", quant_delay, 0)
        self._qparams: QParams | None = None
        self._chosen_from: object = None

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        delayed = self._delay_left > 0
        is_steady = self.observer_enabled and not (delayed or self._was_delayed)
        if self.training and is_steady and (y := self._in_one_routine(x)) is not None:
            return y
        if self.training and (self.observer_enabled or delayed or self._was_delayed):
            delayed = self._advance(x)
        if delayed or not self.fake_quant_enabled:
            return x
        return apply_qparams(x, self._current_qparams())

    @torch.compiler.disable
    def qparams(self) -> QParams:
        """The qparams that `forward` applies, until the observer next changes."""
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

    def enable_observer(self, enabled: bool = True) -> Self:
        self.observer_enabled = checks.flag("enabled", enabled)
        self._prepare_to_compile()
        return self

    def disable_observer(self) -> Self:
        return self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> Self:
        self.fake_quant_enabled = checks.flag("enabled", enabled)
        return self

    def disable_fake_quant(self) -> Self:
        return self.enable_fake_quant(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._prepare_to_compile()
        return self

    def extra_repr(self) -> str:
        return f"{self.observer!r}, quant_delay={self._quant_delay}"

    def _in_one_routine(self, x: Tensor) -> Tensor | None:
        """What `forward` gives in training, if it can be done so."""
        direct = direct_view(x) if self.fake_quant_enabled else None
        if direct is None or _is_in_backward_pass():
            return None
        results = observe_and_round(self.observer, *direct)
        return None if results is None else straight_through(x, direct[0], *results)

    @eager
    def _advance(self, x: Tensor) -> bool:
        """Observes and counts a call, unless it is a recomputation. True if it is delayed."""
        if not _is_in_backward_pass():
            if self._delay_left and device_of(x).graph():
                raise not_capturable("the count of quant_delay", "capture once the delay is over")
            if self.observer_enabled:
                self.observer.update(x)
            if self._delay_left or self._was_delayed:
                self._was_delayed = self._delay_left > 0
                self._delay_left -= self._was_delayed
        return self._was_delayed

    def _current_qparams(self) -> QParams:
        # An observer replaces its state whenever it changes, except in a graph's replay.
        if self._qparams is None or self._chosen_from is not ledger_of(self.observer).state:
            return self._choose_qparams()
        return self._qparams

    @eager
    def _choose_qparams(self) -> QParams:
        qp, ledger = self.observer.qparams(), ledger_of(self.observer)
        # A module's own `__setattr__` would take longer than the choice.
        vars(self).update(_qparams=None if ledger.is_in_graph() else qp, _chosen_from=ledger.state)
        return qp

    def _prepare_to_compile(self) -> None:
        """Chooses the qparams now if they are frozen, since a compiled graph cannot."""
        is_frozen = not (self.training and self.observer_enabled)
        if is_frozen and ledger_of(self.observer).state is not None:
            self._current_qparams()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # State on the host follows the next input to any device. No cast touches it.
        if not ledger_of(self.observer).device.is_host:
            self.observer.load_state_dict(self.observer.state_dict())
            self._prepare_to_compile()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_qparams": None, "_chosen_from": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare_to_compile()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._SAVED:
            destination[prefix + name.lstrip("_")] = torch.tensor(getattr(self, name), device="cpu")
        state = self.observer.state_dict()
        destination[f"{prefix}observed"] = torch.tensor(bool(state), device="cpu")
        for name, array in (state or self._placeholders()).items():
            destination[f"{prefix}observer.{name}"] = torch.from_numpy(array)

    def _placeholders(self) -> dict[str, np.ndarray]:
        """Stands for the state before any data: loaders ask only for the keys that a module has."""
        scheme = self.observer.scheme
        shape = () if scheme.axis is None and scheme.block is None else (0,)
        fields = blank_state(self.observer, shape)._asdict()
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
        keys = {name: prefix + name.lstrip("_") for name in self._SAVED}
        missing_keys += [key for key in keys.values() if key not in rest]
        saved = {name: rest.pop(key) for name, key in keys.items() if key in rest}
        state = {k.removeprefix(inner): rest.pop(k) for k in state_dict if k.startswith(inner)}
        # Older state has no such flag, and no keys for an observer that had seen nothing.
        observed = rest.pop(f"{prefix}observed", None)
        try:
            if state and (observed is None or observed or _has_range(state)):
                self.observer.load_state_dict(state)
            elif observed:
                missing_keys += [inner + name for name in self._placeholders()]
            elif observed is not None or len(saved) == len(keys):
                self.observer.reset()
        except (TypeError, ValueError) as error:
            error_msgs.append(f"in {inner[:-1]}, {error}")
        else:
            for name, value in saved.items():
                setattr(self, name, type(getattr(self, name))(value))
        self._prepare_to_compile()
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _is_in_backward_pass() -> bool:
    """By the test of `torch.utils.module_tracker`."""
    return torch._C._current_graph_task_id() != -1  # noqa: SLF001


def _has_range(state: dict[str, Any]) -> bool:
    """A partial load can fill in the placeholders and leave the flag as it was."""
    return "min" in state and bool(torch.as_tensor(state["min"]).isfinite().any())
