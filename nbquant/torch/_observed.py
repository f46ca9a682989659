"""`FakeQuantize`: qparams that follow an observer."""

import contextlib
import operator
from typing import Self, TypeVar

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
)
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
from nbquant.torch._keeper import ObserverKeeper
from nbquant.torch._observing import is_in_backward_pass

_Model = TypeVar("_Model", bound=nn.Module)
_LIBRARY = torch_library()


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
        if is_compiled() or _LIBRARY.is_watched(x) or self._has_other_buffers():
            if _onnx.is_exporting():
                return self._applied(x, self._left > 0)
            if settings := self._operator_settings():
                return self._through_operators(x, settings)
        observes = self._observes()
        if observes and self._left < 0 and (y := self._in_one_routine(x)) is not None:
            return y
        is_delayed = (observes or self._left >= 0) and self._advance(x, observes)
        return self._applied(x, is_delayed)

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

    @eager
    def _qparams_after_data(self, x: Tensor) -> QParams | None:
        if has_qparams(self):
            return self._current_qparams()
        if _onnx.is_exporting():
            raise ValueError("a FakeQuantize must see data before it is exported to ONNX")
        if x.numel():
            _observing.warn_of_no_data()
        return None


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


# So `model.apply(torch.ao.quantization.disable_observer)` finds it, for as long as torch has that.
with contextlib.suppress(AttributeError):
    torch.ao.quantization.FakeQuantizeBase.register(FakeQuantize)
