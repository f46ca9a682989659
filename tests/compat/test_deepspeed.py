import numpy as np
import pytest

from nbquant.compat.deepspeed import ds_quantize
from tests.support import assert_same, normal, strided


def its_test_reference(x, groups, bits):
    """The formula that DeepSpeed tests its float16 kernel with, which is not quite the kernel's."""
    rows = x.reshape(groups, -1).astype(np.float32)
    lo, hi = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    k = 2**bits / (2 * np.maximum(abs(lo), abs(hi) + 1e-5))
    codes = np.clip(np.rint(rows * k), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (codes / k.astype(np.float16)).reshape(x.shape)


def symmetric(x, groups, bits):
    rows = x.reshape(groups, -1).astype(np.float32)
    k = (2**bits / (2 * abs(rows).max(1, keepdims=True).astype(float) + 1e-5)).astype(np.float32)
    codes = np.clip(np.rint(rows * k), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) + 0
    return (codes * (1 / k)).reshape(x.shape).astype(x.dtype)


def asymmetric(x, groups, bits):
    rows = x.reshape(groups, -1).astype(np.float32)
    lo = rows.min(1, keepdims=True)
    step = (rows.max(1, keepdims=True) - lo + 1e-5) / 2**bits
    codes = np.minimum(np.floor(((rows - lo) * (1 / step)).astype(float) + 0.5), 2**bits - 1)
    return (codes.astype(np.float32) * step + lo).reshape(x.shape).astype(x.dtype)


def run(device, x, *arguments, **options):
    placed = device.put(x.copy())
    assert ds_quantize(placed, *arguments, **options) is placed
    return device.get(placed)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("shape", [(16, 4096), (128, 256)])
def test_float16_is_within_deepspeeds_own_tolerance(device, shape, groups, bits):
    x = np.random.default_rng(0).random(shape).astype(np.float16)
    y = run(device, x, groups, bits)
    np.testing.assert_allclose(y, its_test_reference(x, groups, bits), rtol=2e-2, atol=5e-3)
    assert_same(y, symmetric(x, groups, bits))


@pytest.mark.parametrize("formula", [symmetric, asymmetric])
@pytest.mark.parametrize("groups", [1, 7, 210])
def test_signed_float32_follows_the_kernels_formula(device, formula, groups):
    x = normal((6, 35, 3))
    assert_same(run(device, x, groups, 4, asymmetric=formula is asymmetric), formula(x, groups, 4))


@pytest.mark.parametrize("formula", [symmetric, asymmetric])
def test_groups_above_a_million_elements_are_quantized(formula):
    x = normal(2 * (2**20 + 5))
    expected = formula(x, 2, 4)
    assert_same(ds_quantize(x, 2, 4, asymmetric=formula is asymmetric), expected)


def test_asymmetric_has_no_extra_level_and_no_limit_on_its_extremes(device):
    y = run(device, np.linspace(20_000, 30_000, 500, dtype=np.float32), 1, 4, asymmetric=True)
    assert np.unique(y).tolist() == [20_000 + 625 * level for level in range(16)]


@pytest.mark.parametrize("is_asymmetric", [False, True])
def test_stochastic_rounding_is_unbiased_and_seeded(device, is_asymmetric):
    x = np.tile(np.float32([-8, 8, 0.25, -7.5, -0.75]), 2000)
    y, again, other = (
        run(device, x, 2, 4, asymmetric=is_asymmetric, stochastic=True, seed=seed)
        for seed in (1, 1, 2)
    )
    assert_same(y, again)
    assert (y != other).any()
    assert abs(y - x).max() < 1.001
    np.testing.assert_allclose(y.reshape(-1, 5).mean(0), [-8, 7, 0.25, -7.5, -0.75], atol=0.04)


@pytest.mark.parametrize("is_asymmetric", [False, True])
def test_edge_values(device, is_asymmetric):
    nan, inf = np.nan, np.inf
    x = np.float32([[0, 0, 0, 0], [nan, -8, 8, 1], [inf, -inf, -8, 8], [3e38, -3e38, 0, 0]])
    expected = [[0, 0, 0, 0], [nan, -8, 7, 1], [7, -8, -8, 7], [3e38 / 8 * 7, -3e38, 0, 0]]
    y = run(device, x, 4, 4, asymmetric=is_asymmetric)
    np.testing.assert_allclose(y, expected, rtol=1e-5)


@pytest.mark.parametrize("layout", [np.asfortranarray, strided])
def test_groups_follow_c_order_whatever_the_strides(device, layout):
    x = normal((6, 35))
    placed = device.put(layout(x))
    assert_same(device.get(ds_quantize(placed, 3, 4)), symmetric(x, 3, 4))


def test_an_empty_array_is_returned():
    assert ds_quantize(np.empty((0, 3), np.float32), 4, 8).shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 5}, "groups must divide the 12"),
        ({"groups": 0}, "groups must be at least 1"),
        ({"bits": 33}, "bits must be"),
        ({"asymmetric": "yes"}, "asymmetric must be"),
        ({"seed": -1}, "seed must be"),
        ({"x": [1.0, 2.0]}, "x is changed in place.*an array"),
        ({"x": np.broadcast_to(1.0, 4)}, "x is changed in place.*writable"),
        ({"x": np.arange(4)}, "x must be an array of"),
    ],
)
def test_bad_arguments_change_nothing(changes, message):
    x = normal(12)
    with pytest.raises((ValueError, TypeError), match=message):
        ds_quantize(**{"x": x, "groups": 2, "bits": 4} | changes)
    assert_same(x, normal(12))
