"""`InputObserver`, and the libraries whose products it and error feedback use."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nbquant as nq
from nbquant._interop import algebra
from nbquant._observers import moments
from tests.calibrating.oracle import hessian_of, inputs, output_error
from tests.support import assert_same, normal

X = inputs(120, 21).astype("f4")


def assert_has_seen(stats, x, get=np.asarray):
    expected = hessian_of(x.astype("f8"))
    roots = np.sqrt(np.diag(expected))
    assert stats.count == len(x)
    np.testing.assert_allclose(get(stats.importance), np.diag(expected), rtol=1e-6)
    np.testing.assert_allclose(
        (get(stats.hessian) - expected) / roots / roots[:, None], 0, atol=2e-6
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_batches_of_any_shape_add_up(device, dtype, monkeypatch):
    monkeypatch.setattr(moments, "_ROWS_AT_ONCE", 50)
    x, stats = X.astype(dtype), nq.InputObserver(hessian=True)
    for batch in (x[0], x[1:1], np.asfortranarray(x[1:12]), x[12:].reshape(4, -1, 21)):
        stats.update(device.put(batch))
    assert_has_seen(stats, x, device.get)
    assert device.get(stats.hessian).dtype == ("f8" if dtype == "float64" else "f4")


@pytest.mark.parametrize("factor", [1e17, 1e-18])
def test_sums_do_not_leave_the_range_that_their_means_are_in(factor):
    x = np.tile(X, (30, 1)) * np.float32(factor)
    assert_has_seen(nq.InputObserver(hessian=True).update(x), x)


def test_rows_that_are_not_finite_are_skipped(device):
    x = X.copy()
    x[3, 4], x[50, 0] = np.nan, -np.inf
    with pytest.warns(RuntimeWarning, match="skipped 2 rows"):
        stats = nq.InputObserver(hessian=True).update(device.put(x))
    assert stats.nonfinite == 2
    assert_has_seen(stats, np.delete(X, [3, 50], 0), device.get)


def test_merging_changes_neither_part(device):
    first, second = nq.InputObserver(True).update(X[:30]), nq.InputObserver(True)
    second.update(device.put(X[30:]))
    for merged in (first.merge(second), second.merge(first).merge(nq.InputObserver(True))):
        assert_has_seen(merged, X, device.get)
        merged.update(X)
    assert_has_seen(first, X[:30])


def test_threads_share_an_observer():
    stats = nq.InputObserver(hessian=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stats.update, X))
    assert_has_seen(stats, X)


@pytest.mark.parametrize("has_hessian", [False, True])
def test_copies_and_files(tmp_path, has_hessian):
    stats, path = nq.InputObserver(has_hessian).update(X[:40]), tmp_path / "stats.safetensors"
    nq.save(path, {"seen": stats, "new": nq.InputObserver(has_hessian)})
    loaded = nq.load(path)
    assert (repr(loaded["new"]), loaded["new"].count) == (
        f"InputObserver(hessian={has_hessian})",
        0,
    )
    from_state = nq.InputObserver(has_hessian).load_state_dict(stats.state_dict())
    others = loaded["seen"], from_state, copy.copy(stats), pickle.loads(pickle.dumps(stats))
    stats.update(X[40:])
    for other in others:
        other.update(X[40:])
        assert_same(other.importance, stats.importance)
        if has_hessian:
            assert_same(other.hessian, stats.hessian)


def test_a_version_3_file_still_opens():
    loaded = nq.load(Path(__file__).parents[1] / "data" / "saved_version_3.safetensors")
    stats = loaded["inputs"]
    assert (stats.count, stats.nonfinite, stats.hessian.tolist()) == (2, 1, [[5, 1], [1, 2]])


def test_refusals_leave_it_as_it_was():
    stats = nq.InputObserver(hessian=True).update(X)
    state = stats.state_dict()
    for call, error, message in (
        (lambda: stats.update(X[:, :5]), ValueError, "x must have 21 features as before, not 5"),
        (lambda: stats.update(1.0), ValueError, "at least one axis"),
        (lambda: stats.update(X.astype(int)), TypeError, "x must be an array of"),
        (lambda: stats.update(X.astype("f8") * 1e200), ValueError, "overflow"),
        (lambda: stats.merge(nq.InputObserver()), ValueError, "set up like"),
        (lambda: stats.merge(X), TypeError, "must be a InputObserver"),
        (lambda: stats.load_state_dict({"count": 1}), ValueError, "must have the keys"),
        (lambda: stats.load_state_dict(state | {"count": -1}), ValueError, "0 or more"),
        (lambda: stats.load_state_dict(state | {"products": X}), ValueError, r"shape \(21, 21\)"),
        (lambda: nq.InputObserver().importance, ValueError, "must see data first"),
        (lambda: nq.InputObserver().update(X).hessian, ValueError, "hessian=True"),
        (lambda: nq.InputObserver(1), TypeError, "True or False"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert_has_seen(stats, X)


def test_dask_chunks_may_cut_rows():
    dask = pytest.importorskip("dask.array")
    x = np.vstack([X, np.full((8, 21), np.nan, "f4")]).reshape(8, 16, 21)
    with pytest.warns(RuntimeWarning, match="skipped 8 rows") as caught:
        stats = nq.InputObserver(hessian=True).update(dask.from_array(x, (3, 5, 8)))
    assert len(caught) == 1
    assert_has_seen(stats, X)
    assert pickle.loads(pickle.dumps(stats._moments)).count == len(X)
    with pytest.raises(TypeError, match="must be in memory"):
        nq.quantize(dask.from_array(X), nq.QParams("int8", 0.1), hessian=stats)


def _check_library(put, kind):
    x, w = inputs(900, 530).astype("f4"), normal((8, 530))
    with pytest.warns(RuntimeWarning, match="skipped 1 rows"):
        stats = nq.InputObserver(hessian=True).update(put(np.vstack([x, x[:1] * np.nan])))
    assert_has_seen(stats, x)
    scheme, hessian = nq.Scheme("int4", block=64), hessian_of(x.astype("f8"))
    values = nq.fake_quantize_dynamic(put(w), scheme, hessian=stats.hessian)
    assert {type(stats.hessian), type(stats.importance), type(values)} == {kind}
    expected = nq.fake_quantize_dynamic(w, scheme, hessian=hessian)
    ours, theirs = (output_error(w, np.asarray(v), hessian).sum() for v in (values, expected))
    assert ours == pytest.approx(theirs, rel=0.05)
    with pytest.raises(ValueError, match="semi-definite"):
        nq.quantize_dynamic(put(w), scheme, hessian=put(2 * np.eye(530, dtype="f4") - 1))


def test_torch_multiplies_its_own_tensors_whatever_its_mode():
    torch = pytest.importorskip("torch")
    with torch.autocast("cpu"):
        _check_library(lambda a: torch.from_numpy(a).requires_grad_(), torch.Tensor)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_jax(monkeypatch, as_on_a_gpu):
    jnp = pytest.importorskip("jax.numpy")
    if as_on_a_gpu:
        host = algebra.Algebra

        def own(device):
            is_jax = isinstance(device.export(np.zeros(0, "f4")), jnp.ndarray)
            return algebra._Jax(device, jnp, np.dtype("f4")) if is_jax else host(device)

        monkeypatch.setattr(algebra, "Algebra", own)
    _check_library(jnp.asarray, type(jnp.zeros(1)))
