"""Bias, requantization and ReLU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbquant as nq
from nbquant import nn
from tests.nn import oracle
from tests.nn.oracle import centered, random_quantized

REQUANTIZATIONS = ("onnxruntime", "fbgemm", "fixed_point_single", "fixed_point_double")


def random_bias(rng, channels, kind):
    if kind == "int32":
        return rng.integers(-9000, 9000, channels, np.int32)
    return rng.standard_normal(channels, np.float32)


def requantize(totals, ratio, name):
    """Passes each total through a layer, as the bias of a channel whose sum is 0."""
    weight = nq.Quantized(np.zeros((len(totals), 2), np.int8), nq.QParams("int8", ratio))
    x = nq.Quantized(np.zeros(2, np.uint8), nq.QParams("uint8", 1.0))
    return nn.QLinear(weight, totals, requantization=name)(
        x, nq.QParams("int8", 1.0)
    ).codes.tolist()


@pytest.mark.parametrize("name", REQUANTIZATIONS)
@pytest.mark.parametrize("bias_kind", ["int32", "float32"])
def test_requantization_follows_its_formula(rng, name, bias_kind):
    x, w = random_quantized(rng, (40, 9)), random_quantized(rng, (53, 9), "int8", axis=0)
    bias = random_bias(rng, 53, bias_kind)
    layer, sums = nn.QLinear(w, bias, requantization=name), centered(x) @ centered(w).T
    for out, relu in [
        (nq.QParams("uint8", 0.03, 101), False),
        (nq.QParams("int8", 0.05, -20), True),
        (nq.QParams("int4", 0.7, -1), False),
        (nq.QParams(nq.Int(8, narrow=True), 1e-4), False),
    ]:
        result = layer(x, out, relu)
        assert result.qparams is out
        expected = oracle.requantized(sums, x.qparams.scale, w.qparams.scale, bias, out, name, relu)
        assert_array_equal(result.codes, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("onnxruntime", [-2, -1, 0, 0, 0, 0, 1, 2]),
        ("fbgemm", [-2, -1, 0, 0, 0, 0, 1, 2]),
        ("fixed_point_single", [-1, -1, 0, 0, 0, 1, 1, 2]),
        ("fixed_point_double", [-2, -1, -1, 0, 1, 1, 2, 2]),
    ],
)
def test_ties_and_double_rounding(name, expected):
    assert requantize([-6, -5, -2, -1, 1, 2, 5, 6], 0.25, name) == expected


@pytest.mark.parametrize("name", REQUANTIZATIONS)
def test_extreme_multipliers_saturate_or_vanish(name):
    totals = [-(2**31) + 1, -1, 0, 1, 2**31 - 1]
    assert requantize(totals, 1e30, name) == [-128, -128, 0, 127, 127]
    assert requantize(totals, 2.0**-30, name) == [-2, 0, 0, 0, 2]
    assert requantize(totals, 1e-30, name) == [0] * 5


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("bias_kind", ["int32", "float32"])
def test_float_output(rng, relu, bias_kind):
    x, w = random_quantized(rng, (8, 30)), random_quantized(rng, (53, 30), "int8", axis=0)
    bias, step = random_bias(rng, 53, bias_kind), x.qparams.scale * w.qparams.scale
    sums = centered(x) @ centered(w).T
    y = np.float32(sums + bias) * step if bias_kind == "int32" else np.float32(sums) * step + bias
    assert_array_equal(
        nn.QLinear(w, bias)(x, relu=relu), np.maximum(y, 0) if relu else y, strict=True
    )


@pytest.mark.parametrize("groups", [1, 3, 21])
def test_convolution_gives_each_channel_its_own_scale_and_bias(rng, groups):
    x = random_quantized(rng, (2, 21, 6, 5))
    w = random_quantized(rng, (21, 21 // groups, 3, 3), "int8", axis=0)
    bias, out = random_bias(rng, 21, "float32"), nq.QParams("uint8", 0.1, 120)
    sums = oracle.conv2d(centered(x), centered(w), groups, padding=1).transpose(0, 2, 3, 1)
    expected = oracle.requantized(sums, x.qparams.scale, w.qparams.scale, bias, out, "onnxruntime")
    assert_array_equal(
        nn.to_nhwc(nn.QConv2d(w, bias, padding=1, groups=groups)(x, out)).codes, expected
    )


def test_a_bias_too_large_for_int32_is_widened_or_refused(rng):
    """Folding a batch norm whose gain is 0 leaves a channel with tiny weights and a usual bias."""
    x, out = random_quantized(rng, (3, 8)), nq.QParams("uint8", 0.1)
    w = nq.quantize_dynamic(np.full((2, 8), 1e-9), nq.Scheme("int8", "symmetric", axis=0))
    assert_array_equal(nn.QLinear(w, [9.0, 0.5])(x, out).codes, [[90, 5]] * 3)
    with pytest.raises(ValueError, match=r"bias.* out of range in output channel 0"):
        nn.QLinear(w, [9.0, 0.5], requantization="fixed_point_single")(x, out)


def test_an_int32_bias_never_wraps_the_sum():
    x = nq.Quantized([[255, 255]], nq.QParams("uint8", 1.0))
    layer = nn.QLinear(nq.Quantized([[127, 127]], nq.QParams("int8", 1.0)), [2**31 - 1])
    assert_allclose(layer(x), [[2**31 - 1 + 64770]], rtol=1e-7)
    assert layer(x, nq.QParams("int8", 2.0**25)).codes.item() == 64


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fbgemm_has_the_bits_of_torch(rng, monkeypatch):
    torch = pytest.importorskip("torch")
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("FBGEMM runs on x86 only")
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    # Seven bits keep FBGEMM itself from saturating on AVX2.
    x = nq.Quantized(rng.integers(0, 128, (2000, 16), np.uint8), nq.QParams("uint8", 0.013, 60))
    w = random_quantized(rng, (64, 16), "int8", axis=0, symmetric=True)
    bias, out = random_bias(rng, 64, "float32"), nq.QParams("uint8", 0.021, 117)
    their_x = torch._make_per_tensor_quantized_tensor(torch.tensor(x.codes), 0.013, 60)
    scales, zeros = torch.tensor(w.qparams.scale).double(), torch.zeros(64, dtype=torch.int64)
    their_w = torch._make_per_channel_quantized_tensor(torch.tensor(w.codes), scales, zeros, 0)
    packed = torch.ops.quantized.linear_prepack(their_w, torch.tensor(bias))
    expected = torch.ops.quantized.linear(their_x, packed, 0.021, 117).int_repr().numpy()
    assert_array_equal(nn.QLinear(w, bias, requantization="fbgemm")(x, out).codes, expected)
    assert (nn.QLinear(w, bias)(x, out).codes != expected).any()
