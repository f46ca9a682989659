"""The int32 sums are exact, for every shape and on every path."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq
from nbquant import nn
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from tests.nn import oracle
from tests.nn.oracle import centered, random_quantized

BYTES = ("uint8", "int8")


def filled(shape, code, dtype, zero_point=0):
    return nq.Quantized(np.full(shape, code, dtype), nq.QParams(dtype, 1.0, zero_point))


def check_random_convolution(rng, depthwise):
    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    groups = int(rng.choice([1, 5, 16, 37, 70] if depthwise else [1, 1, 2, 3]))
    depth, outputs = (1, 1) if depthwise else rng.choice([1, 2, 3, 17, 64, 67], 2)
    options = {
        "stride": pair(1, 3),
        "padding": (pair(0, 4), pair(0, 4)),
        "dilation": pair(1, 2),
        "groups": groups,
    }
    x = random_quantized(rng, (rng.integers(1, 3), groups * depth, *pair(7, 10)), rng.choice(BYTES))
    w = random_quantized(rng, (groups * outputs, depth, *pair(1, 4)), rng.choice(BYTES), axis=0)
    expected = oracle.conv2d(centered(x), centered(w), **options)
    assert_array_equal(nn.QConv2d(w, **options).accumulate(x), expected, str(options))
    sums = nn.QConv2d(w, layout="NHWC", **options).accumulate(nn.to_nhwc(x))
    assert sums.dtype == np.int32
    assert_array_equal(sums, expected.transpose(0, 2, 3, 1), str(options))


@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution_on_every_path(every_path, rng, depthwise):
    for _ in range(25):
        check_random_convolution(rng, depthwise)


@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution_however_it_is_cut_up(every_split, every_piece_size, rng, depthwise):
    for _ in range(6):
        check_random_convolution(rng, depthwise)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((5, 230), {"padding": 1}),
        ((9, 200), {"stride": 2, "dilation": 2}),
        ((12, 90), {"stride": (1, 7)}),
        ((40, 45), {"dilation": 19, "padding": 19}),
    ],
    ids=["several strips", "ring turned by a dilated stride", "wide stride", "wide dilation"],
)
def test_depthwise_lines(every_split, rng, size, options):
    x = random_quantized(rng, (2, 37, *size), "int8")
    w = random_quantized(rng, (37, 1, 3, 3), "int8", axis=0)
    expected = oracle.conv2d(centered(x), centered(w), groups=37, **options)
    assert_array_equal(nn.QConv2d(w, groups=37, **options).accumulate(x), expected)


def test_pairs_of_large_products_do_not_saturate(every_path):
    x = filled((1, 2, 1, 1), 255, "uint8")
    assert nn.QConv2d(filled((1, 2, 1, 1), 127, "int8")).accumulate(x).item() == 64770
    assert nn.QConv2d(filled((1, 2, 1, 1), -128, "int8")).accumulate(x).item() == -65280


@pytest.mark.parametrize("x_dtype", BYTES)
@pytest.mark.parametrize("w_dtype", BYTES)
@pytest.mark.parametrize("symmetric", [False, True])
def test_linear(every_split, rng, x_dtype, w_dtype, symmetric):
    for leading, inputs, outputs in [((), 1, 1), ((2, 7), 131, 65), ((301,), 1500, 130)]:
        x = random_quantized(rng, (*leading, inputs), x_dtype)
        w = random_quantized(rng, (outputs, inputs), w_dtype, axis=0, symmetric=symmetric)
        expected = centered(x).astype(np.float64) @ centered(w).T
        assert_array_equal(nn.QLinear(w).accumulate(x), expected)


def test_the_longest_reduction_is_exact_and_a_longer_one_is_refused():
    longest = (2**31 - 1) // 255**2
    x, w = filled((1, longest), 0, "uint8", 255), filled((2, longest), 255, "uint8")
    assert_array_equal(nn.QLinear(w).accumulate(x), [[-longest * 255**2] * 2])
    x, w = filled((1, longest + 1), 0, "uint8", 255), filled((2, longest + 1), 255, "uint8")
    with pytest.raises(ValueError, match="more than int32 holds"):
        nn.QLinear(w).accumulate(x)


def test_raw_sums_may_wrap_when_the_centered_ones_fit():
    x, w = filled((1, 200_000), 255, "uint8", 254), filled((1, 200_000), 127, "int8", 125)
    assert nn.QLinear(w).accumulate(x).item() == 400_000


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((2, 4, 5), (5, 3)),
        ((5,), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((3, 1, 7, 33), (2, 33, 70)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((4, 5), (5, 0)),
        ((0, 4, 5), (0, 5, 3)),
        ((2, 4, 0), (2, 0, 3)),
    ],
)
def test_qmatmul_follows_numpy(rng, a_shape, b_shape):
    a = random_quantized(rng, a_shape, "int8")
    b = random_quantized(rng, b_shape, "uint8", axis=-1 if len(b_shape) > 1 else None)
    expected = np.float32(centered(a) @ centered(b)) * (a.qparams.scale * b.qparams.scale)
    assert_array_equal(nn.qmatmul(a, b), expected, strict=True)


@pytest.mark.parametrize(("padding", "explicit"), [("same", ((0, 1), (2, 2))), ("valid", 0)])
def test_named_padding(rng, padding, explicit):
    x, w = random_quantized(rng, (1, 2, 8, 9)), random_quantized(rng, (3, 2, 3, 3))
    options = {"stride": (2, 1), "dilation": (1, 2)}
    expected = oracle.conv2d(centered(x), centered(w), padding=explicit, **options)
    assert_array_equal(nn.QConv2d(w, padding=padding, **options).accumulate(x), expected)


def test_views_give_the_sums_of_their_copies_and_dense_ones_keep_their_order(rng):
    codes, qparams = random_quantized(rng, (2, 20, 20, 40))
    w = random_quantized(rng, (5, 20, 3, 3), "int8")
    layer, channels_last = nn.QConv2d(w), codes.transpose(0, 3, 1, 2)
    views = (
        codes,
        channels_last[:, 10:30],
        codes[::-1, :, ::2],
        np.broadcast_to(codes[:1], codes.shape),
    )
    for view in views:
        x = nq.Quantized(view, qparams)
        assert_array_equal(layer.accumulate(x), oracle.conv2d(centered(x), centered(w)))
    assert layer.accumulate((codes, qparams)).flags.c_contiguous
    sums = layer.accumulate((channels_last[:, :20].copy("K"), qparams))
    assert sums.transpose(0, 2, 3, 1).flags.c_contiguous


def test_empty_batches_and_images_that_are_all_padding(rng):
    layer = nn.QConv2d(random_quantized(rng, (4, 3, 2, 2)), padding=1)
    assert layer.accumulate(random_quantized(rng, (0, 3, 5, 5))).shape == (0, 4, 6, 6)
    assert_array_equal(
        layer.accumulate(random_quantized(rng, (1, 3, 0, 2))), np.zeros((1, 4, 1, 3))
    )


def test_narrow_formats_and_lists():
    x = nq.Quantized([[15, 0, 3]], nq.QParams("uint4", 1.0, 8))
    w = nq.Quantized([[-2, 1, 1]], nq.QParams("int2", 1.0, 1.0))
    assert nn.QLinear(w).accumulate(x).item() == -21


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_a_layer_owns_its_weights_and_a_pickle_packs_them_again(rng, monkeypatch, groups):
    x, w = (
        random_quantized(rng, (1, 6, 5, 5)),
        random_quantized(rng, (6, 6 // groups, 3, 3), axis=0),
    )
    expected = oracle.conv2d(centered(x), centered(w), groups)
    layer = nn.QConv2d(w, groups=groups)
    w.codes[...] = 0
    assert_array_equal(layer.accumulate(x), expected)
    stored = pickle.dumps(layer)
    monkeypatch.setattr(_tiles, "fastest_path", lambda: TARGET.dot_products[-1])
    assert_array_equal(pickle.loads(stored).accumulate(x), expected)


def test_threads_can_share_a_layer(rng):
    w = random_quantized(rng, (64, 256), "int8")
    layer, inputs = nn.QLinear(w), [random_quantized(rng, (300, 256)) for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for x, sums in zip(inputs, pool.map(layer.accumulate, inputs), strict=True):
            assert_array_equal(sums, centered(x).astype(np.float64) @ centered(w).T)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_scratch_does_not_grow_with_the_image(rng, layout):
    layer = nn.QConv2d(random_quantized(rng, (8, 32, 3, 3)), layout=layout)
    scratch = []
    for side in (3, 500, 1000):
        x = filled((1, 32, side, side) if layout == "NCHW" else (1, side, side, 32), 1, "uint8")
        tracemalloc.start()
        # A new thread has no workspace yet.
        with ThreadPoolExecutor(1) as pool:
            size = pool.submit(layer.accumulate, x).result().nbytes
        scratch.append(tracemalloc.get_traced_memory()[1] - size)
        tracemalloc.stop()
    assert scratch[2] < 1.3 * scratch[1]


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_libraries_get_their_own_arrays_back(rng, library):
    asarray = pytest.importorskip(library).asarray

    def network(x, w, bias):
        images = nq.quantize_dynamic(nn.conv2d(x, w, bias, padding=1), nq.Scheme("uint8"))
        layer = nn.QConv2d(nq.quantize_dynamic(w, nq.Scheme("int8", axis=0)), bias, padding=1)
        y = nn.qadd(nn.qrelu(layer(images, nq.QParams("int8", 2.0))), images, images.qparams)
        pooled = nn.to_nhwc(nn.qavg_pool2d(nn.qmax_pool2d(y, 2), 2))
        return pooled.codes, layer.accumulate(images), *nn.conv2d_backward(x, x, w, padding=1)

    arrays = [rng.standard_normal(shape, np.float32) for shape in ((2, 5, 8, 8), (5, 5, 3, 3), 5)]
    theirs = list(map(asarray, arrays))
    for result, expected in zip(network(*theirs), network(*arrays), strict=True):
        assert type(result) is type(theirs[0])
        assert_array_equal(np.asarray(result), expected, strict=True)
