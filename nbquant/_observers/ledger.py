"""`Ledger`: the record inside an observer, which is how the rest of the package reads one."""

from collections.abc import Callable

from nbquant._backend.device import Device, Recording, not_capturable
from nbquant._base.blocks import Shape
from nbquant._observers.state import State, cloned, overwritten
from nbquant.cpu._device import HOST


class Ledger:
    """What an observer has seen, where that lives, and the CUDA graphs that use it."""

    #: Whether a routine may write the new state over the old, which nothing else then shares.
    is_writable = False

    def __init__(self, device: Device = HOST, state: State | None = None) -> None:
        self.device = device
        #: None before any data. Whenever it changes it is replaced, unless `is_in_graph`.
        self.state = state
        self._graphs: frozenset[Recording] = frozenset()

    def store(self, device: Device, state: State | None, blank: Callable[[Shape], State]) -> None:
        """Replaces the state, or its values if a graph has its addresses."""
        self.note_use(self.device)
        if self.is_in_graph() and self.state is not None:
            values = state or blank(self.state.min.shape)
            writer = self.device if device.is_host else device
            device, state = writer, overwritten(writer, self.state, values, device)
        self.device, self.state = device, state

    def is_in_graph(self) -> bool:
        """Whether a replay may use the state, and so change it at any time."""
        if self._graphs:
            self._graphs = frozenset(graph for graph in self._graphs if graph.is_alive())
        return bool(self._graphs)

    def note_use(self, device: Device) -> None:
        """Comes with every use of the state on `device`."""
        if graph := device.graph():
            if self.device.is_host:
                raise not_capturable(
                    "an observer's first work on a GPU, as each replay would start it afresh",
                    "update it once before the capture, and reset it afterwards if need be",
                )
            self._graphs |= {graph}

    def copy(self) -> "Ledger":
        # State on the host never changes in place, so copies share it.
        if self.device.is_host or self.state is None:
            return Ledger(self.device, self.state)
        self.note_use(self.device)
        return Ledger(self.device, cloned(self.device, self.state))
