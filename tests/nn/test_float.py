"""Float convolution, and the int8 chain that is checked against it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbquant as nq
from nbquant import nn
from tests.nn import oracle

#: Kernel, size and options: the range that Caffe2 tested its oneDNN operators over.
CAFFE2_GRID = [
    (kernel, size, {"stride": stride, "padding": padding, "groups": groups})
    for stride, padding, kernel, size, groups in itertools.product(
        (1, 2, 3), (0, 1, 2, 3), (3, 4, 5), (8, 9, 10), (1, 2)
    )
]


def uniform(rng, *shape, dtype=np.float32):
    return (rng.random(shape) - 0.5).astype(dtype)


def caffe2_operands(rng, kernel, size, groups, dtype=np.float32):
    batch, depth, outputs = rng.integers(1, 4, 3)
    shapes = [(batch, depth * groups, size, size), (outputs * groups, depth, kernel, kernel)]
    return [uniform(rng, *shape, dtype=dtype) for shape in (*shapes, (outputs * groups,))]


def exact(x, w, bias=None, **options):
    y = oracle.conv2d(x.astype(np.float64), w.astype(np.float64), **options)
    return y if bias is None else y + bias.astype(np.float64)[:, None, None]


def check(x, w, bias=None, algorithm="auto", tolerance=1e-5, **options):
    expected = exact(x, w, bias, **options)
    y = nn.conv2d(x, w, bias, algorithm=algorithm, **options)
    assert y.dtype == x.dtype
    assert_allclose(y.astype(np.float64), expected, 0, tolerance, err_msg=str(options), strict=True)
    y = nn.conv2d(nn.to_nhwc(x), w, bias, algorithm=algorithm, layout="NHWC", **options)
    assert_allclose(nn.to_nchw(y).astype(np.float64), expected, 0, tolerance, err_msg=str(options))


@pytest.mark.parametrize("with_bias", [False, True])
def test_forward(rng, with_bias):
    for kernel, size, options in CAFFE2_GRID:
        x, w, bias = caffe2_operands(rng, kernel, size, options["groups"])
        check(x, w, bias if with_bias else None, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-11)])
def test_gradients_match_finite_differences(rng, dtype, tolerance):
    for kernel, size, options in CAFFE2_GRID:
        operands = caffe2_operands(rng, kernel, size, options["groups"], dtype)
        y = exact(*operands, **options)
        dy = uniform(rng, *y.shape, dtype=dtype)
        for index, gradient in enumerate(nn.conv2d_backward(dy, *operands[:2], **options)):
            assert (gradient.shape, gradient.dtype) == (operands[index].shape, dtype)
            # The result is linear in each operand, so a step of any size gives the exact slope.
            step, moved = rng.standard_normal(gradient.shape), list(operands)
            moved[index] = moved[index] + step
            change = np.sum((exact(*moved, **options) - y) * dy)
            assert_allclose(np.sum(gradient * step), change, 0, tolerance, err_msg=str(options))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_gradients_match_torch(every_piece_size, rng, layout, groups):
    torch = pytest.importorskip("torch")
    options = {"stride": (2, 1), "padding": (3, 1), "dilation": (1, 2), "groups": groups}
    x, w = uniform(rng, 2, 6, 7, 21), uniform(rng, 6, 6 // groups, 2, 3)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, w, uniform(rng, 6))]
    y = torch.nn.functional.conv2d(*leaves, **options)
    dy = uniform(rng, *y.shape)
    y.backward(torch.tensor(dy))
    arrange = nn.to_nhwc if layout == "NHWC" else np.asarray
    gradients = nn.conv2d_backward(arrange(dy), arrange(x), w, layout=layout, **options)
    expected = [arrange(leaves[0].grad.numpy()), leaves[1].grad.numpy(), leaves[2].grad.numpy()]
    for ours, theirs in zip(gradients, expected, strict=True):
        assert_allclose(ours, theirs, 0, 2e-5, strict=True)


@pytest.mark.parametrize("groups", [1, 2, 18])
@pytest.mark.parametrize("stride", [1, (1, 2), (2, 3)])
def test_rectangles_dilation_and_uneven_padding(every_piece_size, rng, groups, stride):
    x, w, bias = uniform(rng, 2, 18, 4, 41), uniform(rng, 18, 18 // groups, 2, 3), uniform(rng, 18)
    check(x, w, bias, stride=stride, padding=((0, 4), (19, 2)), dilation=(2, 3), groups=groups)


@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_1x1_of_544_channels(rng, batch):
    check(
        uniform(rng, batch, 544, 14, 14), uniform(rng, 544, 136, 1, 1), uniform(rng, 544), groups=4
    )


def test_winograd_on_16_to_32_channels(rng):
    for padding, size in itertools.product((0, 1, 2, 3), (8, 9, 10)):
        inputs, outputs = rng.integers(16, 33, 2)
        x, w = uniform(rng, 2, inputs, size, size), uniform(rng, outputs, inputs, 3, 3)
        check(x, w, uniform(rng, outputs), "winograd", 3e-5, padding=padding)


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_winograd_on_groups_and_pieces(every_piece_size, rng, groups):
    x, w = uniform(rng, 2, 6, 5, 11), uniform(rng, 12, 6 // groups, 3, 3)
    check(x, w, uniform(rng, 12), "winograd", padding=((0, 1), (4, 2)), groups=groups)


def test_auto_picks_winograd_only_for_large_images(rng):
    w = uniform(rng, 32, 32, 3, 3)
    for size, chosen, other in ((60, "winograd", "direct"), (6, "direct", "winograd")):
        x = uniform(rng, 1, 32, size, size)
        assert_array_equal(nn.conv2d(x, w), nn.conv2d(x, w, algorithm=chosen))
        assert not np.array_equal(nn.conv2d(x, w), nn.conv2d(x, w, algorithm=other))


@pytest.mark.parametrize(("groups", "algorithm"), [(1, "direct"), (20, "direct"), (1, "winograd")])
def test_other_dtypes(rng, groups, algorithm):
    x, w = uniform(rng, 2, 20, 6, 7), uniform(rng, 20, 20 // groups, 3, 3)
    check(x.astype(np.float64), w, None, algorithm, 1e-13, groups=groups)
    options = {"algorithm": algorithm, "groups": groups}
    for dtype in (np.float16, ml_dtypes.bfloat16):
        half = x.astype(dtype)
        rounded_once = nn.conv2d(half.astype(np.float32), w, **options).astype(dtype)
        assert_array_equal(nn.conv2d(half, w, **options), rounded_once, strict=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_direct_keeps_a_nan_to_the_windows_that_hold_it(rng, groups):
    x, w = uniform(rng, 1, 2, 9, 9), uniform(rng, 2, 2 // groups, 3, 3)
    x[0, 1, 4, 8] = np.nan
    check(x, w, None, "direct", padding=1, groups=groups)


def test_empty_batch(rng):
    x, w = uniform(rng, 0, 2, 5, 5), uniform(rng, 3, 2, 3, 3)
    y = nn.conv2d(x, w)
    dx, dw, db = nn.conv2d_backward(y, x, w)
    assert (y.shape, dx.shape) == ((0, 3, 3, 3), x.shape)
    assert_array_equal(dw, np.zeros_like(w))
    assert_array_equal(db, np.zeros(3))


def caffe2_qparams(x):
    signed = x.min() < 0
    return nq.QParams("uint8", np.abs(x).max() / (127 if signed else 255), 128 if signed else 0)


@pytest.mark.parametrize(("w_dtype", "w_zero"), [("int8", 0), ("uint8", 128)])
@pytest.mark.parametrize("signed", [False, True])
def test_the_int8_chain_is_close_to_float(rng, w_dtype, w_zero, signed):
    for kernel, size, options in CAFFE2_GRID:
        x, w, bias = caffe2_operands(rng, kernel, size, options["groups"])
        x = x if signed else np.abs(x)
        expected = nn.conv2d(x, w, bias, **options)
        x_qparams = caffe2_qparams(x)
        w_qparams = nq.QParams(w_dtype, np.abs(w).max((1, 2, 3)) / 127, w_zero, axis=0)
        bias_codes = nq.quantize(
            bias, nq.QParams("int32", x_qparams.scale * w_qparams.scale, axis=0)
        )
        layer = nn.QConv2d(
            (nq.quantize(w, w_qparams), w_qparams), bias_codes, layout="NHWC", **options
        )
        y = layer((nq.quantize(nn.to_nhwc(x), x_qparams), x_qparams), caffe2_qparams(expected))
        # Caffe2 allows 0.005, which a missing bias can pass.
        assert np.mean((nn.to_nchw(nq.dequantize(*y)) - expected) ** 2) <= 1e-4


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_results_share_no_scratch_with_later_calls_or_other_threads(rng, algorithm):
    w, inputs = uniform(rng, 8, 8, 3, 3), [uniform(rng, 1, 8, 40, 40) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: nn.conv2d(x, w, algorithm=algorithm), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_allclose(y, exact(x, w), 0, 2e-5)
