"""The block formats against their owners, and power-of-two scales."""

import importlib

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, boundaries, from_torch, normal, on_host, to_torch

MX = {
    "MXFP8": "float8_e4m3fn",
    "MXFP8_E5M2": "float8_e5m2",
    "MXFP6_E2M3": "fp6_e2m3",
    "MXFP6_E3M2": "fp6_e3m2",
    "MXFP4": "float4_e2m1fn_x2",
}
PRESETS = [*MX, "MXINT8", "NVFP4", "NF4"]


def blocks(format, length, count=96):
    """Normal blocks and blocks of ties, at many magnitudes, and one of zeros."""
    rng = np.random.default_rng(0)
    x = normal((count, length))
    spots = boundaries(format)
    x[::2] = rng.choice(spots[abs(spots) <= format.max], x[::2].shape)
    x[::4, 0] = format.max
    x[2::8, 0] = abs(rng.choice(spots, x[2::8, 0].shape)) * 64
    x *= 2.0 ** rng.integers(-6, 6, (count, 1))
    x[5] = 0
    return x.reshape(-1, 4 * length)


def quantized(device, x, scheme):
    codes, qp = nq.quantize_dynamic(device.put(x), scheme)
    return device.get(codes), on_host(qp, device), device.get(nq.dequantize(codes, qp))


def nibbles(data):
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


@pytest.mark.parametrize(
    ("name", "rule", "dtype"),
    [
        *((name, "floor", "float32") for name in MX),
        *(
            (name, rule, "float32")
            for name in ("MXFP8", "MXFP4")
            for rule in ("ceil", "even", "rceil")
        ),
        ("MXFP6_E3M2", "even", "float32"),
        ("MXFP4", "floor", "bfloat16"),
    ],
)
def test_mx_equals_torchao(device, name, rule, dtype):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    scheme, element = getattr(nq, name).replace(scale_rule=rule), getattr(torch, MX[name], MX[name])
    x = blocks(scheme.format, 32).astype(dtype)
    scale, data = mx.to_mx(to_torch(x), element, 32, mx.ScaleCalculationMode(rule))
    codes, qp, values = quantized(device, x, scheme)
    their_codes = data.view(torch.uint8).numpy()
    assert_same(qp.stored_scale, from_torch(scale))
    assert_same(codes.view(np.uint8), nibbles(their_codes) if name == "MXFP4" else their_codes)
    assert_same(values, mx.to_dtype(data, scale, element, 32, torch.float32).numpy())


@pytest.mark.parametrize("name", [*MX, "MXINT8"])
def test_mx_equals_gfloat_at_any_magnitude(device, name):
    gfloat = pytest.importorskip("gfloat")
    scheme = getattr(nq, name)
    suffix = {"MXFP8": "mxfp8_e4m3", "MXFP4": "mxfp4_e2m1"}.get(name, name.lower())
    description = getattr(importlib.import_module("gfloat.formats"), f"format_info_{suffix}")
    extreme = normal((4, 32)) * np.float32([[1e-43], [1e-38], [1e-36], [5e37]])
    x = np.concatenate([blocks(scheme.format, 32, 24).reshape(-1, 32), extreme])
    expected = [
        gfloat.quantize_block(description, row, gfloat.compute_scale_amax)
        for row in x.astype(float)
    ]
    np.testing.assert_array_equal(quantized(device, x, scheme)[2], np.float32(expected))


@pytest.mark.parametrize("name", ["MXFP8", "MXFP4", "MXINT8"])
def test_an_mx_block_that_is_not_finite_is_all_nan(device, name):
    x = np.ones((5, 32), np.float32)
    x[:3, 7], x[3] = [np.nan, np.inf, -np.inf], 0
    _, qp, values = quantized(device, x, getattr(nq, name))
    assert qp.stored_scale.view(np.uint8)[:4, 0].tolist() == [255, 255, 255, 0]
    assert_same(values, np.float32([[np.nan] * 32] * 3 + [[0] * 32, [1] * 32]))


