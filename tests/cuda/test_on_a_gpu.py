"""The real libraries, which only `--device=cuda` can test."""

import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same, normal

X, SCHEME = normal((300, 1000)), nq.Scheme("int8", axis=0)


def check(x, to_host):
    codes, qp = nq.quantize_dynamic(x, SCHEME)
    expected = nq.quantize_dynamic(X, SCHEME)
    for result, reference in ((codes, expected.codes), (qp.scale, expected.qparams.scale)):
        assert type(result) is type(x)
        assert_same(to_host(result), reference)


def test_torch_on_a_busy_side_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    source = torch.from_numpy(X).cuda()
    check(source, lambda tensor: tensor.cpu().numpy())
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would read the copy before it is made.
        torch.cuda._sleep(1 << 28)
        check(source.clone(), lambda tensor: tensor.cpu().numpy())


def test_cupy_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        check(cupy.asarray(X), cupy.asnumpy)


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    check(jax.numpy.asarray(X), np.asarray)


def test_numba_on_a_stream():
    from numba import cuda

    def to_host(array):
        array.stream.synchronize()
        return array.bind(0).copy_to_host()

    check(cuda.to_device(X, cuda.stream()), to_host)
