"""A call's work is prepared once. No later call may get what was prepared for another."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nbquant as nq
from nbquant._arithmetic.histogram import Add
from nbquant._backend import device as devices
from nbquant._backend.job import Job
from nbquant.cpu._device import HOST
from tests import oracle
from tests.support import assert_same

X = np.random.default_rng(0).standard_normal((12, 12), np.float32)
#: Each has the shape of the others, and most have their size in bytes.
INPUTS = [X, X.T, X[::-1], np.tile(X, 2)[:, ::2], X.astype(np.float16), X.astype(bfloat16)]
SCALES = np.linspace(0.01, 0.1, 12)
QPARAMS = [
    nq.QParams("int8", 0.05),
    nq.QParams("int8", 0.03, 7),
    nq.QParams("int8", 0.03, 7.5),
    nq.QParams(nq.Int.between(-5, 9), 0.1),
    nq.QParams(nq.Int.between(-9, 5), 0.1),
    nq.QParams("int8", SCALES, axis=0),
    nq.QParams("int8", SCALES, axis=1),
    nq.QParams.from_stored("int8", np.float32(0.5), tensor_scale=0.1),
    nq.QParams(nq.Codebook([-1, 0, 0.5, 2]), 0.7),
    nq.QParams(nq.Codebook([-2, -1, 0, 1]), 0.7),
]


def test_calls_that_differ_in_one_thing_take_turns(device):
    calls = [(x, qp) for x in INPUTS for qp in QPARAMS[:2]] + [(X, qp) for qp in QPARAMS] * 2
    random.Random(0).shuffle(calls)
    for x, qp in calls:
        assert_same(device.get(nq.fake_quantize(device.put(x), qp)), oracle.fake_quantize(x, qp))


@pytest.mark.parametrize("dtypes", [(np.float16, bfloat16), (bfloat16, np.float16)])
def test_results_and_gradients_of_one_size_keep_their_dtypes(dtypes):
    qp = QPARAMS[0]
    levels, inside = oracle.rounded(X, qp)
    codes = levels.astype(np.int8)
    for dtype in dtypes:
        expected = oracle.values_of(levels, qp, dtype)
        assert_same(nq.dequantize(codes, qp, dtype), expected)
        assert_same(nq.dequantize(codes, qp, out=np.empty(X.shape, dtype)), expected)
        dy = X.astype(dtype)
        assert_same(nq.fake_quantize_backward(dy, X, qp), np.where(inside, dy, dtype(0)))


def test_each_call_has_its_own_seed():
    qp = nq.QParams("int8", 0.05, rounding="stochastic")
    first, second, again = (nq.quantize(X, qp, seed=seed) for seed in (1, 2, 1))
    assert_same(first, again)
    assert (first != second).any()


def test_a_call_that_was_prepared_still_checks_its_arguments():
    qp = nq.QParams("int8", SCALES, axis=0)
    nq.quantize(X, qp, out=np.empty(X.shape, np.int8))
    for _ in range(2):
        with pytest.raises(ValueError, match="scale must have shape"):
            nq.quantize(X, qp[1:])
        with pytest.raises(ValueError, match="out must have shape"):
            nq.quantize(X, qp, out=np.empty((12, 11), np.int8))
        with pytest.raises(TypeError, match="seed must be an integer"):
            nq.quantize(X, qp, seed=1.5)


def test_equal_schemes_and_new_qparams_prepare_nothing_new():
    def work(scale):
        nq.quantize(X, nq.QParams("uint8", scale, 3))
        nq.dequantize(*nq.quantize_dynamic(X * scale, nq.Scheme("int4", block=4)))
        nq.MovingAverageObserver(nq.Scheme("int8")).update(X * scale).qparams()

    devices.ROUTINES.clear()
    work(0.5)
    before = dict(devices.ROUTINES)
    work(0.25)
    assert before
    assert before == devices.ROUTINES


def test_bags_of_about_as_many_indices_share_a_routine(device):
    table, rng = nq.encode(X, "rowwise8"), np.random.default_rng(0)
    rows, routines = nq.decode(table, "rowwise8"), set()
    for count in 40, 63, 32, 50:
        indices, weights = rng.integers(12, size=count), rng.random(count, np.float32)
        data, *bags, factors = map(device.put, (table, indices, np.array([0, 9]), weights))
        y = device.get(nq.embedding_bag(data, "rowwise8", *bags, weights=factors))
        expected = np.add.reduceat(rows[indices] * weights[:, None], [0, 9])
        np.testing.assert_allclose(y, expected, atol=1e-5)
        routines.add(len(devices.ROUTINES))
    assert len(routines) == 1


def test_threads_share_routines_while_shapes_never_repeat(monkeypatch):
    monkeypatch.setattr(devices, "MOST_ROUTINES", 8)
    values, threads = np.tile(X.ravel(), 3), 4

    def work(size):
        for x in values[:size], values[size : size + 100]:
            codes, qp = nq.quantize_dynamic(x, nq.Scheme("int8"))
            assert_same(codes, oracle.rounded(x, qp)[0].astype(np.int8))
            assert nq.minmax(x) == (x.min(), x.max())
        return len(devices.ROUTINES)

    devices.ROUTINES.clear()
    with ThreadPoolExecutor(threads) as pool:
        assert max(pool.map(work, range(1, 300))) < 8 + threads


def test_a_routine_keeps_no_array_alive():
    devices.ROUTINES.clear()
    x = X.T.copy().T
    codes, qp = nq.quantize_dynamic(x, nq.Scheme("int4", block=4))
    references = [weakref.ref(array) for array in (x, codes, nq.dequantize(codes, qp))]
    gc.disable()
    try:
        del x, codes, qp
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_an_operand_of_another_size_is_never_followed():
    def prepare(planner, first, second, total):
        planner.map(Job(Add(), (first, second), (total,)))

    x, room = np.ones(40, np.int64), np.zeros(40, np.int64)
    HOST.perform(prepare, (), x, x, np.zeros(40, np.int64))
    for wrong in room[:39], room.view(np.int32)[:40], None, 5:
        with pytest.raises(RuntimeError, match="other operands than it was prepared for"):
            HOST.perform(prepare, (), x, x, wrong)
    assert not room.any()


@pytest.mark.parametrize("format", ["uint8", "int4", "uint32", "float8_e4m3fn"])
@pytest.mark.parametrize("scale", [0.1, 1e-37, 2e-37, 9e36, 1e37, 1e-44])
def test_python_numbers_give_the_qparams_that_arrays_do(format, scale):
    for zero in 0, 5:
        plain = nq.QParams(format, scale, zero)
        arrays = nq.QParams(format, np.array(scale), np.array(zero))
        assert plain == arrays
        assert_same(plain.zero_point, arrays.zero_point)
