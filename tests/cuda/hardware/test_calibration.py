"""Hessians and error feedback, with each library's own products and factorization."""

import numpy as np
import pytest

import nbquant as nq
from tests.calibrating.oracle import hessian_of, inputs, output_error
from tests.support import normal

pytestmark = pytest.mark.filterwarnings("error:.* has no matrix products")

X, W = inputs(4000, 1280).astype(np.float32), normal((1027, 1280))
H = hessian_of(X.astype(np.float64))
WAYS = {
    "groups": lambda w, h: nq.fake_quantize_dynamic(w, nq.Scheme("int4", block=128), hessian=h),
    "NVFP4": lambda w, h: nq.fake_quantize_dynamic(w, nq.NVFP4, hessian=h),
    "q4_k": lambda w, h: nq.decode(nq.encode(w, "q4_k", hessian=h), "q4_k"),
}


@pytest.fixture(params=["torch", "cupy", "jax"])
def put_and_get(request):
    module = request.getfixturevalue(request.param)
    if request.param == "torch":
        return lambda host: module.tensor(host, device="cuda"), lambda x: x.cpu().numpy()
    if request.param == "cupy":
        return module.asarray, module.asnumpy
    return module.numpy.asarray, np.asarray


def test_the_hessian_stays_with_its_library(put_and_get):
    put, get = put_and_get
    with pytest.warns(RuntimeWarning, match="skipped 1 rows"):
        stats = nq.InputObserver(hessian=True).update(put(np.vstack([X[:99], X[:1] * np.nan])))
    hessian, roots = stats.update(x := put(X[99:])).hessian, np.sqrt(np.diag(H))
    assert type(hessian) is type(x)
    np.testing.assert_allclose((get(hessian) - H) / roots / roots[:, None], 0, atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_feedback_is_as_good_as_on_the_cpu(put_and_get, way):
    (put, get), hessian = put_and_get, H.astype(np.float32)
    values = WAYS[way](w := put(W), put(hessian))
    assert type(values) is type(w)
    ours, cpu = (output_error(W, v, H).sum() for v in (get(values), WAYS[way](W, hessian)))
    assert ours == pytest.approx(cpu, rel=0.01)


def test_an_indefinite_hessian_is_refused(put_and_get):
    put, _ = put_and_get
    with pytest.raises(ValueError, match="semi-definite"):
        WAYS["groups"](put(W), put(2 * np.eye(1280, dtype=np.float32) - 1))
