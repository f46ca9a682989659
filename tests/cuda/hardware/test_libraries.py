"""The arrays, streams and allocators of the real libraries."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same, from_torch, normal, to_torch

X, SCHEME = normal((300, 1000)), nq.Scheme("int8", axis=0)


def check(x, to_host, host=X):
    codes, qp = nq.quantize_dynamic(x, SCHEME)
    expected = nq.quantize_dynamic(host, SCHEME)
    pairs = [
        (codes, expected.codes),
        (qp.scale, expected.qparams.scale),
        (nq.dequantize(codes, qp), nq.dequantize(*expected)),
        (nq.minmax(x)[1], nq.minmax(host)[1]),
        (nq.encode(x, "rowwise4"), nq.encode(host, "rowwise4")),
    ]
    for result, reference in pairs:
        assert type(result) is type(x)
        assert_same(to_host(result), reference)


def fetch(tensor):
    return from_torch(tensor.cpu())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_torch_views(torch, dtype):
    host = X.astype(dtype)
    x = to_torch(host).cuda()
    for view in (lambda a: a, lambda a: a.T, lambda a: a[1:, 3:], lambda a: a[::2]):
        check(view(x), fetch, view(host))


def test_torch_on_a_busy_side_stream(torch):
    source = torch.from_numpy(X).cuda()
    check(source, fetch)
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would read the copy before it is made.
        torch.cuda._sleep(1 << 28)
        check(source.clone(), fetch)


def test_scales_outlive_their_qparams_on_another_stream(torch):
    x = torch.from_numpy(X).cuda()
    codes, qp = nq.quantize_dynamic(x, SCHEME)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        nq.quantize(x, qp)
        torch.cuda._sleep(1 << 29)
        again = nq.quantize(x, qp)
    del qp
    reused = [torch.ones(len(X), device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert torch.equal(again, codes)
    assert all((ones == 1).all() for ones in reused)


def test_torch_scales_are_written_before_another_stream_reads_them(torch):
    x, expected = torch.from_numpy(X).cuda(), nq.quantize_dynamic(X, SCHEME).codes
    nq.quantize(-x, nq.choose_qparams(-3 * x, SCHEME))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        qp = nq.choose_qparams(x, SCHEME)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(fetch(nq.quantize(x, qp)), expected)


def test_torch_float8_codes_have_its_dtype(torch):
    x = torch.from_numpy(X).cuda()
    codes = nq.quantize(x, nq.QParams("float8_e4m3fn", 1))
    assert codes.dtype == torch.float8_e4m3fn
    assert torch.equal(codes.view(torch.uint8), x.to(codes.dtype).view(torch.uint8))


def test_torch_gets_its_memory_back_at_once(torch):
    x = torch.from_numpy(X).cuda()
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        nq.quantize_dynamic(x, SCHEME)
        nq.minmax(x)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_a_cuda_graph_replays_on_new_values(torch):
    x, qp = torch.zeros(X.shape, device="cuda"), nq.choose_qparams(X, SCHEME)

    def work(x):
        return nq.fake_quantize(x, qp), nq.fake_quantize_dynamic(x, SCHEME), *nq.minmax(x)

    work(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work(x)
    for host in (X, -2 * X):
        x.copy_(torch.from_numpy(host))
        graph.replay()
        for result, expected in zip(results, work(host), strict=True):
            assert_same(fetch(result), expected)


def test_threads_on_their_own_streams(torch):
    def work(seed):
        host = normal(X.shape, seed=seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.from_numpy(host).cuda()
            results = [nq.minmax(x)[0] for _ in range(50)]
            return {fetch(result).item() for result in results}, {host.min()}

    with ThreadPoolExecutor(4) as pool:
        for actual, expected in pool.map(work, range(8)):
            assert actual == expected


def test_cupy_on_a_side_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)
        check(x, cupy.asnumpy)
        check(x[::-1, 1:].T, cupy.asnumpy, X[::-1, 1:].T)


def test_cupy_scales_outlive_their_stream(cupy):
    x = cupy.asarray(X)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        qp = nq.choose_qparams(x, SCHEME)
    gc.collect()
    assert_same(cupy.asnumpy(nq.quantize(x, qp)), nq.quantize_dynamic(X, SCHEME).codes)


def test_qparams_cross_from_torch_to_cupy(torch, cupy):
    qp = nq.choose_qparams(torch.from_numpy(X).cuda(), SCHEME)
    codes = nq.quantize(cupy.asarray(X), qp)
    assert_same(cupy.asnumpy(codes), nq.quantize_dynamic(X, SCHEME).codes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(jax, dtype):
    check(jax.numpy.asarray(X.astype(dtype)), np.asarray, X.astype(dtype))


def test_a_jax_result_is_not_reused_while_xla_has_yet_to_read_it(jax):
    x, square, qp = jax.numpy.asarray(X), jax.numpy.eye(4096), nq.QParams("int8", 0.1)
    negated = (-x).block_until_ready()

    @jax.jit
    def read_late(y):
        return y * jax.numpy.linalg.matrix_power(square + 0 * y[0, 0], 255)[0, 0]

    for _ in range(3):
        late = read_late(nq.fake_quantize(x, qp))
        others = [nq.fake_quantize(negated, qp) for _ in range(4)]
        assert_same(late, nq.fake_quantize(X, qp))
        assert_same(others[0], nq.fake_quantize(-X, qp))


def test_jax_gradients_with_and_without_jit(jax):
    from nbquant.jax import fake_quantize

    x, qp = jax.numpy.asarray(X), nq.QParams("int4", 0.1)
    gradient = jax.grad(lambda x: fake_quantize(x, qp).sum())
    for function in (gradient, jax.jit(gradient)):
        assert_same(function(x), nq.gradient_mask(X, qp).astype(np.float32))


def test_numba_on_a_stream():
    from numba import cuda

    def to_host(array):
        array.stream.synchronize()
        return array.bind(0).copy_to_host()

    check(cuda.to_device(X, cuda.stream()), to_host)
