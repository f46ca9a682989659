"""Arrays, streams and errors, against stand-ins for the driver and the libraries."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from cuda.bindings.driver import CUresult, CUstream
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import Stream

import nbquant as nq
from nbquant._values.qparams import scaling_of
from nbquant.cuda import _intake, _libraries
from tests.cuda.libraries import SimulatedCuPy, SimulatedTorch
from tests.cuda.lookalikes import Interface, Shared
from tests.support import assert_same, from_torch, normal, to_torch

X = normal((6, 40))
QP = nq.QParams("int8", 0.05)
ROWS = nq.Scheme("int8", axis=0)


def names(calls):
    return [call[0] for call in calls]


def waits(calls):
    """Each pair of a stream and the one that was made to wait for it."""
    recorded = {call[1]: call[2] for call in calls if call[0] == "cuEventRecord"}
    recorded |= {call[2]: "all" for call in calls if call[0] == "cuCtxRecordEvent"}
    return [(recorded[call[2]], call[1]) for call in calls if call[0] == "cuStreamWaitEvent"]


@pytest.fixture(autouse=True)
def _no_frees_from_other_tests():
    gc.collect()


def test_numba_results_stay_on_the_arrays_stream(device, driver):
    stream = Stream(CUstream(33))
    with driver.recording() as (_, launches):
        codes, qp = nq.quantize_dynamic(device.put(X).bind(stream), ROWS)
    assert [launch.stream for launch in launches] == [33]
    for result in (codes, qp.scale):
        assert type(result) is DeviceNDArray
        assert result.stream is stream


def test_arrays_on_two_streams_are_ordered_both_ways(device, driver):
    x, out = (device.put(X).bind(Stream(CUstream(handle))) for handle in (33, 44))
    with driver.recording() as (calls, _):
        nq.fake_quantize(x, nq.QParams("int8", 0.05), out=out)
    assert [pair for pair in waits(calls) if 44 in pair] == [(44, 33), (33, 44)]
    order = [name for name in names(calls) if name in ("cuStreamWaitEvent", "cuLaunchKernel")]
    assert order[:3] == ["cuStreamWaitEvent", "cuLaunchKernel", "cuStreamWaitEvent"]


def test_any_cuda_array_interface_gives_numba_arrays(device, driver):
    x = driver.memory.make_visible(X.copy())
    with driver.recording() as (calls, _):
        codes = nq.quantize(Interface(x.T, stream=66), QP)
    assert [pair for pair in waits(calls) if 66 in pair] == [(66, 0), (0, 66)]
    assert type(codes) is DeviceNDArray
    assert_same(device.get(codes), nq.quantize(X.T, QP))


@pytest.mark.parametrize(("dtype", "format"), [("float32", "int8"), ("bfloat16", "float8_e5m2")])
def test_dlpack_in_and_out(driver, dtype, format):
    x, qp = driver.memory.make_visible(X.astype(dtype)), nq.QParams(format, 0.05)
    shared = Shared(x.T)
    with driver.recording() as (calls, _):
        codes = nq.quantize(shared, qp)
    gc.collect()
    assert shared.asked_for == [1]
    assert (0, 77) in waits(calls)
    assert codes.host.ctypes.data in driver.allocations
    assert_same(codes.host, nq.quantize(x.T, qp))


def test_a_borrowed_input_lives_until_its_kernel_has_run(driver, monkeypatch):
    x, other = (driver.memory.make_visible(X.copy()) for _ in range(2))
    alive = weakref.ref(x)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "busy", True)
        nq.minmax(Shared(x))
        del x
        nq.minmax(Shared(other))
        assert alive() is not None
    nq.minmax(Shared(other))
    assert alive() is None


@pytest.mark.parametrize("version", [12040, 12050])
def test_a_dlpack_result_is_freed_after_the_work_of_every_stream(driver, monkeypatch, version):
    monkeypatch.setattr(driver, "version", version)
    x = Shared(driver.memory.make_visible(X.copy()))
    codes = nq.quantize(x, QP)
    free = ("cuMemFreeAsync", codes.host.ctypes.data, 0)
    with driver.recording() as (calls, _):
        del codes
        assert calls == []
        nq.quantize(x, QP)
    before = calls[: calls.index(free)]
    assert ("all", 0) in waits(before) if version == 12050 else "cuCtxSynchronize" in names(before)


def test_results_are_freed_as_soon_as_they_are_dropped(device, driver):
    x, before = device.put(X), len(driver.allocations)
    gc.disable()
    try:
        nq.quantize_dynamic(x, ROWS)
        assert len(driver.allocations) == before
    finally:
        gc.enable()


def test_cupy(device, driver, monkeypatch):
    x = SimulatedCuPy(device, monkeypatch).put(X)
    with driver.recording() as (_, launches):
        codes, qp = nq.quantize_dynamic(x, nq.MXFP8)
    expected = nq.quantize_dynamic(X, nq.MXFP8)
    assert [launch.stream for launch in launches] == [55]
    assert_same(codes.host, expected.codes.view(np.uint8))
    assert_same(nq.dequantize(codes, qp).host, nq.dequantize(*expected))


@pytest.fixture
def torch(device, monkeypatch):
    return SimulatedTorch(device, monkeypatch).torch


@pytest.mark.parametrize(("dtype", "format"), [("float32", "int8"), ("bfloat16", "float8_e4m3fn")])
def test_torch(driver, torch, dtype, format):
    x, scheme = normal((2, 8, 3, 5), dtype), nq.Scheme(format, axis=1)
    tensor = to_torch(x).to(memory_format=torch.channels_last)
    with driver.recording() as (_, launches):
        codes, qp = nq.quantize_dynamic(tensor, scheme)
    expected = nq.quantize_dynamic(x, scheme)
    assert [launch.stream for launch in launches] == [22]
    assert codes.stride() == tensor.stride()
    assert not codes._is_view()
    assert_same(from_torch(codes), expected.codes)
    assert_same(from_torch(qp.scale), expected.qparams.scale)


@pytest.mark.parametrize(("most_for_torch", "our_launches"), [(X.size, 1), (X.size - 1, 2)])
def test_torch_autograd(driver, torch, monkeypatch, most_for_torch, our_launches):
    from nbquant.torch import fake_quantize

    monkeypatch.setattr("nbquant.torch._direct._MOST_WITH_GRADIENT", most_for_torch)
    qp, x = nq.QParams("int4", 0.1), to_torch(X).requires_grad_()
    with driver.recording() as (_, launches):
        fake_quantize(x, qp).backward(torch.ones_like(x))
    assert len(launches) == our_launches
    assert_same(from_torch(x.grad), nq.gradient_mask(X, qp).astype(np.float32))


def test_torch_gets_a_scale_that_another_library_cached(device, torch):
    qp, home = nq.QParams("int8", 0.25), _intake.take_tensor("x", torch.zeros(1))[0]
    scaling_of(qp).on(_intake.take("x", device.put(X))[0])
    assert home.export(scaling_of(qp).on(home).block).item() == 0.25


_READS = ("cuLaunchKernel", "cuMemcpyDtoHAsync")
READERS = {
    "quantize": lambda x, qp, observer: nq.quantize(x, qp),
    "scale": lambda x, qp, observer: qp.scale,
    "printing": lambda x, qp, observer: repr(qp),
    "update": lambda x, qp, observer: observer.update(x),
    "observed qparams": lambda x, qp, observer: observer.qparams(),
    "state_dict": lambda x, qp, observer: observer.state_dict(),
}


@pytest.mark.parametrize("library", ["torch", "cupy"], indirect=True)
@pytest.mark.parametrize("reader", READERS)
def test_another_stream_waits_once_for_what_we_wrote(driver, library, reader):
    x, writer = library.put(X), library.stream
    made = nq.choose_qparams(x, ROWS), nq.MinMaxObserver(ROWS).update(x)
    with library.on_stream(44):
        with driver.recording() as (calls, _):
            READERS[reader](x, *made)
        reads = [i for i, call in enumerate(calls) if call[0] in _READS]
        # An update measures the batch before it reads the state.
        assert (writer, 44) in waits(calls[: reads[reader == "update"]])
        with driver.recording() as (calls, _):
            READERS[reader](x, *made)
        assert waits(calls) == []


def test_state_that_is_changed_in_place_is_waited_for_again(device, driver, monkeypatch):
    library = SimulatedCuPy(device, monkeypatch)
    observer = nq.MinMaxObserver(ROWS).update(x := library.put(X))
    _replay, _ = library.capture(lambda: observer.update(x))
    with library.on_stream(66):
        observer.qparams()
    with driver.recording() as (calls, _):
        with library.on_stream(44):
            observer.update(x)
        with library.on_stream(66):
            observer.qparams()
    assert waits(calls).index((44, 55)) < waits(calls).index((55, 66))


def test_torchs_operators_wait_for_scales_from_another_stream(device, driver, monkeypatch):
    from nbquant.torch import fake_quantize

    library = SimulatedTorch(device, monkeypatch)
    qp = nq.choose_qparams(x := library.put(X), ROWS)
    with library.on_stream(44), driver.recording() as (calls, _):
        fake_quantize(x, qp)
    assert (22, 44) in waits(calls[: names(calls).index("cuLaunchKernel")])
    assert (scaling_of(qp).scales.block.address, 44) in library.recorded


def test_chosen_scales_never_wait_for_the_host(device, driver):
    x = device.put(X)
    with driver.recording() as (calls, _):
        for scheme in (ROWS, nq.Scheme("uint8"), nq.NVFP4, nq.MXINT8, ROWS.replace(clip_search=2)):
            codes, qp = nq.quantize_dynamic(x, scheme)
            nq.dequantize(codes, qp)
            nq.fake_quantize(x, qp)
            nq.learnable_backward(x, x, qp)
        for kind in (nq.MinMaxObserver, nq.MovingAverageObserver):
            nq.fake_quantize(x, kind(ROWS).update(x).update(x).qparams())
        histogram = nq.HistogramObserver(ROWS, 16).update(x).update(x)
        assert not {"cuStreamSynchronize", "cuMemcpyDtoHAsync"} & set(names(calls))
        histogram.qparams()
        assert "cuStreamSynchronize" in names(calls)


def test_a_copy_of_qparams_is_complete_before_another_stream_can_use_it(device, driver):
    x, qp = device.put(X), nq.choose_qparams(X, ROWS)
    with driver.recording() as (calls, _):
        for handle in (33, 44):
            nq.quantize(x.bind(Stream(CUstream(handle))), qp)
    steps = [*["cuMemcpyHtoDAsync"] * 2, "cuStreamSynchronize", *["cuLaunchKernel"] * 2]
    assert [name for name in names(calls) if name in steps] == steps


def test_one_scale_travels_with_the_launch(device, driver):
    x, qp = device.put(X), nq.QParams("int8", 0.05, -3)
    with driver.recording() as (calls, _):
        codes = nq.quantize(x, qp)
    assert not {"cuMemcpyHtoDAsync", "cuStreamSynchronize"} & set(names(calls))
    assert_same(device.get(codes), nq.quantize(X, qp))


def test_an_interface_may_use_numpy_integers(device, driver):
    x = driver.memory.make_visible(normal((5, 37)))
    codes = nq.quantize(Interface(x, shape=tuple(np.array(x.shape))), QP)
    assert_same(device.get(codes), nq.quantize(x, QP))


def test_the_second_gpu_and_mixed_devices(device):
    library = _libraries.NumbaGpu(1)
    second = library.export(library.upload(X))
    codes = nq.quantize(second, QP)
    assert _intake.take("codes", codes)[0].name == "cuda:1"
    assert_same(device.get(codes), nq.quantize(X, QP))
    with pytest.raises(ValueError, match="dy must be on cuda:0 like the input, not on cuda:1"):
        nq.fake_quantize_backward(second, device.put(X), QP)
    with pytest.raises(ValueError, match="out must be on cuda:1 like the input, not on cpu"):
        nq.fake_quantize(second, QP, out=X.copy())


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (Interface(X, mask=X), TypeError, "x must be a plain, strided array.*masked"),
        (Interface(X.astype(">f4")), TypeError, "x must be in native byte order"),
        (Interface(np.zeros(9, np.uint8)[1:].view(np.float32)), ValueError, "x must be aligned"),
        (Interface(X.astype(np.complex64)), TypeError, "x must be an array of.*not complex64"),
    ],
)
def test_arrays_that_a_gpu_cannot_take(array, error, message):
    with pytest.raises(error, match=message):
        nq.quantize(array, QP)


def test_narrow_integer_dtypes_are_refused(device):
    with pytest.raises(TypeError, match="q must be int8 or uint8 on a GPU, not int4"):
        nq.dequantize(device.put(np.zeros(3, "int4")), QP)


def test_read_only_out_is_refused(device):
    frozen = np.broadcast_to(X, X.shape)
    for out in (Interface(frozen), Shared(frozen)):
        with pytest.raises(ValueError, match="out must be writable"):
            nq.fake_quantize(device.put(X), QP, out=out)


def test_running_out_of_memory(device, driver, monkeypatch):
    x = device.put(X)
    monkeypatch.setattr(
        driver, "cuMemAllocAsync", lambda *_: (CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0)
    )
    with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        nq.minmax(x)


def output_of(code):
    prelude = "import os, sys, types, numpy as np, nbquant as nq\n"
    result = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    return result.stdout + result.stderr


_CALL = "nq.minmax(types.SimpleNamespace(__cuda_array_interface__=np.ones(1).__array_interface__))"


def test_without_the_extra_the_error_names_it():
    output = output_of(f"sys.modules['numba_cuda'] = None\n{_CALL}")
    assert "ImportError: CUDA arrays need numba-cuda: pip install 'nbquant[cuda13]'" in output


def test_without_a_driver_the_error_says_so():
    output = output_of(f"os.environ['CUDA_VISIBLE_DEVICES'] = ''\n{_CALL}")
    assert "RuntimeError: CUDA arrays need an NVIDIA driver" in output


def test_cpu_work_loads_none_of_it():
    loaded = "[m for m in sys.modules if m.startswith(('nbquant.cuda', 'numba.cuda', 'cuda.core'))]"
    assert output_of(f"nq.minmax(np.ones(3))\nprint({loaded})") == "[]\n"


def test_compiling_leaves_numpy_as_it_was():
    """NumPy 2.5 has no `row_stack`, so it is taken from any other version too."""
    code = """
import numba.np.arrayobj
if np.__dict__.pop("row_stack", None):
    np.__all__.remove("row_stack")
from nbquant.cuda._compiler import Program, compile_ptx
program = Program(lambda n: None, (tuple, int), np.dtype("int64"), (tuple,))
print(".entry" in compile_ptx(program, (9, 0)), hasattr(np, "row_stack"))
"""
    assert output_of(code) == "True False\n"


@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.filterwarnings("error:.* has no matrix products")
def test_torch_does_the_algebra_of_error_feedback(library):
    w, x, scheme = normal((3, 140), "f8"), normal((200, 140), "f8", 1), nq.Scheme("int4", axis=0)
    stats = nq.InputObserver(hessian=True).update(library.put(x))
    codes = nq.quantize_dynamic(library.put(w), scheme, hessian=stats).codes
    expected = nq.quantize_dynamic(w, scheme, hessian=nq.InputObserver(hessian=True).update(x))
    assert_same(library.get(codes), expected.codes)
