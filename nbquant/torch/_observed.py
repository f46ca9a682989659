"""`FakeQuantize`: qparams that follow an observer."""

import contextlib
import warnings
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from nbquant._backend.device import Device, not_capturable
from nbquant._backend.job import Array
from nbquant._base import checks
from nbquant._base.eager import is_compiled
from nbquant._interop.arrays import take
from nbquant._interop.frameworks import torch_library
from nbquant._observers.observer import (
    Observer,
    ledger_of,
    observe_and_round,
)
from nbquant._ops import apply
from nbquant._values.qparams import QParams, scaling_of
from nbquant.torch import _observing, _onnx, _ops
from nbquant.torch._direct import direct_view, straight_through
from nbquant.torch._functional import (
    apply_qparams,
    check_input,
    device_of,
    exported_operand,
    operands_of,
    seed_tensor,
)
from nbquant.torch._keeper import ObserverKeeper
from nbquant.torch._ledger import BUFFERS

_Model = TypeVar("_Model", bound=nn.Module)
_LIBRARY = torch_library()
_STATE = (*BUFFERS, "countdown")


class FakeQuantize(ObserverKeeper):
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

    def __init__(
        self, observer: Observer, quant_delay: int = 0, *, observe_in_eval: bool = False
    ) -> None:
        super().__init__(observer, quant_delay, observe_in_eval)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        if x.is_meta:
            return x.clone()
        observes, has_other_buffers = self._observes(), self._has_other_buffers()
        if is_compiled() or _LIBRARY.is_watched(x) or has_other_buffers:
            if _is_recorded():
                return self._as_it_is(x)
            buffers = [getattr(self, name) if has_other_buffers else None for name in _STATE]
            seed = seed_tensor(self._observer.scheme.rounding)
            unique = torch.empty(0, device="cpu")
            return _observing.call(x, self._handle, unique, seed, *buffers)[0]
        direct = direct_view(x) if observes else None
        if direct and (results := self._in_one_routine(*direct)):
            return straight_through(x, direct[0], *results)
        qp = self._advance(x, observes)
        return x if qp is None else apply_qparams(x, qp)

    @torch.compiler.disable
    def qparams(self) -> QParams:
        """The observer's qparams. Once it has seen data, `forward` applies these."""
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
        return self

    def disable_observer(self) -> Self:
        return self.enable_observer(False) if isinstance(self, FakeQuantize) else self

    def enable_fake_quant(self, enabled: bool = True) -> Self:
        if isinstance(self, FakeQuantize):
            self.fake_quant_enabled = checks.flag("enabled", enabled)
        return self

    def disable_fake_quant(self) -> Self:
        return self.enable_fake_quant(False) if isinstance(self, FakeQuantize) else self

    def extra_repr(self) -> str:
        in_eval = ", observe_in_eval=True" if self._observes_in_eval else ""
        return f"{self._observer!r}, quant_delay={self._quant_delay}{in_eval}"

    def _in_one_routine(
        self, device: Device, x: Array, with_mask: bool
    ) -> tuple[Array, Any] | None:
        """Observes and rounds, if it can be done so."""
        if self._left >= 0 or not self.fake_quant_enabled or _is_in_backward_pass():
            return None
        return observe_and_round(self._observer, device, x, with_mask)

    def _with_mask(self, x: Tensor, seed: int | None) -> tuple[Tensor, Tensor]:
        """The kernel of the operator."""
        (device, array), observes = take("x", x), self._observes()
        if observes and (results := self._in_one_routine(device, array, True)):
            return device.export(results[0]), device.export(results[1])
        if (qp := self._advance(x, observes)) is None:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        return apply.fake_quantize(x, qp, return_mask=True, seed=seed)

    def _advance(self, x: Tensor, observes: bool) -> QParams | None:
        """Observes and counts a call, unless it is a recomputation. Returns what to apply."""
        is_new = not _is_in_backward_pass()
        if self._left >= 0 and not device_of(x).graph():
            self._read_countdown()
        elif self._left > 0 and self.training:
            raise not_capturable("the count of quant_delay", "capture once the delay is over")
        if observes and is_new:
            self._observer.update(x)
        if self._left >= 0 and self.training and is_new and self.countdown is not None:
            self._left -= 1
            self.countdown.fill_(self._left)
        is_delayed = self._left >= (0 if self.training else 1)
        return None if is_delayed or (not x.numel() and not has_qparams(self)) else self._to_apply()

    def _to_apply(self) -> QParams | None:
        if not self.fake_quant_enabled:
            return None
        if has_qparams(self):
            return self._current_qparams()
        if _onnx.is_exporting():
            raise ValueError("a FakeQuantize must see data before it is exported to ONNX")
        warnings.warn(
            "a FakeQuantize that has seen no data passes its input unchanged: call it in training "
            "mode first, or load its state",
            RuntimeWarning,
            stacklevel=2,
        )
        return None

    def _as_it_is(self, x: Tensor) -> Tensor:
        """For a graph that may outlive the module, which so gets the qparams as constants."""
        if self.training and self.observer_enabled:
            raise TypeError(
                "a FakeQuantize must not observe while it is traced or exported: "
                "use nbquant.torch.fake_quantize, or a module that has seen data, in eval mode"
            )
        if not torch.compiler.is_dynamo_compiling():
            qp = _recorded_qparams(self)
            return x if qp is None else apply_qparams(x, qp)
        operands = [_recorded_operand(self, index) for index in range(4)]
        seed = seed_tensor(self._observer.scheme.rounding)
        return x if operands[3] is None else _ops.fake_quantize(x, *operands, seed)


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


def _is_in_backward_pass() -> bool:
    """By the test of `torch.utils.module_tracker`."""
    return torch._C._current_graph_task_id() != -1  # noqa: SLF001


@torch.compiler.assume_constant_result
def _is_recorded() -> bool:
    """Whether an exporter or a tracer is at work. `torch.compile` is neither."""
    return torch.compiler.is_exporting() or _LIBRARY.is_traced()


def _recorded_qparams(module: FakeQuantize) -> QParams | None:
    with _LIBRARY.unobserved():
        module._read_countdown()  # noqa: SLF001
        return None if module._left > 0 else module._to_apply()  # noqa: SLF001


@torch.compiler.assume_constant_result
def _recorded_operand(module: FakeQuantize, index: int) -> Any:
    qp = _recorded_qparams(module)
    return qp and exported_operand(qp, index)


# So `model.apply(torch.ao.quantization.disable_observer)` finds it, for as long as torch has that.
with contextlib.suppress(AttributeError):
    torch.ao.quantization.FakeQuantizeBase.register(FakeQuantize)
