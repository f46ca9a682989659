"""Keeps an observer's state in tensors, which modules have as buffers."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbquant._backend.device import Device
from nbquant._backend.job import is_dense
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
    """Its state has the memory of `tensors`, and changes in place unless its form changes.

    So the observer sees whatever torch writes to a buffer. Blank tensors stand for no state.
    """

    def __init__(self, former: Ledger, blank: Callable[[Shape], State], shape: Shape) -> None:
        """`shape` is that of the ranges until there is data: `(0,)` if it is not known."""
        self._graphs, self._blank = frozenset(), blank
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._chosen: tuple[Any, QParams] | None = None
        home = HOST if former.state is None else former.device
        self._allocate(former.state or blank(shape), home, str(home.name))
        self._note_change(home, former.state is not None)

    def serve(self, module: nn.Module) -> None:
        self._modules.add(module)
        for name, tensor in zip(BUFFERS, self.tensors, strict=True):
            module.register_buffer(name, tensor, persistent=False)

    def dismiss(self, module: nn.Module) -> None:
        self._modules.discard(module)

    def adopt(self, tensors: State) -> None:
        """Puts tensors of the caller's in the place of these, whatever they hold."""
        with torch_library().unobserved():
            taken = [None if t is None else take("an observer's buffer", t) for t in tensors]
        views = State(*(each and each[1] for each in taken))
        if not _is_state(views, self._blank(())):
            forms = [t if t is None else (t.dtype, tuple(t.shape)) for t in tensors]
            raise ValueError(f"the buffers must hold an observer's state, not {forms}")
        self._hold(taken[0][0], views, tensors)  # type: ignore[index]
        self._catch_up()

    def move(self, place: torch.device) -> None:
        if place != self.tensors.min.device and not self.is_in_graph():
            has_seen = self.state is not None
            self._allocate(self._views, self._home, str(place))
            self._note_change(self._home, has_seen)

    @property
    def state(self) -> State | None:  # type: ignore[override]
        if self.tensors.min.data_ptr() != self._address:
            self.adopt(widened(self.tensors))
        elif not self._has_seen and (self._home.is_host or self._versions() != self._stamp):
            self._catch_up()
        return self._views if self._has_seen else None

    def store(self, device: Device, state: State | None, blank: Callable[[Shape], State]) -> None:
        self.note_use(self.device)
        home, views = self._home, self._views
        if state is not None and state.min is views.min:
            self._chosen = None
            return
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
            self._allocate(values, device, str((home if device.is_host else device).name))
        self._note_change(device, state is not None or self.is_in_graph())

    def choice(self, choose: Callable[[], QParams]) -> QParams:
        """What `choose` gave last, unless the state may have changed since."""
        if self.state is None or self.is_in_graph():
            return choose()
        mark, chosen = self._mark(), self._chosen
        if chosen is None or chosen[0] != mark:
            chosen = mark, choose()
            # Qparams that were chosen in a capture have no values yet.
            self._chosen = None if self.is_in_graph() else chosen
        return chosen[1]

    def copy(self) -> Ledger:
        if (state := self.state) is None:
            return Ledger()
        self.note_use(self.device)
        return Ledger(self.device, cloned(self.device, state))

    def _allocate(self, values: State, source: Device, place: str) -> None:
        """Arrays of our own, since only those are kept for a CUDA graph and ordered for streams."""
        with torch_library().unobserved(), torch.inference_mode(False):
            home = take("place", torch.empty(0, device=place))[0]
            views = State(
                *(a if a is None else home.upload(np.array(source.download(a))) for a in values)
            )
            tensors = State(*(a if a is None else home.export(a) for a in views))
            if not views.min.size:
                tensors = tensors._replace(min=_Shapeless.of(tensors.min, self))
        self._hold(home, views, tensors)

    def take_shape(self, like: Tensor) -> Tensor:
        """Makes blank state for ranges like those, and returns its first tensor."""
        blank, dtype = self._blank(tuple(like.shape)), np.float64 if like.itemsize == 8 else None
        blank = blank._replace(min=np.array(blank.min, dtype), max=np.array(blank.max, dtype))
        self._allocate(blank, HOST, str(self._home.name))
        return self.tensors.min

    def _hold(self, home: Device, views: State, tensors: State) -> None:
        self._home, self._views, self.tensors = home, views, tensors
        self._address, self.is_writable = tensors.min.data_ptr(), home.is_host
        self._note_change(home, False)
        for module in self._modules:
            self.serve(module)

    def _catch_up(self) -> None:
        """Looks whether torch has written a state to the tensors. On a GPU, this waits."""
        lo, hi, skipped = map(self._home.download, self._views[:3])
        self._note_change(self._home, bool((lo <= hi).any() or skipped.any()))

    def _note_change(self, device: Device, has_seen: bool) -> None:
        """`device` decides the library of the observer's results."""
        own = device if device.name == self._home.name else self._home
        self.device, self._has_seen, self._chosen = own if has_seen else HOST, has_seen, None
        self._stamp = None if has_seen or own.is_host else self._versions()

    def _versions(self) -> list[int]:
        return [t._version for t in self.tensors if t is not None and not t.is_inference()]

    def _mark(self) -> Any:
        """Equal for equal states. torch counts no writes to `.data`, nor those of its ranks."""
        lo, hi, _, histogram = self._views
        if not self._home.is_host:
            is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
            if not is_shared or self._home.graph():
                return self._versions()
            if histogram is None:
                return object()  # To choose again is quicker than to wait.
            lo, hi, histogram = map(self._home.download, (lo, hi, histogram))
        # Every batch adds to the counts of the first block.
        counts = None if histogram is None else histogram[(0,) * lo.ndim].tobytes()
        return lo.tobytes(), hi.tobytes(), counts


def widened(tensors: State) -> State:
    """FSDP casts every buffer to its own dtype, whatever the module says."""
    if tensors.min.itemsize >= 4:
        return tensors
    return tensors._replace(min=tensors.min.float(), max=tensors.max.float())


class _Shapeless(Tensor):
    """The first buffer before any data. It takes the shape of what is copied to it.

    That is how `AveragedModel` fills a copy that it made before training.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001
    ledger: "weakref.ref[TensorLedger]"

    @classmethod
    def of(cls, empty: Tensor, ledger: TensorLedger) -> "_Shapeless":
        tensor = empty.as_subclass(cls)
        tensor.ledger = weakref.ref(ledger)
        return tensor

    def detach(self) -> Tensor:
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        ledger = self.ledger()
        return ledger.take_shape(other).copy_(other) if ledger and other.numel() else self


def _is_state(views: State, blank: State) -> bool:
    """Kernels trust these forms."""

    def form(array: Any, shape: Shape = ()) -> Any:
        return array is not None and (array.dtype.kind, (*shape, *array.shape))

    are_dense = all(view is None or is_dense(view, None) for view in views)
    has_forms = [form(view) for view in views] == [form(like, views.min.shape) for like in blank]
    sizes = [view.dtype.itemsize for view in views if view is not None]
    return are_dense and has_forms and sizes[0] == sizes[1] >= 4 and set(sizes[2:]) == {8}
