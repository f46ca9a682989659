"""The families of `nbquant.nn`: each way to multiply, each output stage, and the rest."""

from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import nbquant as nq
from nbquant import nn
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from nbquant.nn._output import REQUANTIZATIONS
from nbquant.nn._static import Orders, StaticConvolution
from nbquant.nn._window import Sliding
from tests.nn import oracle
from tests.nn.oracle import centered, random_quantized
from tests.nn.test_activations import codes_of, values
from tests.nn.test_float import exact, uniform
from tests.targets.table import family

OUT = nq.QParams("uint8", 0.03, 101)


@family(path=TARGET.dot_products, groups=[1, 37])
def products(path, groups):
    rng, depth = np.random.default_rng(0), 37 // groups
    images = [random_quantized(rng, (2, 37, 7, 9), dtype) for dtype in ("uint8", "int8")]
    w = random_quantized(rng, (37 if groups > 1 else 61, depth, 3, 2), axis=0)
    with mock.patch.object(_tiles, "fastest_path", return_value=path):
        layer = nn.QConv2d(w, padding=1, groups=groups)
    sums = [layer.accumulate(x) for x in images]
    yield
    for x, total in zip(images, sums, strict=True):
        assert_array_equal(total, oracle.conv2d(centered(x), centered(w), groups, padding=1))


def _linear():
    rng = np.random.default_rng(0)
    x, w = random_quantized(rng, (40, 9)), random_quantized(rng, (19, 9), "int8", 0, symmetric=True)
    return x, w, rng.standard_normal(19, np.float32), centered(x) @ centered(w).T


@family(name=REQUANTIZATIONS)
def requantization(name):
    x, w, bias, sums = _linear()
    result = nn.QLinear(w, bias, requantization=name)(x, OUT)
    yield
    expected = oracle.requantized(sums, x.qparams.scale, w.qparams.scale, bias, OUT, name)
    assert_array_equal(result.codes, expected, strict=True)


@family()
def float_output():
    x, w, bias, sums = _linear()
    y = nn.QLinear(w, bias)(x)
    yield
    assert_array_equal(y, np.float32(sums) * (x.qparams.scale * w.qparams.scale) + bias)


@family()
def activations():
    rng = np.random.default_rng(0)
    a, b = random_quantized(rng, (5, 77)), random_quantized(rng, (5, 77), "int8")
    total, positive = nn.qadd(a, b, OUT), nn.qrelu(b)
    yield
    assert_array_equal(total.codes, codes_of((values(a) + values(b)) / OUT.scale, OUT))
    assert_array_equal(values(positive), np.maximum(values(b), 0))


@family()
def pooling():
    rng = np.random.default_rng(0)
    images = [random_quantized(rng, (2, channels, 6, 9)) for channels in (3, 70)]
    results = [(nn.qmax_pool2d(x, 3).codes, nn.qavg_pool2d(x, 3).codes) for x in images]
    yield
    for x, (largest, mean) in zip(images, results, strict=True):
        assert_array_equal(largest, oracle.windows(x.codes, (3, 3), 3).max((4, 5)))
        steps = oracle.windows(centered(x), (3, 3), 3).mean((4, 5))
        assert_array_equal(mean, codes_of(steps, x.qparams))


@family(path=TARGET.dot_products, format=["uint7", "uint8"])
def largest_static_products(path, format):
    qp, codes = nq.QParams(format, 1.0), np.int8([-128, 127]).repeat(37).reshape(2, 37, 1, 1)
    weight, point = nq.Quantized(codes, nq.QParams("int8", 1.0)), Sliding.checked((1, 1), 1, 0, 1)
    with mock.patch.object(_tiles, "fastest_path", return_value=path):
        layer = StaticConvolution(weight, None, qp, 1, point)
    x, y = np.full((1, 37, 1, 1), 999, np.float32), np.empty(2, np.float32)
    layer.routine(x.shape, x.dtype, Orders(True, True))(x.ctypes.data, y.ctypes.data)
    yield
    assert y.tolist() == [37 * qp.format.max * code for code in (-128, 127)]


