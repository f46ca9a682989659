"""Each array library's way to hold arrays and capture a graph, on a GPU or in the simulator.

`capture(work)` returns a function that replays the graph, and what `work` returned. The graph lives
as long as that function.
"""

import contextlib
import functools
import sys
import weakref

import numpy as np
import pytest
from cuda.bindings.driver import CUstream, CUstreamCaptureMode
from numba import cuda
from numba.cuda.cudadrv.driver import Stream

from nbquant._interop import frameworks
from nbquant.cuda import _driver, _intake, _libraries
from tests.cuda.lookalikes import cupy_module
from tests.support import from_torch, to_torch


class Numba:
    def __init__(self, device, monkeypatch):
        self._device, self._stream = device, self._new_stream()

    _new_stream = staticmethod(cuda.stream)

    def put(self, host):
        array = self._device.put(host).bind(self._stream)
        _driver.gpu(0).wait(0)
        return array

    def get(self, array):
        return self._device.get(array)

    def assign(self, array, host):
        address = array.device_ctypes_pointer.value
        _driver.gpu(0).write(address, np.ascontiguousarray(host), int(self._stream))

    def capture(self, work):
        call, stream = _driver._call, int(self._stream)
        with _driver.gpu(0):
            call("cuStreamBeginCapture", stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            try:
                results = work()
            finally:
                graph = call("cuStreamEndCapture", stream)
            executable = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)

        def replay():
            with _driver.gpu(0):
                call("cuGraphLaunch", executable, stream)
                call("cuStreamSynchronize", stream)

        weakref.finalize(replay, call, "cuGraphExecDestroy", executable).atexit = False
        return replay, results


class Torch:
    def __init__(self, device, monkeypatch):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")

    def put(self, host):
        return to_torch(host).cuda()

    def get(self, tensor):
        return from_torch(tensor.cpu())

    def assign(self, tensor, host):
        tensor.detach().copy_(to_torch(host))

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            results = work()
        return graph.replay, results


class CuPy:
    def __init__(self, device, monkeypatch):
        self._cupy = pytest.importorskip("cupy")

    def put(self, host):
        return self._cupy.asarray(host)

    def get(self, array):
        return array.get()

    def assign(self, array, host):
        array.set(np.ascontiguousarray(host))

    def capture(self, work):
        with self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                results = work()
            finally:
                graph = stream.end_capture()
        return graph.launch, results


class _Simulated:
    #: The current stream. A capture has another, as in torch.
    stream = 0

    def __init__(self, device):
        self._driver = device.driver

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        yield
        self.stream = before

    def capture(self, work):
        with self.on_stream(99), self._driver.captures.capturing(99) as graph:
            return graph.replay, work()


class SimulatedNumba(Numba):
    def _new_stream(self):
        return Stream(CUstream(33))

    def capture(self, work):
        with self._device.driver.captures.capturing(33, blocking=True) as graph:
            return graph.replay, work()


class SimulatedCuPy(_Simulated):
    stream = 55

    def __init__(self, device, monkeypatch):
        super().__init__(device)
        self._cupy = cupy_module(device.driver.memory, lambda: self.stream)
        monkeypatch.setitem(sys.modules, "cupy", self._cupy)
        per_gpu = functools.cache(_libraries._per_gpu.__wrapped__)
        monkeypatch.setattr(_libraries, "_per_gpu", per_gpu)

    def put(self, host):
        array = self._cupy.empty(host.shape, host.dtype)
        self.assign(array, host)
        return array

    def get(self, array):
        return array.host.copy()

    def assign(self, array, host):
        array.host[...] = host


class SimulatedTorch(_Simulated, Torch):
    """Real CPU tensors take the way of CUDA ones."""

    stream = 22

    def __init__(self, device, monkeypatch):
        super().__init__(device)
        torch = self.torch = pytest.importorskip("torch")
        library = _libraries.TorchGpu(0)
        library._place = torch.device("cpu")
        #: Each call of `record_stream`, as the tensor's address and the stream.
        self.recorded = []

        def allocate(shape, dtype):
            array = _libraries.TorchGpu.allocate(library, shape, dtype)
            tensor = self._visible(array.memory.owner)
            if graph := self._driver.captures.graph(self.stream):
                # The graph's pool.
                graph.work.append(lambda: tensor)
            return array

        def take(_, name, tensor):
            return _intake.take_tensor(name, self._visible(tensor.detach()))

        def record_stream(tensor, stream):
            self.recorded.append((tensor.data_ptr(), stream))

        def empty(*size, device=None, real=torch.empty, **options):
            return real(*size, device="cpu" if device == library.name else device, **options)

        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(library, "allocate", allocate)
        monkeypatch.setattr(library, "_raw_stream", lambda ordinal: self.stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda place=None: self.stream)
        monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
        monkeypatch.setattr(_libraries, "_per_gpu", lambda kind, ordinal: library)
        monkeypatch.setattr(frameworks.Torch, "_view", take)

    def _visible(self, tensor):
        storage = tensor.untyped_storage()
        self._driver.memory.add_range(storage, storage.data_ptr(), storage.nbytes())
        return tensor

    def put(self, host):
        return to_torch(host)

    def get(self, tensor):
        return from_torch(tensor).copy()

    def capture(self, work):
        """Also records torch's own kernels, which the CPU runs at once."""
        from torch.utils._python_dispatch import TorchDispatchMode

        tensor_type, captures = self.torch.Tensor, self._driver.captures

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), options=None):
                run = functools.partial(operator, *arguments, **options or {})
                result, name = run(), operator.name()
                moves_nothing = operator.is_view or name.startswith(("aten::empty", "aten::set_"))
                is_kernel = operator.namespace == "aten" and not moves_nothing
                if is_kernel and type(result) is tensor_type:
                    captures.queue(99, lambda: result.detach().copy_(run().detach()))
                return result

        with Recording():
            return super().capture(work)


LIBRARIES = {
    "cuda": {"torch": Torch, "cupy": CuPy, "numba": Numba},
    "ptx": {"torch": SimulatedTorch, "cupy": SimulatedCuPy, "numba": SimulatedNumba},
}
