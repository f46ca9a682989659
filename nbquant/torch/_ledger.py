"""Keeps an observer's state in tensors, which modules have as buffers."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbquant._backend.device import Device
from nbquant._base.blocks import Shape
from nbquant._interop.arrays import take
from nbquant._interop.frameworks import torch_library
from nbquant._observers.ledger import Ledger
from nbquant._observers.state import State, cloned, overwritten
from nbquant._values.qparams import QParams
from nbquant.cpu._device import HOST

#: The buffer for each field of `State`.
BUFFERS = tuple(f"observed_{field}" for field in State._fields)


class TensorLedger(Ledger):
    """Its state is views of `tensors`, and changes in place unless its form changes.

    So the observer sees whatever torch writes to a buffer. Blank tensors stand for no state.
    """

    def __init__(self, tensors: State, has_seen: bool) -> None:
        self._graphs = frozenset()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: The qparams of this state, if somebody has chosen them.
        self.chosen: QParams | None = None
        self._chosen_for: Any = None
        self.adopt(tensors)
        self._note_change(self._home, has_seen)

    @classmethod
    def replacing(cls, ledger: Ledger, blank: State) -> "TensorLedger":
        state = ledger.state
        result = cls(
            _as_tensors(ledger.device, state) if state else _as_tensors(HOST, blank), False
        )
        result._note_change(ledger.device, state is not None)
        return result

    def serve(self, module: nn.Module) -> None:
        self._modules.add(module)
        for name, tensor in zip(BUFFERS, self.tensors, strict=True):
            module.register_buffer(name, tensor, persistent=False)

    def dismiss(self, module: nn.Module) -> None:
        self._modules.discard(module)

    def adopt(self, tensors: State) -> None:
        """Puts other tensors in the place of these. Anything may have been written to them."""
        with torch_library().unobserved():
            taken = [None if t is None else take("an observer's buffer", t) for t in tensors]
        self.tensors, self._views = tensors, State(*(each and each[1] for each in taken))
        self._home: Device = taken[0][0]  # type: ignore[index]
        self._stamp: tuple[int, ...] = ()
        lo = tensors.min
        self._address = lo.data_ptr()
        self._form = tuple(lo.shape), lo.dtype == torch.float64, lo.device
        for module in self._modules:
            self.serve(module)

    @property
    def state(self) -> State | None:  # type: ignore[override]
        if self._stamp != self._current_stamp() or (self._home.is_host and not self.has_seen):
            self._catch_up()
        return self._views if self.has_seen else None

    def choice(self, choose: Callable[[], QParams]) -> QParams:
        """`chosen`, which is renewed if the state has changed."""
        if self.state is None or self.is_in_graph():
            return choose()
        content = self._content()
        if self.chosen is None or content != self._chosen_for:
            self.chosen, self._chosen_for = choose(), content
        return self.chosen

    def _content(self) -> Any:
        """`DistributedDataParallel` writes to buffers without counting that as a change."""
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._home.is_host or (is_shared and self._views.histogram is not None):
            return [self._home.download(view).tobytes() for view in self._views if view is not None]
        # On a GPU, choosing from a range again is quicker than waiting to compare it.
        return object() if is_shared else None

    def store(self, device: Device, state: State | None, blank: Callable[[Shape], State]) -> None:
        self.note_use(self.device)
        home, views = self._home, self._views
        values = state or blank(views.min.shape)
        is_here = state is None or device.is_host or device.name == home.name
        has_form = (values.min.shape, values.min.dtype) == (views.min.shape, views.min.dtype)
        if is_here and has_form and home.is_host:
            for view, new in zip(views, values, strict=True):
                if view is not None:
                    view[...] = new
        elif (is_here and has_form) or self.is_in_graph():
            overwritten(home, views, values, device)
        else:
            self.adopt(_as_tensors(device, values, home if device.is_host else device))
        self._note_change(device, state is not None or self.is_in_graph())

    def holds(self, shape: Shape, is_wide: bool, place: torch.device) -> bool:
        """Whether such ranges can be written in place. It reads no tensor, for Dynamo's sake."""
        return self._form in ((shape, is_wide, place), (shape, True, place))

    def make_room(self, blank: State, place: torch.device) -> None:
        """Gives the tensors the form that an update in place needs, if their values allow."""
        state = self.state
        if state is not None:
            state = State(*(a if a is None else self._home.download(a) for a in state))
            dtype = np.promote_types(state.min.dtype, blank.min.dtype)
            state = state._replace(min=state.min.astype(dtype), max=state.max.astype(dtype))
        self.adopt(_as_tensors(HOST, state or blank, place=place))
        self._note_change(self._home, state is not None)

    def copy(self) -> Ledger:
        if (state := self.state) is None:
            return Ledger()
        self.note_use(self.device)
        return Ledger(self.device, cloned(self.device, state))

    def _current_stamp(self) -> tuple[int, ...]:
        lo, hi, _, histogram = self.tensors
        versions = lo._version, hi._version, 0 if histogram is None else histogram._version
        return lo.data_ptr(), *versions

    def _catch_up(self) -> None:
        if self._address != self.tensors.min.data_ptr():
            self.adopt(self.tensors)
        has_seen = self.has_seen and not self._home.is_host
        has_seen = has_seen or not is_blank(self._home, self._views)
        self._note_change(self.device if self.has_seen else self._home, has_seen)

    def _note_change(self, device: Device, has_seen: bool) -> None:
        """`device` decides the library of the observer's results."""
        self.has_seen, self.chosen, self._stamp = has_seen, None, self._current_stamp()
        own = device if device.name == self._home.name else self._home
        self.device = own if has_seen else HOST


def is_blank(device: Device, state: State) -> bool:
    """Whether it has seen no value at all. On a GPU, this waits."""
    lo, hi, skipped = map(device.download, state[:3])
    return not ((lo <= hi).any() or skipped.any())


def _as_tensors(home: Device, state: State, device: Device = HOST, place: Any = None) -> State:
    """Real copies, which can be changed in place whatever mode they were made in."""

    def copied(array: Any) -> Tensor:
        return torch.tensor(home.download(array), device=place or str(device.name))

    with torch_library().unobserved(), torch.inference_mode(False):
        return State(*(None if array is None else copied(array) for array in state))
