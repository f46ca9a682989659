"""The simulator's rules for captures, and what only it can show of a graph's memory and streams."""

import numpy as np
import pytest
from cuda.bindings.driver import CUstream
from numba.cuda.cudadrv.driver import Stream

import nbquant as nq
from nbquant._backend.device import ROUTINES
from nbquant.cuda import _driver, _libraries
from nbquant.cuda._driver import _call
from tests.cuda.captures import DriverError
from tests.cuda.instructions import PtxError
from tests.cuda.lookalikes import Interface, Shared
from tests.support import assert_same, normal

X = normal((8, 64))
ROWS, QP = nq.Scheme("int8", axis=0), nq.QParams("int8", 0.02, 3)


def on_stream(device, handle, host=X):
    return device.put(host).bind(Stream(CUstream(handle)))


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("cuStreamSynchronize", (33,), "UNSUPPORTED"),
        ("cuStreamSynchronize", (44,), "UNSUPPORTED"),
        ("cuCtxSynchronize", (), "UNSUPPORTED"),
        ("cuEventQuery", (-1,), "UNSUPPORTED"),
        ("cuMemAlloc", (8,), "UNSUPPORTED"),
        ("cuMemHostAlloc", (8, 0), "UNSUPPORTED"),
        ("cuEventRecord", (-1, 0), "IMPLICIT"),
        ("cuStreamWaitEvent", (33, -1, 0), "ISOLATION"),
    ],
)
def test_a_forbidden_call_invalidates_the_capture(driver, name, arguments, error):
    refused = pytest.raises(RuntimeError, match=f"STREAM_CAPTURE_{error}")
    invalidated = pytest.raises(DriverError, match="INVALIDATED")
    with invalidated, driver.captures.capturing(33, blocking=True), refused, _driver.gpu(0):
        _call(name, *arguments)


def test_a_stream_that_waits_for_a_capture_must_join_it_again(driver):
    with pytest.raises(DriverError, match="UNJOINED"), driver.captures.capturing(33):
        _driver._order(33, 44)


def test_a_graph_that_allocates_and_does_not_free_replays_once(driver):
    with driver.captures.capturing(33) as graph, _driver.gpu(0):
        _call("cuMemAllocAsync", 8, 33)
    graph.replay()
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        graph.replay()


def test_a_captured_copy_reads_the_host_at_each_replay_and_keeps_nothing_alive(driver):
    source, block = np.uint8([1, 2]), driver.memory.allocate(2)
    with driver.captures.capturing(33) as graph:
        _call("cuMemcpyHtoDAsync", block.ctypes.data, source.ctypes.data, 2, 33)
    assert block.tolist() != [1, 2]
    source[:] = 3, 4
    graph.replay()
    assert block.tolist() == [3, 4]
    del block
    with pytest.raises(PtxError, match="out of bounds"):
        graph.replay()


def test_a_kernel_is_first_loaded_during_a_capture(device, driver, monkeypatch):
    monkeypatch.setattr(_driver.gpu(0), "_functions", {})
    ROUTINES.clear()
    x = on_stream(device, 33)
    with driver.recording() as (calls, _), driver.captures.capturing(33) as graph:
        codes = nq.quantize(x, QP)
    assert "cuModuleLoadData" in [call[0] for call in calls]
    graph.replay()
    assert_same(device.get(codes), nq.quantize(X, QP))


def test_what_a_graph_kept_goes_after_it_at_the_next_capture(device, driver):
    x = on_stream(device, 33)
    with driver.captures.capturing(33) as graph:
        address = nq.quantize(x, QP).device_ctypes_pointer.value

    def is_kept():
        with driver.captures.capturing(33):
            nq.minmax(x)
        nq.minmax(x)
        return ("cuMemFreeAsync", address, 0) not in calls

    with driver.recording() as (calls, _):
        assert is_kept()
        del graph
        assert not is_kept()


def test_an_observer_is_free_again_once_its_graph_is_gone(device, driver):
    x = on_stream(device, 33)
    observer = nq.MinMaxObserver(ROWS).update(x)
    with driver.captures.capturing(33) as graph:
        observer.update(x)
    assert observer.reset().state_dict()["min"].tolist() == [np.inf] * 8
    del graph
    assert observer.reset().state_dict() == {}


@pytest.mark.parametrize(("stream", "blocking"), [(33, False), (44, False), (44, True)])
def test_a_result_may_be_dropped_during_a_capture(device, driver, stream, blocking):
    x = on_stream(device, stream)
    codes = nq.quantize(x, QP)
    address = codes.device_ctypes_pointer.value
    with driver.recording() as (calls, _):
        with driver.captures.capturing(33, blocking):
            del codes
        nq.minmax(x)
    assert ("cuMemFreeAsync", address, 0) in calls


@pytest.mark.parametrize("blocking", [False, True])
def test_other_streams_are_not_drawn_into_a_capture(device, driver, blocking):
    x, dy, out = on_stream(device, 33), on_stream(device, 44, -X), device.put(X)
    with driver.recording() as (calls, _), driver.captures.capturing(33, blocking) as graph:
        nq.fake_quantize_backward(dy, x, QP, out=out)
    assert ("cuStreamSynchronize", 44) in calls
    graph.replay()
    assert_same(device.get(out), nq.fake_quantize_backward(-X, X, QP))


def test_a_call_that_would_run_outside_the_capture_is_refused(device, driver):
    x, captured = driver.memory.make_visible(X.copy()), on_stream(device, 33)
    elsewhere, default = on_stream(device, 44), device.put(X)
    with driver.captures.capturing(33, blocking=True):
        with pytest.raises(RuntimeError, match="runs on another stream than its arrays"):
            nq.quantize(Interface(x, stream=33), QP)
        with pytest.raises(RuntimeError, match="runs on another stream than its arrays"):
            nq.fake_quantize(elsewhere, QP, out=captured)
        for array in (default, Shared(x)):
            with pytest.raises(RuntimeError, match="cannot capture work on the default stream"):
                nq.quantize(array, QP)


def test_qparams_from_another_gpu_must_be_copied_before_the_capture(device, driver):
    second = _libraries.NumbaGpu(1)
    x, qp = on_stream(device, 33), nq.choose_qparams(second.export(second.upload(X)), ROWS)
    with driver.captures.capturing(33), pytest.raises(RuntimeError, match="cuda:1 to cuda:0"):
        nq.quantize(x, qp)
    nq.quantize(x, qp)
    with driver.captures.capturing(33) as graph:
        codes = nq.quantize(x, qp)
    graph.replay()
    assert_same(device.get(codes), nq.quantize_dynamic(X, ROWS).codes)


def test_work_outside_a_capture_may_wait_during_it(device, driver):
    qp = nq.choose_qparams(on_stream(device, 44), ROWS)
    with driver.captures.capturing(33) as graph:
        assert qp == nq.choose_qparams(X, ROWS)
    assert graph.work == []
