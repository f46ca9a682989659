"""`PackedLinear` beside a float64 product of the dequantized weight."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq
from nbquant import nn
from nbquant._backend import device
from nbquant._base.dtypes import FLOAT16, FLOAT32, INT8
from nbquant._lanes import static
from nbquant._layouts import BY_NAME
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout
from nbquant._layouts.record import Codes, Numbers
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from nbquant.nn._packed import kernel
from tests.nn.packed import check_product, normal, values_of, weight_in

INT4 = nq.Scheme("int4", "symmetric", block=32)
SCHEMES = {
    "int4": INT4,
    "uint1": nq.Scheme("uint1", block=16),
    "int2": nq.Scheme("int2", block=64, scale_format="bfloat16"),
    "int3": nq.Scheme("int3", "symmetric", block=16),
    "uint4, float zeros": nq.Scheme("uint4", "float", block=96),
    "uint5": nq.Scheme("uint5", block=128, scale_format="float16"),
    "int6, odd groups": nq.Scheme("int6", block=20),
    "int7 per tensor": nq.Scheme("int7"),
    "int8 per channel": nq.Scheme("int8", "symmetric", axis=0),
    "uint8 per column": nq.Scheme("uint8", axis=1),
    "int8 tiles": nq.Scheme("int8", block=(24, 32)),
    "int4, groups of rows": nq.Scheme("int4", "symmetric", block=(32, 1)),
    "fp8 tiles": nq.Scheme("float8_e4m3fn", block=(64, 128)),
    "e5m2": nq.Scheme("float8_e5m2", axis=0),
    "fp6": nq.Scheme("float6_e2m3fn", block=32, scale_format="float8_e8m0fnu"),
    "MXFP4": nq.MXFP4,
    "nvfp4": nq.NVFP4,
    "nf4": nq.NF4,
    "own codebook": nq.Scheme(nq.Codebook([-1, -0.3, 0, 0.2, 1]), block=32),
    "own wide float": nq.Scheme(nq.Float(7, 0, specials="none", bias=0), axis=0),
    "own float": nq.Scheme(nq.Float(2, 2, specials="none", bias=4), block=32),
}
KINDS = SCHEMES | {name: name for name in nq.LAYOUTS}
ACTIVATIONS = pytest.mark.parametrize("activations", [None, "int8"])


def weight_of(name, rows=70):
    """Its width fills no chunk, and if its kind allows, no word."""
    is_blocked = name in nq.LAYOUTS and not name.startswith("rowwise")
    return weight_in(KINDS[name], rows, 768 if is_blocked else 589)


@ACTIVATIONS
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_weight(name, activations):
    weight = weight_of(name)
    layer = nn.PackedLinear(weight, activations=activations)
    x = normal(1, layer.shape[1])
    check_product(layer(x), x, weight, activations=activations)


@pytest.mark.parametrize("name", ["int2", "nvfp4", "q4_k", "rowwise8"])
def test_each_weight_has_the_bits_of_dequantize(name):
    weight = weight_of(name)
    values = values_of(weight)
    assert_array_equal(nn.PackedLinear(weight)(np.eye(values.shape[1], dtype="f4")).T, values)


@ACTIVATIONS
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(activations, monkeypatch):
    weight, bias, x = weight_in(INT4, 200, 300), normal(200), normal(301, 300)
    layer = nn.PackedLinear(weight, bias, activations=activations)
    y = layer(x)
    check_product(y, x, weight, bias, activations)
    for threads in 1, 3, 64:
        monkeypatch.setattr(kernel, "thread_limit", lambda threads=threads: threads)
        monkeypatch.setattr(device, "ROUTINES", {})
        for rows in 1, 2, 3, 4, 5, 8, 13, 145, 301:
            assert_array_equal(layer(x[-rows:]), y[-rows:])


@ACTIVATIONS
def test_any_shape(activations, rng):
    edges = [(1, 1), (1, 33), (64, 32), (65, 257), (3, 40_000)]
    for outputs, inputs in edges + rng.integers(33, 700, (12, 2)).tolist():
        weight, bias = weight_in(INT4, outputs, inputs), normal(outputs)
        layer = nn.PackedLinear(weight, bias, activations=activations)
        for x in normal(1, inputs), normal(23, inputs):
            check_product(layer(x), x, weight, bias, activations)


def test_leading_axes_strides_and_empty_arrays():
    layer, x = nn.PackedLinear(weight_in(INT4, 9, 64), normal(9)), normal(2, 3, 64)
    y = layer(x.reshape(6, 64)).reshape(2, 3, 9)
    assert_array_equal(layer(x), y)
    assert_array_equal(layer(x[1, 2]), y[1, 2])
    assert_array_equal(layer(np.asfortranarray(x)[::-1]), y[::-1])
    assert_array_equal(layer(x.astype(">f4")), y)
    assert layer(x[:, :0]).shape == (2, 0, 9)
    qp = nq.QParams("int4", 1.0)
    assert nn.PackedLinear((np.zeros((0, 64), "i1"), qp))(x).shape == (2, 3, 0)
    without_inputs = nn.PackedLinear((np.zeros((2, 0), "i1"), qp), [1.0, 2.0])
    assert without_inputs(x[0, :1, :0]).tolist() == [[1, 2]]


@ACTIVATIONS
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_rounded_once(dtype, activations):
    layer = nn.PackedLinear(weight_in(INT4, 70, 150), normal(70), activations=activations)
    x = normal(5, 150).astype(dtype)
    assert_array_equal(layer(x), layer(x.astype("f4")).astype(dtype), strict=True)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_libraries_get_their_own_arrays(library):
    module = pytest.importorskip(library)
    (codes, qp), bias, x = weight_in(INT4, 70, 150), normal(70), normal(1, 5, 150)
    layer = nn.PackedLinear((module.asarray(codes), qp), module.asarray(bias))
    for dtype in "float32", "bfloat16":
        given = module.asarray(x, dtype=getattr(module, dtype))
        y = layer(given)
        assert (type(y), y.dtype) == (type(given), given.dtype)
        expected = nn.PackedLinear((codes, qp), bias)(x.astype(dtype))
        assert y.tolist() == expected.astype("f4").tolist()


@pytest.mark.parametrize("path", TARGET.dot_products, ids=lambda path: path.name)
@pytest.mark.parametrize("bits", [4, 5, 7, 8])
def test_the_largest_products_neither_saturate_nor_wrap(bits, path, monkeypatch):
    monkeypatch.setattr(_tiles, "fastest_path", lambda: path)
    top, columns = (1 << bits) - 1, 1 << 17
    weight = nq.Quantized(np.full((2, columns), top, "u1"), nq.QParams(f"uint{bits}", 1.0))
    layer = nn.PackedLinear(weight, activations="int8")
    for sign in 1, -1:
        y = layer(np.full(columns, sign * 127, "f4"))
        assert y.tolist() == [sign * 127 * top * columns] * 2


@ACTIVATIONS
@pytest.mark.parametrize("rows", [3, 13])
def test_a_value_that_is_not_finite_spoils_only_its_row(rows, activations):
    layer = nn.PackedLinear(weight_in(INT4, 70, 300), normal(70), activations=activations)
    x = normal(rows, 300)
    clean = layer(x)
    for bad in np.nan, -np.nan, np.inf:
        x[1, -1] = bad
        y = layer(x)
        assert not np.isfinite(y[1]).any()
        assert_array_equal(np.delete(y, 1, 0), np.delete(clean, 1, 0))


def test_int8_inputs_of_any_size():
    weight = weight_in(INT4, 70, 300)
    x = normal(5, 300) * np.float32([[0], [1e-30], [1e-3], [1e6], [1e30]])
    check_product(nn.PackedLinear(weight, activations="int8")(x), x, weight, activations="int8")


@ACTIVATIONS
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_small_fractional_zero_point_is_kept(format, activations):
    weight = nq.Quantized(np.zeros((1, 1), "i1"), nq.QParams(format, 0.5, 1e-6))
    y = nn.PackedLinear(weight, activations=activations)(np.float32([127]))
    assert y[0] == pytest.approx(-63.5e-6, rel=1e-6)


@ACTIVATIONS
@pytest.mark.parametrize("block", [None, 2])
def test_huge_weights_times_small_inputs(block, activations):
    scale = 1e37 if block is None else np.float32([[1e37, 1e37]])
    weight = nq.Quantized(np.int8([[1, 0, 1]]), nq.QParams("int8", scale, block=block))
    y = nn.PackedLinear(weight, activations=activations)(np.full(3, 1e-3, "f4"))
    assert y[0] == pytest.approx(2e34, rel=1e-6)


def test_a_weight_that_is_nan_spoils_only_its_output():
    codes = np.ones((130, 5), ml_dtypes.float8_e4m3fn)
    codes[64] = np.nan
    y = nn.PackedLinear((codes, nq.QParams("float8_e4m3fn", 1.0)))(np.ones(5, "f4"))
    assert_array_equal(y, np.where(np.arange(130) == 64, np.nan, 5))


def test_the_ends_of_e8m0():
    scales = np.uint8([[0], [254], [255]])
    qp = nq.QParams.from_stored("float4_e2m1fn", scales, block=32)
    weight = nq.Quantized(np.ones((3, 32), ml_dtypes.float4_e2m1fn), qp)
    y = nn.PackedLinear(weight)(np.eye(1, 32, dtype="f4"))
    assert_array_equal(y, [[2.0**-127, 2.0**127, np.nan]])


@static
class Stepped(Layout):
    """Three-bit codes, in halves that each have a multiple of the scale."""

    block = 32

    @property
    def record(self):
        codes = {"high": Codes(1, shift=2), "low": Codes(2)}
        return {"steps": Numbers(INT8, 2), **codes, "scale": FLOAT16}

    def value(self, code, header, index):
        return (code.to(FLOAT32) - 3) * header.steps.load(index >> 4).to(FLOAT32) * header.scale


def test_a_new_layout_needs_no_new_product(monkeypatch, rng):
    monkeypatch.setitem(BY_NAME, "stepped", OnePass(Stepped()))
    data = rng.integers(0, 256, (70, 3, 16), np.uint8)
    data[..., 14:] = normal(70, 3, 1).astype("f2").view("u1")
    weight, x = (data.reshape(70, 48), "stepped"), normal(1, 96)
    layer = nn.PackedLinear(weight)
    check_product(layer(x), x, weight)
    assert_array_equal(layer.weight[0], weight[0])


@pytest.mark.parametrize("name", KINDS)
def test_it_gives_its_weight_back(name):
    weight = weight_of(name, 700)
    back = nn.PackedLinear(weight).weight
    if name in SCHEMES:
        assert_array_equal(back.data, weight.pack().data, strict=True)
        assert (back.shape, back.qparams) == (weight.codes.shape, weight.qparams)
    else:
        assert_array_equal(back[0], weight[0], strict=True)
        assert_array_equal(values_of(back), values_of(weight), strict=True)


@pytest.mark.parametrize("name", KINDS)
def test_it_holds_little_more_than_the_packed_bytes(name):
    weight = weight_of(name, 129)
    given = weight.pack().nbytes if name in SCHEMES else weight[0].nbytes
    assert nn.PackedLinear(weight).nbytes <= 1.05 * given


@pytest.mark.parametrize("kind", [INT4, "q4_k"])
def test_it_is_built_and_run_without_a_copy_of_whole_bytes(kind):
    weight, x = weight_in(kind, 4096, 4096), normal(1, 4096)
    weight = weight if kind == "q4_k" else weight.pack()
    nn.PackedLinear(weight)(x)
    tracemalloc.start()
    layer = nn.PackedLinear(weight)
    layer(x)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert layer.nbytes <= held < 1.01 * layer.nbytes
    assert peak < 4096 * 4096


@pytest.mark.parametrize("name", ["int7 per tensor", "q4_0"])
def test_it_shares_no_memory_with_its_user(name):
    weight, bias = weight_of(name), normal(70)
    layer = nn.PackedLinear(weight, bias)
    x = normal(1, layer.shape[1])
    y, back = layer(x), layer.weight
    for array in weight[0], bias, layer.bias, back.data if name in SCHEMES else back[0]:
        array[...] = 0
    assert_array_equal(layer(x), y)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "q4_k", "rowwise4"])
def test_it_is_saved_pickled_and_copied(name, tmp_path):
    layer = nn.PackedLinear(weight_of(name), normal(70), activations="int8")
    nq.save(tmp_path / "layer", {"layer": layer})
    assert (tmp_path / "layer").stat().st_size < layer.nbytes + 2000
    x = normal(1, layer.shape[1])
    loaded = nq.load(tmp_path / "layer")["layer"]
    for other in loaded, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert repr(other) == repr(layer)
        assert_array_equal(other(x), layer(x))


def test_activations_may_be_named_by_their_format():
    assert nn.PackedLinear(W, activations=nq.int8).activations == "int8"


def test_threads_can_share_a_layer():
    layer, inputs = nn.PackedLinear(weight_in(INT4, 200, 300), normal(200)), normal(12, 60, 300)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(layer, inputs)), layer(inputs))


W = weight_in(INT4, 4, 64)
Q4 = nq.encode(normal(4, 64), "q4_0")


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (normal(4, 64), TypeError, "must be a Quantized, a Packed or"),
        ((Q4,), TypeError, "must be a Quantized, a Packed or"),
        ((Q4, "q4"), ValueError, "layout must be"),
        ((Q4[:, :-1], "q4_0"), ValueError, "truncated"),
        ((Q4, "q4_0", 60), ValueError, "count must be 64"),
        ((Q4[0], "q4_0"), ValueError, "a row for each output"),
        ((Q4.view("i1"), "q4_0"), TypeError, "array of uint8"),
        ((W.codes[:, :32], W.qparams), ValueError, "must fit their qparams"),
        ((W.codes * 2, W.qparams), ValueError, "codes of int4"),
        ((W.codes[0], nq.QParams("int4", 1.0)), ValueError, r"\(out_features, in_features\)"),
        ((W.codes, nq.QParams("int16", 1.0)), TypeError, "at most 8 bits"),
        (("q4_0", Q4), TypeError, r"not \(str, ndarray\)"),
        (nq.Packed(Q4, (4, 144), nq.QParams(nq.Codebook([0, 1, 2]), 1)), ValueError, "0 to 2"),
    ],
)
def test_weights_that_are_refused(weight, error, message):
    with pytest.raises(error, match=message):
        nn.PackedLinear(weight)


def test_other_refusals():
    layer = nn.PackedLinear(W)
    for call, error, message in (
        (lambda: nn.PackedLinear(W, normal(5)), ValueError, r"bias must have shape \(4,\)"),
        (lambda: nn.PackedLinear(W, np.full(4, np.nan)), ValueError, "bias must be finite"),
        (lambda: nn.PackedLinear(W, activations="int4"), ValueError, "activations must be"),
        (lambda: layer(normal(2, 63)), ValueError, "x must have 64 features"),
        (lambda: layer(np.float32(1)), ValueError, "x must have 64 features"),
        (lambda: layer(np.ones(64)), TypeError, "float32, float16, bfloat16, not float64"),
        (lambda: layer(W.codes), TypeError, "not int8"),
    ):
        with pytest.raises(error, match=message):
            call()
