"""Every way of sharing an array out among threads gives the CPU's bits."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbquant as nq
from nbquant._backend.device import ROUTINES
from nbquant.cuda import _launches
from tests.support import assert_same, normal, permuted, strided

GRIDS = {
    "one element": ((), {}),
    "tensor with a tail": ((4099,), {}),
    "tensor in pieces": ((70_001,), {}),
    "short rows": ((70, 8), {"axis": 0}),
    "rows for a warp": ((19, 512), {"axis": 0}),
    "rows for several warps": ((5, 2048), {"axis": 0}),
    "odd rows": ((7, 333), {"axis": 0}),
    "rows too long to hold": ((2, 30_001), {"axis": 0}),
    "tiny odd rows": ((301, 3), {"axis": 0}),
    "columns": ((300, 72), {"axis": 1}),
    "columns in pieces": ((2100, 16), {"axis": 1}),
    "odd columns": ((1500, 3), {"axis": 1}),
    "middle axis": ((5, 6, 7, 20), {"axis": 1}),
    "odd middle axis": ((3, 4, 131), {"axis": 1}),
    "groups": ((9, 160), {"block": 32}),
    "short last group": ((9, 168), {"block": 32}),
    "groups down": ((70, 48), {"block": 32, "axis": 0}),
    "single elements": ((13, 24), {"block": 1}),
    "tiles": ((70, 200), {"block": (32, 128)}),
    "boxes": ((5, 7, 24), {"block": (2, 3, 8)}),
}


def shifted(x, items):
    """The same values, starting that many items past a multiple of 16 bytes."""
    memory = np.empty(x.size + 32, x.dtype)
    start = -memory.ctypes.data % 16 // x.itemsize + items
    memory[start : start + x.size] = x.ravel()
    return memory[start : start + x.size].reshape(x.shape)


def check_against_cpu(device, x, **granularity):
    # Stochastic rounding also checks each element's index.
    scheme, on_device = nq.Scheme("uint8", rounding="stochastic", **granularity), device.put(x)
    extremes = zip(nq.minmax(on_device, **granularity), nq.minmax(x, **granularity), strict=True)
    for actual, expected in extremes:
        assert_same(device.get(actual), expected)
    codes, qp = nq.quantize_dynamic(x, scheme, seed=1)
    assert_same(device.get(nq.quantize(on_device, qp, seed=1)), codes)
    actual = nq.quantize_dynamic(on_device, scheme, seed=1)
    assert_same(device.get(actual.codes), codes)
    assert actual.qparams == qp


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("grid", GRIDS)
def test_each_kind_of_grid(device, grid, dtype):
    shape, granularity = GRIDS[grid]
    check_against_cpu(device, shifted(normal(shape, dtype), 0), **granularity)


@pytest.mark.parametrize("grid", GRIDS)
def test_unaligned_input(device, grid):
    shape, granularity = GRIDS[grid]
    check_against_cpu(device, shifted(normal(shape), 3), **granularity)


@pytest.mark.parametrize("grid", ["tensor in pieces", "odd rows", "columns", "tiles", "boxes"])
def test_64_bit_indices(device, monkeypatch, grid):
    monkeypatch.setattr(_launches, "index_dtype", lambda grid: np.dtype(np.int64))
    shape, granularity = GRIDS[grid]
    ROUTINES.clear()
    check_against_cpu(device, normal(shape), **granularity)
    ROUTINES.clear()


@settings(max_examples=40)
@given(st.data())
def test_any_shape_block_and_memory_order(device, data):
    lengths = st.sampled_from([1, 2, 3, 4, 8, 12, 33, 68])
    shape = data.draw(st.lists(lengths, min_size=1, max_size=3).filter(lambda s: np.prod(s) < 2e4))
    block = tuple(data.draw(st.none() | lengths) for _ in shape)
    order = data.draw(st.permutations(range(len(shape))))
    check_against_cpu(device, permuted(normal(shape), order), block=block)


@pytest.mark.parametrize("scheme", [nq.Scheme("int4"), nq.Scheme("int4", axis=0)], ids=str)
@pytest.mark.parametrize("shift", range(4))
def test_heads_and_tails_leave_their_neighbours_alone(device, scheme, shift):
    x = normal((3, 71))
    memory = device.put(shifted(np.full(x.size + 8, 99, np.float32), 0))
    place = slice(4 + shift, 4 + shift + x.size)
    interface = memory.__cuda_array_interface__
    interface.update(shape=x.shape, data=(interface["data"][0] + 4 * place.start, False))
    out = types.SimpleNamespace(shape=x.shape, __cuda_array_interface__=interface)
    for source in (device.put(x), out):
        nq.fake_quantize_dynamic(source, scheme, out=out)
        x = nq.fake_quantize_dynamic(x, scheme)
        expected = np.full(x.size + 8, 99, np.float32)
        expected[place] = x.ravel()
        assert_same(device.get(memory), expected)


@pytest.mark.parametrize("step", [2, -3])
def test_strided_input_and_out(device, step):
    x, qp = normal((5, 6, 7)), nq.QParams("int8", 0.1)
    out = device.put(strided(np.zeros(x.shape, np.int8), -step))
    nq.quantize(device.put(strided(x, step)), qp, out=out)
    assert_same(device.get(out), nq.quantize(x, qp))


@pytest.mark.parametrize("grid", ["tensor in pieces", "odd rows", "columns in pieces", "tiles"])
def test_sums_of_whole_numbers_are_exact(device, grid):
    shape, granularity = GRIDS[grid]
    x, dy = (normal(shape, seed=seed).round() * 3 for seed in (0, 1))
    scale = np.full(nq.minmax(x, **granularity)[0].shape, 2.0)
    qp = nq.QParams("int2", scale, **granularity)
    actual = nq.learnable_backward(device.put(dy), device.put(x), qp)
    for result, expected in zip(actual, nq.learnable_backward(dy, x, qp), strict=True):
        np.testing.assert_array_equal(device.get(result), expected)


@pytest.mark.parametrize(
    ("shape", "axis", "bins"),
    [
        pytest.param((9000,), None, 16, id="in pieces"),
        pytest.param((3, 5000), 0, 2048, id="a CTA for each row"),
        pytest.param((5000,), None, 8192, id="too many bins for shared memory"),
        pytest.param((40, 12), 1, 16, id="across"),
    ],
)
def test_histograms(device, shape, axis, bins):
    ours, cpu = (nq.HistogramObserver(nq.Scheme("int8", axis=axis), bins) for _ in range(2))
    for x in (normal(shape), 3 * normal(shape, seed=1)):
        ours.update(device.put(x))
        assert_same(ours.histogram, cpu.update(x).histogram)


def test_a_bin_carries_beyond_32_bits(device):
    x = np.zeros(70_000, np.float32)
    x[0] = 1
    observer = nq.HistogramObserver(nq.Scheme("int8"), 4096).update(device.put(x))
    assert observer.histogram[[0, -1]].tolist() == [69_999, 1]


@pytest.fixture
def tiny_gpu(monkeypatch):
    monkeypatch.setattr(_launches, "_ENOUGH_CTAS", 2)
    ROUTINES.clear()
    yield
    ROUTINES.clear()


def test_a_few_ctas_loop_over_all_the_work(device, tiny_gpu):
    x = normal((9, 2176))
    check_against_cpu(device, strided(x), axis=0)
    observer = nq.HistogramObserver(nq.Scheme("int8", axis=0), 16)
    expected = observer.update(x).histogram
    assert_same(observer.reset().update(device.put(x)).histogram, expected)
    for layout in ("rowwise4", "q8_0"):
        data = nq.encode(device.put(x), layout)
        assert_same(device.get(data), nq.encode(x, layout))
        assert_same(device.get(nq.decode(data, layout)), nq.decode(device.get(data), layout))
        bags = range(8), range(8)
        expected = nq.embedding_bag(device.get(data), layout, *bags)
        assert_same(device.get(nq.embedding_bag(data, layout, *bags)), expected)


@pytest.mark.parametrize("block", [4, 64, 2048])
def test_hadamard(device, block):
    x = normal((3, 2048))
    assert_same(
        device.get(nq.hadamard(device.put(x), block, seed=1)), nq.hadamard(x, block, seed=1)
    )


@pytest.mark.filterwarnings("ignore:.* has no matrix products")
def test_calibration(device):
    """Numba's arrays have their products computed on the host, so even the codes are the CPU's."""
    w, x, scheme = normal((3, 160)), normal((200, 160), seed=1), nq.Scheme("int4", block=48)
    stats = nq.InputObserver(hessian=True).update(device.put(x))
    np.testing.assert_allclose(device.get(stats.importance), (x**2).mean(0), rtol=1e-5)
    hessian = device.get(stats.hessian)
    codes, qp = nq.quantize_dynamic(device.put(w), scheme, hessian=stats.hessian)
    expected = nq.quantize_dynamic(w, scheme, hessian=hessian)
    assert qp == expected.qparams
    assert_same(device.get(codes), expected.codes)
    data = nq.encode(device.put(w), "q4_0", hessian=stats.hessian)
    assert_same(device.get(data), nq.encode(w, "q4_0", hessian=hessian))