@family(path=TARGET.dot_products, dtype=["uint8", "int8"])
def rectified_inputs(path, dtype):
    """The first image has large codes throughout, and the second a few."""
    rng, qp = np.random.default_rng(0), nq.QParams(dtype, 1.0, np.iinfo(dtype).min + 2)
    steps = rng.integers(0, 256, (2, 38, 13, 9))
    steps[1] >>= rng.random(steps[1].shape) < 0.9
    floats, w = np.float32(steps - 2), random_quantized(rng, (42, 19, 3, 3), axis=0)
    with mock.patch.object(_tiles, "fastest_path", return_value=path):
        layer = StaticConvolution(w, None, qp, 2, Sliding.checked((3, 3), 1, 1, 1))
    y = np.empty((2, 42, 13, 9), np.float32)
    layer.routine(floats.shape, floats.dtype, Orders(False, False))(
        floats.ctypes.data, y.ctypes.data
    )
    yield
    sums = np.float32(oracle.conv2d(steps - 2, centered(w), 2, padding=1))
    assert_array_equal(y, sums * w.qparams.scale[:, None, None])


@family()
def pooled_convolution():
    rng, qp = np.random.default_rng(0), nq.QParams("uint8", 0.25, 3)
    x, w = (
        random_quantized(rng, (2, 3, 8, 10))._replace(qparams=qp),
        random_quantized(rng, (70, 3, 3, 3)),
    )
    windows = Sliding.checked((3, 3), 1, 0, 1), Sliding.checked((2, 2), 2, 0, 1)
    floats, y = np.float32(values(x)), np.empty((2, 3, 4, 70), np.float32)
    run = StaticConvolution(w, None, qp, 1, *windows).routine(
        floats.shape, floats.dtype, Orders(False, True)
    )
    run(floats.ctypes.data, y.ctypes.data)
    yield
    sums = np.float32(oracle.conv2d(centered(x), centered(w), 1)) * (qp.scale * w.qparams.scale)
    assert_array_equal(y.transpose(0, 3, 1, 2), oracle.windows(sums, (2, 2), 2).max((4, 5)))


FLOAT_CONVOLUTIONS = {
    "direct": {},
    "every_other": {"stride": 2},
    "sparse": {"stride": 3},
    "winograd": {"algorithm": "winograd"},
    "planes": {"groups": 19},
    "pixels": {"groups": 19, "layout": "NHWC"},
}


@family(name=FLOAT_CONVOLUTIONS)
def float_convolution(name):
    rng, options = np.random.default_rng(0), FLOAT_CONVOLUTIONS[name]
    shared = {"padding": 1, "stride": options.get("stride", 1), "groups": options.get("groups", 1)}
    x, w = uniform(rng, 2, 19, 9, 21), uniform(rng, 19, 19 // shared["groups"], 3, 3)
    axes = (0, 2, 3, 1) if "layout" in options else (0, 1, 2, 3)
    y = nn.conv2d(x.transpose(axes).copy(), w, **shared | options)
    yield
    assert_allclose(y, exact(x, w, **shared).transpose(axes), 0, 1e-5)


@family(stride=[1, 2])
def float_gradients(stride):
    rng = np.random.default_rng(0)
    x, w, step = uniform(rng, 1, 2, 5, 21), uniform(rng, 3, 2, 3, 3), uniform(rng, 1, 2, 5, 21)
    change = exact(step, w, stride=stride)
    dy = uniform(rng, *change.shape)
    dx, _, _ = nn.conv2d_backward(dy, x, w, stride=stride)
    yield
    assert_allclose(np.sum(dx * step), np.sum(change * dy), 0, 1e-5)


@family(itemsize=[1, 2, 4, 8])
def transpose(itemsize):
    x = np.random.default_rng(0).integers(0, 256, (2, 37, 5, 7)).astype(f"u{itemsize}")
    y = nn.to_nhwc(x)
    yield
    assert_array_equal(y, x.transpose(0, 2, 3, 1), strict=True)
