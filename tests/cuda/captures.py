"""The driver's rules for stream capture in its default, global mode, for the simulator.

Captured work is recorded with its parameters and not run. It keeps no memory alive, on the device
or the host. A call that a capture forbids fails, and invalidates the capture.
"""

import contextlib
import itertools
import threading

from cuda.bindings.driver import CUresult, CUstreamCaptureMode, CUstreamCaptureStatus

_LEGACY = (0, 1)
_NONE, _ACTIVE, _INVALIDATED = map(CUstreamCaptureStatus, range(3))


class DriverError(Exception):
    def __init__(self, name):
        super().__init__(name)
        self.status = getattr(CUresult, f"CUDA_ERROR_{name}")


class Graph:
    def __init__(self, number, origin):
        self.number, self.origin, self.work, self.is_valid = number, origin, [], True
        #: The streams that joined the capture, and that its origin has yet to wait for.
        self.unjoined = set()
        #: What it allocates and does not free. That stops a second replay.
        self.allocated, self._has_run = set(), False

    def replay(self):
        if self._has_run and self.allocated:
            raise DriverError("INVALID_VALUE")
        self._has_run = True
        for work in self.work:
            work()


class Captures:
    def __init__(self):
        self._graphs, self._blocking, self._events = {}, set(), {}
        self._numbers, self._thread = itertools.count(1), threading.local()

    @contextlib.contextmanager
    def capturing(self, stream, blocking=False):
        """A `blocking` stream is one that takes turns with the legacy stream."""
        graph = self._graphs[stream] = Graph(next(self._numbers), stream)
        self._blocking |= {stream} if blocking else set()
        try:
            yield graph
        finally:
            self._graphs = {s: other for s, other in self._graphs.items() if other is not graph}
            self._blocking.discard(stream)
        if not graph.is_valid:
            raise DriverError("STREAM_CAPTURE_INVALIDATED")
        if graph.unjoined:
            raise DriverError("STREAM_CAPTURE_UNJOINED")

    def _fail(self, name):
        for graph in self._graphs.values():
            graph.is_valid = False
        raise DriverError(name)

    def graph(self, stream):
        return self._graphs.get(stream)

    def status(self, stream):
        if stream in _LEGACY and self._blocking:
            raise DriverError("STREAM_CAPTURE_IMPLICIT")
        graph = self.graph(stream)
        return _NONE if graph is None else _ACTIVE if graph.is_valid else _INVALIDATED

    def _use(self, stream):
        """The graph that work on the stream goes into, if any."""
        if stream in _LEGACY and self._blocking:
            self._fail("STREAM_CAPTURE_IMPLICIT")
        if self.status(stream) == _INVALIDATED:
            self._fail("STREAM_CAPTURE_INVALIDATED")
        return self.graph(stream)

    def queue(self, stream, work):
        if graph := self._use(stream):
            graph.work.append(work)
            graph.unjoined |= {stream} - {graph.origin}
        else:
            work()

    def exchange_mode(self, mode):
        previous = getattr(self._thread, "mode", CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        self._thread.mode = mode
        return previous

    def check_none(self):
        """For a call that involves every stream."""
        if self._graphs:
            self._fail("STREAM_CAPTURE_UNSUPPORTED")

    def check_unsafe_call(self):
        """For a call that is not captured, and that a replay might need."""
        mode = getattr(self._thread, "mode", None)
        if mode != CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED:
            self.check_none()

    def synchronize(self, stream):
        if self._use(stream):
            self._fail("STREAM_CAPTURE_UNSUPPORTED")
        self.check_unsafe_call()

    def allocate(self, address, stream):
        if graph := self._use(stream):
            graph.allocated.add(address)
        else:
            self.check_unsafe_call()

    def free(self, address, stream):
        """Returns whether the memory goes now. A graph can only free what it allocates."""
        graph = self._use(stream)
        if graph is None:
            self.check_unsafe_call()
        elif address in graph.allocated:
            graph.allocated.remove(address)
        else:
            self._fail("INVALID_VALUE")
        return graph is None

    def record(self, event, stream):
        if graph := self._use(stream):
            self._events[event] = graph, stream

    def forget(self, event):
        self._events.pop(event, None)

    def query(self, event):
        if event in self._events:
            self._fail("CAPTURED_EVENT")
        self.check_unsafe_call()

    def wait(self, stream, event):
        """Waiting for a captured event draws a stream into the capture."""
        (graph, source), own = self._events.get(event, (None, None)), self._use(stream)
        if own and own is not graph:
            self._fail("STREAM_CAPTURE_MERGE" if graph else "STREAM_CAPTURE_ISOLATION")
        if graph and stream in _LEGACY:
            self._fail("STREAM_CAPTURE_IMPLICIT")
        if graph and stream == graph.origin:
            graph.unjoined.discard(source)
        elif graph and not own:
            self._graphs[stream] = graph
            graph.unjoined.add(stream)
