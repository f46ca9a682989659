"""However an array is chunked, the result is that of the array in memory."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

X = np.random.default_rng(0).normal(size=(21, 70)).astype(np.float32) * np.arange(1, 71, dtype="f4")
#: The cuts fall inside blocks, some chunks lie within one block, and one is empty.
CHUNKS = ((5, 0, 9, 7), (3, 4, 40, 23))
GRANULARITIES = [
    {},
    {"axis": 0},
    {"axis": -1},
    {"block": 16},
    {"block": 4, "axis": 0},
    {"block": (8, 32)},
    {"block": (None, 32)},
]


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def never_computed(array):
    def refuse(chunk):
        raise AssertionError("the array was computed")

    return da.from_array(array, CHUNKS).map_blocks(refuse, meta=array[:0])


def assert_computes_to(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    result = lazy.compute()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


def assert_same_state(observer, expected):
    state, expected_state = observer.state_dict(), expected.state_dict()
    assert state.keys() == expected_state.keys()
    for key, array in state.items():
        assert_array_equal(array, expected_state[key], strict=True)


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_codes_and_values(granularity, rounding):
    qp = nq.choose_qparams(X, nq.Scheme("int4", rounding=rounding, **granularity))
    codes, expected = nq.quantize(da.from_array(X, CHUNKS), qp, seed=3), nq.quantize(X, qp, seed=3)
    assert codes.chunks == CHUNKS
    assert_computes_to(codes, expected)
    assert_computes_to(nq.dequantize(codes, qp), nq.dequantize(expected, qp))


def test_stochastic_rounding_of_transposed_chunks():
    x = X.reshape(21, 7, 10)
    qp = nq.choose_qparams(X, nq.Scheme("int4", rounding="stochastic"))
    lazy = da.from_array(x, (8, 3, 4)).transpose(2, 0, 1)
    expected = nq.quantize(x.transpose(2, 0, 1).copy(), qp, seed=3)
    assert_computes_to(nq.quantize(lazy, qp, seed=3), expected)


def test_float_codes_with_a_tensor_scale():
    qp = nq.choose_qparams(X, nq.NVFP4)
    assert_computes_to(nq.quantize(da.from_array(X, CHUNKS), qp), nq.quantize(X, qp))


@pytest.mark.parametrize("x", [X, X[0, 0, ...], X[:0]], ids=["matrix", "0-d", "empty"])
def test_fake_quantize_with_its_mask(x):
    qp = nq.QParams("int4", 3.0)
    results = nq.fake_quantize(da.from_array(x, 13), qp, return_mask=True)
    for lazy, expected in zip(results, nq.fake_quantize(x, qp, return_mask=True), strict=True):
        assert_computes_to(lazy, np.asarray(expected))


def test_noise_without_a_seed_is_fixed_for_each_call():
    qp = nq.choose_qparams(X, nq.Scheme("int4", rounding="stochastic"))
    first, second = (nq.quantize(da.from_array(X, CHUNKS), qp) for _ in range(2))
    assert_array_equal(first.compute(), first.compute())
    assert not np.array_equal(*dask.compute(first, second))


@pytest.mark.parametrize("function", [nq.quantize, nq.fake_quantize, nq.gradient_mask])
def test_equal_calls_share_their_tasks(function):
    x = da.from_array(X, CHUNKS)
    first, second, other = (function(x, nq.QParams("int4", scale)) for scale in (1, 1, 2))
    assert first.name == second.name != other.name


@pytest.mark.parametrize(("layout", "width"), [("rowwise4", 69), ("q8_0", 64)])
def test_layouts(layout, width):
    data, expected = (
        nq.encode(da.from_array(X, CHUNKS)[:, :width], layout),
        nq.encode(X[:, :width], layout),
    )
    assert_computes_to(data, expected)
    assert_computes_to(
        nq.decode(data.rechunk(7), layout, width), nq.decode(expected, layout, width)
    )


def test_a_row_that_cannot_be_encoded_is_located():
    x = X.copy()
    x[16, 50] = np.inf
    with pytest.raises(ValueError, match=r"starts at index \(14, 0\), row 2 of x"):
        nq.encode(da.from_array(x, CHUNKS), "rowwise4").compute()


def test_nothing_is_computed_until_asked():
    qp = nq.QParams("int4", 1.0)
    results = [
        nq.quantize(never_computed(X), qp),
        nq.fake_quantize(never_computed(X), qp),
        nq.encode(never_computed(X), "rowwise4"),
        nq.dequantize(never_computed(X.astype(np.int8)), qp),
    ]
    for result in results:
        with pytest.raises(AssertionError, match="was computed"):
            result.compute()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, qp: nq.quantize(x, qp, out=X), TypeError, "out must be None"),
        (lambda x, qp: nq.quantize(x, qp, seed=-1), ValueError, "seed must be"),
        (lambda x, qp: nq.fake_quantize(x, "int8"), TypeError, "qp must be a QParams"),
        (lambda x, qp: nq.quantize(x.astype(int), qp), TypeError, "x must be an array of"),
        (lambda x, qp: nq.dequantize(x, qp), TypeError, "q must be an array of"),
        (lambda x, qp: nq.quantize(x[x > 0], qp), ValueError, "compute_chunk_sizes"),
        (lambda x, qp: nq.quantize(x, nq.QParams("int4", [1], axis=0)), ValueError, r"\(21,\)"),
        (lambda x, qp: nq.quantize_dynamic(x, nq.NF4), TypeError, "not a Dask array"),
        (
            lambda x, qp: nq.MinMaxObserver(nq.NF4).update(x.astype(int)),
            TypeError,
            "x must be an array of",
        ),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed(X), nq.QParams("int4", 1.0))


@pytest.mark.parametrize(
    "kind", [nq.MinMaxObserver, nq.MovingAverageObserver, nq.HistogramObserver]
)
@pytest.mark.parametrize("granularity", [{}, {"axis": 1}, {"block": (8, 32)}], ids=str)
def test_an_observer_takes_the_array_as_one_batch(kind, granularity):
    observer, expected = (kind(nq.Scheme("int4", **granularity)) for _ in range(2))
    for batch in (X, X[::-1] * 2):
        assert observer.update(da.from_array(batch, CHUNKS)) is observer
        assert_same_state(observer, expected.update(batch))


@pytest.mark.parametrize("base", [nq.MinMaxObserver, nq.HistogramObserver])
def test_an_observer_that_reads_batches_must_say_how_to_read_chunks(base):
    class Doubling(base):
        def _after_batch(self, before, after, source, grid):
            state = super()._after_batch(before, after, source, grid)
            return state._replace(max=np.asarray(2 * state.max))

    with pytest.raises(TypeError, match="not a Dask array: Doubling"):
        Doubling(nq.Scheme("int4")).update(never_computed(X))


def test_an_observers_hook_for_chunks_is_called():
    class Doubling(nq.MinMaxObserver):
        def _after_chunks(self, before, after, reread):
            return after._replace(max=np.asarray(2 * after.max))

    assert Doubling(nq.Scheme("int4")).update(da.from_array(X, CHUNKS)).max == 2 * X.max()


def test_an_observer_warns_once_of_skipped_values():
    x = X.astype(np.float64)
    x[:6, :4] = np.nan
    with pytest.warns(RuntimeWarning, match="skipped 24 ") as warnings:
        observer = nq.MinMaxObserver(nq.Scheme("int4")).update(da.from_array(x, CHUNKS))
    assert len(warnings) == 1
    assert (observer.min, observer.max, observer.nonfinite) == (np.nanmin(x), np.nanmax(x), 24)
    assert observer.min.dtype == np.float64


def test_a_cluster_of_worker_processes():
    scheme = nq.Scheme("int4", block=16, rounding="stochastic")
    expected = nq.HistogramObserver(scheme, bins=32).update(X)
    qp, x = nq.choose_qparams(X, scheme), da.from_array(X, CHUNKS)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
        dask.config.set(scheduler=client),
    ):
        observer = nq.MinMaxObserver(scheme).update(x)
        assert_same_state(nq.HistogramObserver(scheme, bins=32).update(x), expected)
        assert_computes_to(nq.quantize(x, observer.qparams(), seed=3), nq.quantize(X, qp, seed=3))
        assert any(client.run(lambda: "nbquant._interop.dask" in sys.modules).values())
    assert_array_equal((observer.min, observer.max), nq.minmax(X, block=16))