@pytest.mark.parametrize("two_level", [True, False])
def test_nvfp4_equals_torchao(device, two_level):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = blocks(nq.float4_e2m1fn, 16, 256) * np.float32(0.37)
    tensor_scale = nvfp4.per_tensor_amax_to_scale(to_torch(x).abs().max()) if two_level else None
    scale, data = nvfp4.nvfp4_quantize(to_torch(x), 16, tensor_scale)
    codes, qp, values = quantized(device, x, nq.NVFP4.replace(tensor_scale=two_level))
    assert qp.tensor_scale == (tensor_scale.item() if two_level else None)
    assert_same(qp.stored_scale, from_torch(scale))
    assert_same(codes.view(np.uint8), nibbles(data.numpy()))
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(to_torch(x), per_tensor_scale=tensor_scale)
    assert_same(values, theirs.dequantize(to_torch(x).dtype).numpy())


def test_nf4_equals_bitsandbytes(device):
    functional = pytest.importorskip("bitsandbytes.functional")
    x = blocks(nq.nf4, 64) * np.float32(0.37)
    data, state = functional.quantize_4bit(to_torch(x), blocksize=64, quant_type="nf4")
    codes, qp, values = quantized(device, x, nq.NF4)
    # A scale here is always positive, even for zeros.
    assert_same(qp.scale.ravel(), np.maximum(state.absmax.numpy(), np.float32(2**-126)))
    assert_same(codes, nibbles(data.numpy())[:, ::-1].reshape(x.shape))
    assert_same(values, functional.dequantize_4bit(data, state).numpy())


@pytest.mark.parametrize("name", ["MXFP8", "MXINT8", "NVFP4", "NF4"])
def test_presets_are_ordinary_schemes(device, name):
    """Fused or not, and rebuilt from stored scales, all is the same. The last block is short."""
    scheme, x = getattr(nq, name), normal((5, 150))
    codes, qp, values = quantized(device, x, scheme)
    assert nq.choose_qparams(device.put(x), scheme) == qp
    assert qp.stored_scale.dtype == scheme.scale_format
    assert_same(qp.scale, qp.stored_scale.astype(np.float32) * (qp.tensor_scale or np.float32(1)))
    assert_same(oracle.levels_of(codes, qp.format), oracle.rounded(x, qp)[0])
    assert_same(values, oracle.fake_quantize(x, qp))
    assert_same(device.get(nq.fake_quantize_dynamic(device.put(x), scheme)), values)


@pytest.mark.parametrize("name", PRESETS)
def test_a_tensor_of_zeros_stays_zero(device, name):
    x = np.zeros((2, 128), np.float32)
    assert_same(quantized(device, x, getattr(nq, name))[2], x)


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [
        ("floor", [0, 0, 0, 0, 1, -7]),
        ("ceil", [0, 1, 1, 1, 1, -6]),
        ("even", [0, 0, 0, 1, 1, -7]),
        ("rceil", [0, 0, 0, 1, 1, -7]),
    ],
)
def test_power_of_two_scales_for_integers(device, rule, exponents):
    x = np.float32([[64], [-65], [127], [127.75], [128], [0.75]])
    scheme = nq.Scheme("int8", "symmetric", axis=0, scale_format="float8_e8m0fnu", scale_rule=rule)
    assert np.log2(device.get(nq.choose_qparams(device.put(x), scheme).scale)).tolist() == exponents


def test_an_affine_power_of_two_scale_is_the_smallest_that_covers_the_range(device):
    x = normal((40, 30)) + normal((40, 1), seed=1)
    scheme = nq.Scheme("uint8", axis=0, scale_format="float8_e8m0fnu", scale_rule="rceil")
    _, qp, values = quantized(device, x, scheme)
    ideal = oracle.choose(x, nq.Scheme("uint8", axis=0))[0]
    assert_same(qp.scale, 2 ** np.ceil(np.log2(ideal)))
    assert (abs(values - x) <= qp.scale[:, None] / 2).all()
