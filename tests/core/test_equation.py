"""Quantize, dequantize, fake-quantize and the mask, against the oracle."""

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import ROUNDINGS, assert_same, check_rounding, random_qparams, tie_heavy

SHAPE = (6, 150)
ARITHMETICS = ["divide", "reciprocal", "reciprocal_fma", "reciprocal_add"]


def check(device, format, zero="none", dtype="float32", **options):
    qp = random_qparams(format, SHAPE, zero, axis=0, **options)
    x = tie_heavy(qp, SHAPE, dtype)
    values = nq.dequantize(check_rounding(device, x, qp), qp, dtype)
    assert_same(device.get(values), oracle.values_of(oracle.rounded(x, qp)[0], qp, dtype))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_roundings(device, rounding):
    check(device, nq.int8, "int", rounding=rounding)


@pytest.mark.parametrize("zero", ["int", "float"])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_arithmetics(device, arithmetic, zero):
    check(device, nq.uint8, zero, arithmetic=arithmetic)


def test_the_data_tell_the_arithmetics_apart():
    qparams = [random_qparams(nq.uint8, SHAPE, "int", axis=0, arithmetic=a) for a in ARITHMETICS]
    x = tie_heavy(qparams[0], SHAPE)
    assert len({oracle.rounded(x, qp)[0].tobytes() for qp in qparams}) == len(ARITHMETICS)


@pytest.mark.parametrize(
    ("format", "zero", "dtype", "options"),
    [
        (nq.int8, "int", "float16", {}),
        (nq.int8, "int", "bfloat16", {}),
        (nq.int8, "int", "float64", {}),
        (nq.int4, "float", "float64", {"arithmetic": "reciprocal_fma", "rounding": "nearest_away"}),
        (nq.Int(1), "none", "float32", {}),
        (nq.Int.between(3, 300), "int", "float32", {}),
        (nq.int16, "int", "float16", {"arithmetic": "reciprocal"}),
        (nq.Int(24), "int", "float32", {}),
        (nq.int32, "int", "float32", {}),
        (nq.Int(32, signed=False), "int", "float64", {}),
        (nq.float8_e4m3fn, "none", "bfloat16", {}),
        (nq.float8_e5m2fnuz, "float", "float64", {"rounding": "ceil"}),
        (nq.float4_e2m1fn, "int", "float32", {"arithmetic": "reciprocal_fma"}),
        (nq.nf4, "none", "float16", {"arithmetic": "reciprocal"}),
        (nq.nf4, "float", "float64", {}),
    ],
    ids=str,
)
def test_formats_and_dtypes(device, format, zero, dtype, options):
    check(device, format, zero, dtype, **options)


@pytest.mark.parametrize("format", [nq.int16, nq.int32, nq.float8_e5m2], ids=str)
def test_scales_and_values_of_every_magnitude(device, format):
    """A GPU multiplies by the reciprocal and corrects, which must not overflow or underflow."""
    powers = 2.0 ** np.r_[-149:-120, -120:120:16, 120:128]
    scale = np.outer(powers, [1, 1.37, 2 - 2.0**-23]).ravel()
    qp = nq.QParams(format, scale, axis=0)
    anything = np.tile(np.r_[powers, -1.7 * powers].astype(np.float32), (scale.size, 1))
    x = np.hstack([tie_heavy(qp, (scale.size, 24)), anything])
    check_rounding(device, x, qp)


@pytest.mark.parametrize("rounding", ["nearest_away", "nearest_up"])
def test_adding_a_half_does_not_round_twice(device, rounding):
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    x = np.float32([below_half, -below_half, 2**23 + 1, -(2**23) - 1, 2**22 + 0.5])
    codes = nq.quantize(device.put(x), nq.QParams("int32", 1, rounding=rounding))
    assert device.get(codes).tolist() == [0, 0, 2**23 + 1, -(2**23) - 1, 2**22 + 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value_is_read_and_written_exactly(device, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    mask = device.put(np.ones(x.shape, bool))
    assert_same(device.get(nq.apply_mask(device.put(x), mask)), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_results_are_rounded_once_to_half_precision(device, dtype):
    codes = np.tile(np.arange(-4200, 4200, 7, dtype=np.int16), (4, 1))
    qp = nq.QParams("int16", [2.0**-26, 1, 16, 1e35], [0, 1, 2, 3], axis=0)
    expected = oracle.values_of(codes.astype(np.float64), qp, dtype)
    assert_same(device.get(nq.dequantize(device.put(codes), qp, dtype)), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_codes_may_have_any_integer_dtype(device, dtype):
    values = nq.dequantize(device.put(np.array([0, 5, 127], dtype)), nq.QParams("int8", 0.5, -3))
    assert_same(device.get(values), np.float32([1.5, 4, 65]))
