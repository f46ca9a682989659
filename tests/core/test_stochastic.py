import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, levels, normal, on_host, tie_heavy

FORMATS = pytest.mark.parametrize("format", [nq.int8, nq.float4_e2m1fn, nq.nf4], ids=str)
INT8 = nq.QParams("int8", 1, rounding="stochastic")


@FORMATS
def test_each_neighbour_is_as_likely_as_it_is_near(device, format):
    table, draws = levels(format), 2000
    lower, upper = table[[0, 3, 6, 7, -2]], table[[1, 4, 7, 8, -1]]
    upper = lower + 1 if format == nq.int8 else upper
    chance = np.array([0.1, 0.25, 0.5, 0.75, 0.97])
    x = np.tile(lower + chance * (upper - lower), (draws, 1)).astype(np.float32)
    qp = nq.QParams(format, 1, rounding="stochastic")
    level = oracle.levels_of(device.get(nq.quantize(device.put(x), qp, seed=0)), format)
    assert ((level == lower) | (level == upper)).all()
    deviation = np.sqrt(chance * (1 - chance) / draws)
    assert (abs((level == upper).mean(0) - chance) < 4 * deviation).all()


@FORMATS
def test_exact_and_edge_values_are_not_left_to_chance(device, format):
    x = np.tile(np.float32([*levels(format), np.inf, -np.inf, 3e38, -3e38, np.nan]), 20)
    codes = nq.quantize(device.put(x), nq.QParams(format, 1, rounding="stochastic"), seed=0)
    expected = oracle.rounded(x, nq.QParams(format, 1))[0]
    assert_same(oracle.levels_of(device.get(codes), format), expected)


@FORMATS
def test_every_function_uses_the_same_codes(device, format):
    qp, shape = nq.QParams(format, 0.3, rounding="stochastic"), (2000,)
    x = tie_heavy(qp, shape, edges=[])
    placed, ones = device.put(x), device.put(np.ones_like(x))
    y, mask = map(device.get, nq.fake_quantize(placed, qp, return_mask=True, seed=7))
    assert_same(y, device.get(nq.dequantize(nq.quantize(placed, qp, seed=7), qp)))
    assert_same(device.get(nq.gradient_mask(placed, qp, seed=7)), mask)
    assert_same(device.get(nq.fake_quantize_backward(ones, placed, qp, seed=7)) == 1, mask)
    assert_same(device.get(nq.learnable_backward(ones, placed, qp, seed=7)[0]) == 1, mask)
    down, up = (
        oracle.rounded(x, nq.QParams(format, 0.3, rounding=r))[1] for r in ("floor", "ceil")
    )
    assert (mask == down)[down == up].all()
    assert 0 < mask[down != up].mean() < 1


def test_dynamic_functions_use_the_same_codes(device):
    x, scheme = device.put(normal((9, 70))), nq.Scheme("int8", block=32, rounding="stochastic")
    codes, qp = nq.quantize_dynamic(x, scheme, seed=3)
    assert on_host(qp, device).rounding == "stochastic"
    assert_same(device.get(codes), device.get(nq.quantize(x, qp, seed=3)))
    y = nq.fake_quantize_dynamic(x, scheme, seed=3)
    assert_same(device.get(y), device.get(nq.dequantize(codes, qp)))


def test_noise_depends_on_the_index_but_not_on_the_length_dtype_or_device(device):
    x = normal(500, "float16")
    expected = nq.quantize(x.astype(np.float32), INT8, seed=2**64 - 1)[:333]
    assert_same(device.get(nq.quantize(device.put(x[:333]), INT8, seed=2**64 - 1)), expected)


def test_noise_is_unrelated_between_seeds_and_between_elements():
    size = 2**18
    coins = [nq.quantize(np.full(size, 0.5, np.float32), INT8, seed=s) - 0.5 for s in (0, 1, 2**32)]
    for first, second in (0, 0), (0, 1), (0, 2):
        spectra = np.fft.rfft(coins[first]) * np.fft.rfft(coins[second]).conj()
        # In standard deviations, at every lag. A sequence agrees with itself at lag 0.
        agreement = np.fft.irfft(spectra)[first == second :] * 4 / np.sqrt(size)
        assert abs(agreement).max() < 6


def test_without_a_seed_calls_differ_and_leave_numpys_generator_alone():
    x, before = np.full(200, 0.5, np.float32), repr(np.random.get_state())  # noqa: NPY002
    assert (nq.quantize(x, INT8) != nq.quantize(x, INT8)).any()
    assert repr(np.random.get_state()) == before  # noqa: NPY002


def test_a_seed_gives_the_same_codes_everywhere(device):
    """Frozen, so that a seeded run can be repeated on another machine and with a later release."""
    codes = device.get(nq.quantize(device.put(np.full(64, 0.5, np.float32)), INT8, seed=0))
    assert np.packbits(codes).tobytes().hex() == "6c447617d0b4fb46"
