"""The operations without weights."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq
from nbquant import nn
from tests.nn import oracle
from tests.nn.oracle import centered, random_quantized


def values(x):
    return np.float32(centered(x)) * x.qparams.scale


def codes_of(steps, qparams):
    format = qparams.format
    return np.clip(np.rint(steps) + qparams.zero_point, format.min, format.max).astype(format.dtype)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("b_shape", [(3, 5, 77), (5, 1)])
def test_qadd(rng, relu, b_shape):
    a, b = random_quantized(rng, (77, 5, 3)), random_quantized(rng, b_shape, "int8")
    a = a._replace(codes=a.codes.T)
    total = np.maximum(values(a) + values(b), 0 if relu else -np.inf)
    assert_array_equal(nn.qadd(a, b, relu=relu), total, strict=True)
    out = nq.QParams("int8", 0.01, -7)
    assert_array_equal(
        nn.qadd(a, b, out, relu).codes, codes_of(total / out.scale, out), strict=True
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_qrelu(rng, dtype):
    x = random_quantized(rng, (9, 111), dtype)
    result = nn.qrelu(x)
    assert result.qparams is x.qparams
    assert result.codes.dtype == dtype
    assert_array_equal(values(result), np.maximum(values(x), 0))


POOLS = [
    ((3, 3), {"stride": 2, "padding": 1}),
    ((2, 3), {"stride": (1, 2), "padding": ((0, 1), (2, 0))}),
]
ONLY_PADDING_AT_THE_EDGES = ((2, 2), {"stride": 3, "padding": 3})


@pytest.mark.parametrize(("channels", "dtype"), [(3, "int8"), (64, "uint8"), (70, "int8")])
def test_max_pool(every_piece_size, rng, channels, dtype):
    x = random_quantized(rng, (2, channels, 7, 9), dtype)
    for kernel, options in [*POOLS, ((3, 2), {"stride": 1, "padding": 3, "dilation": (2, 3)})]:
        expected = oracle.windows(x.codes, kernel, **options, fill=np.iinfo(dtype).min).max((4, 5))
        assert_array_equal(nn.qmax_pool2d(x, kernel, **options).codes, expected, strict=True)
        result = nn.qmax_pool2d(nn.to_nhwc(x), kernel, layout="NHWC", **options)
        assert result.qparams is x.qparams
        assert_array_equal(result.codes, expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("channels", "dtype"), [(3, "uint8"), (70, "int8")])
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pool(every_piece_size, rng, channels, dtype, count_include_pad):
    x, out = random_quantized(rng, (2, channels, 7, 9), dtype), nq.QParams("uint8", 0.007, 99)
    for kernel, options in POOLS + [ONLY_PADDING_AT_THE_EDGES] * count_include_pad:
        counted = oracle.windows(np.ones_like(x.codes), kernel, **options, fill=count_include_pad)
        mean = oracle.windows(centered(x), kernel, **options).sum((4, 5)) / counted.sum(
            (4, 5)
        ).clip(1)
        options = {**options, "count_include_pad": count_include_pad}
        assert_array_equal(nn.qavg_pool2d(x, kernel, **options).codes, codes_of(mean, x.qparams))
        result = nn.qavg_pool2d(x, kernel, out_qparams=out, **options)
        steps = np.float32(mean) * (x.qparams.scale / out.scale)
        assert result.qparams is out
        assert_array_equal(result.codes, codes_of(steps, out), strict=True)


def test_exactly_the_windows_without_a_pixel_are_refused():
    for size, taps, stride, dilation, *ends in itertools.product(
        *[(1, 2, 3)] * 4, *[(0, 1, 3)] * 2
    ):
        if size + sum(ends) <= (taps - 1) * dilation:
            continue
        x = nq.Quantized(np.ones((1, 1, 1, size), np.int8), nq.QParams("int8", 1))
        options = {"stride": stride, "padding": (0, tuple(ends)), "dilation": dilation}
        expected = oracle.windows(x.codes, (1, taps), **options, fill=0).max((4, 5))
        if expected.all():
            assert_array_equal(nn.qmax_pool2d(x, (1, taps), **options).codes, expected)
        else:
            with pytest.raises(ValueError, match="some hold only padding"):
                nn.qmax_pool2d(x, (1, taps), **options)
    with pytest.raises(ValueError, match="some hold only padding"):
        nn.qavg_pool2d(x, 1, padding=(1, 0), count_include_pad=False)


def test_pools_are_global_or_tile_the_image_by_default(rng):
    x = random_quantized(rng, (2, 80, 6, 4))
    assert_array_equal(nn.qmax_pool2d(x).codes, x.codes.max((2, 3), keepdims=True))
    mean = centered(x).mean((2, 3), keepdims=True)
    assert_array_equal(nn.qavg_pool2d(x).codes, codes_of(mean, x.qparams))
    assert_array_equal(nn.qmax_pool2d(x, 2).codes, x.codes.reshape(2, 80, 3, 2, 2, 2).max((3, 5)))


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, ">f4", np.float64])
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 5, 7), (2, 17, 9, 15), (1, 130, 70, 1), (3, 1, 4, 4), (2, 5, 1, 1), (0, 3, 2, 2)],
)
def test_layout_conversions(rng, dtype, shape):
    whole = rng.integers(-128, 128, shape).astype(dtype)
    for x in (whole, whole[:, 1:, ::-1], whole.transpose(0, 3, 1, 2)):
        for convert, order in ((nn.to_nhwc, (0, 2, 3, 1)), (nn.to_nchw, (0, 3, 1, 2))):
            result = convert(x)
            assert result.flags.c_contiguous
            assert not np.shares_memory(result, x)
            assert_array_equal(result, x.transpose(order), strict=True)


def test_a_large_conversion_is_shared_between_threads(rng):
    x = rng.standard_normal((2, 70, 65, 67), np.float32)
    assert_array_equal(nn.to_nhwc(x), x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("granularity", [{"axis": 1}, {"block": 2}, {"block": (1, 2, None, 3)}])
def test_conversions_take_qparams_along(rng, granularity):
    x = nq.quantize_dynamic(rng.standard_normal((2, 3, 4, 5)), nq.Scheme("uint8", **granularity))
    assert_array_equal(nq.dequantize(*nn.to_nhwc(x)), nq.dequantize(*x).transpose(0, 2, 3, 1))
    assert_array_equal(nq.dequantize(*nn.to_nchw(nn.to_nhwc(x))), nq.dequantize(*x))


def test_a_plain_pair_changes_layout_like_a_quantized(rng):
    codes, qparams = random_quantized(rng, (2, 3, 4, 5), "int8")
    for convert, order in (nn.to_nhwc, (0, 2, 3, 1)), (nn.to_nchw, (0, 3, 1, 2)):
        result = convert((codes, qparams))
        assert_array_equal(result.codes, codes.transpose(order), strict=True)
        assert result.qparams is qparams
    with pytest.raises(TypeError, match="qparams must be a QParams"):
        nn.to_nhwc(nq.Quantized(codes, None))
