"""Float formats and codebooks: every code, and both sides of every rounding boundary."""

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from nbquant._arithmetic import rounding as modes
from tests import oracle
from tests.support import (
    EDGE_VALUES,
    ROUNDINGS,
    assert_same,
    boundaries,
    check_rounding,
    with_neighbours,
)

NAMES = [
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float16", "bfloat16"),
]
#: No mantissa, only subnormals, steps above 1, more than 8 and 16 bits, float32's whole range.
CUSTOM = [
    nq.Float(3, 0, specials="none"),
    nq.Float(4, 0, specials="fn"),
    nq.Float(1, 2, specials="none"),
    nq.Float(3, 1, specials="fnuz", bias=-3),
    nq.Float(6, 5),
    nq.Float(8, 8, specials="ieee"),
]


def probes(format):
    return np.concatenate([with_neighbours(boundaries(format)), np.float32(EDGE_VALUES)])


@pytest.mark.parametrize("name", NAMES)
def test_every_code_reads_as_in_ml_dtypes(device, name):
    qp, limits = nq.QParams(name, 1), ml_dtypes.finfo(name)
    bits = np.arange(2**limits.bits).astype(f"u{np.dtype(name).itemsize}")
    for codes in bits, bits.view(name):
        assert_same(
            device.get(nq.dequantize(device.put(codes), qp)), oracle.widened(bits.view(name))
        )
    for fact in "bits", "max", "min", "smallest_normal", "smallest_subnormal":
        assert getattr(qp.format, fact) == float(getattr(limits, fact))


@pytest.mark.parametrize("name", NAMES)
def test_every_boundary_rounds_as_in_ml_dtypes(device, name):
    qp = nq.QParams(name, 1)
    x = probes(qp.format)
    x = x if qp.format.has_nan else x[~np.isnan(x)]
    expected = np.clip(x, qp.format.min, qp.format.max).astype(name)
    codes = device.get(nq.quantize(device.put(x), qp))
    assert (codes.dtype, codes.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("name", NAMES[:4])
def test_without_saturation_overflow_is_as_in_ml_dtypes(device, name):
    qp = nq.QParams(name, 1, saturate=False)
    x = probes(qp.format)
    with np.errstate(all="ignore"):
        assert device.get(nq.quantize(device.put(x), qp)).tobytes() == x.astype(name).tobytes()


def gfloat_description(gfloat, format):
    return gfloat.FormatInfo(
        format.name,
        format.bits,
        format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if format.has_infinity else gfloat.Domain.Finite,
        has_nz=format.specials != "fnuz",
        num_high_nans={"ieee": 2**format.mantissa_bits - 1, "fn": 1}.get(format.specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )


GFLOAT_MODES = {
    "nearest_even": "TiesToEven",
    "nearest_away": "TiesToAway",
    "toward_zero": "TowardZero",
    "floor": "TowardNegative",
    "ceil": "TowardPositive",
}


@pytest.mark.parametrize(
    ("format", "rounding", "saturate"),
    [
        *((nq.float8_e4m3fn, rounding, True) for rounding in GFLOAT_MODES),
        *((nq.float8_e5m2, rounding, False) for rounding in GFLOAT_MODES),
        *((nq.float4_e2m1fn, rounding, True) for rounding in ("nearest_away", "floor")),
        (nq.float8_e4m3fnuz, "ceil", False),
        (nq.float6_e3m2fn, "toward_zero", True),
        *((format, "nearest_even", True) for format in CUSTOM),
    ],
    ids=str,
)
def test_every_boundary_rounds_as_in_gfloat(device, format, rounding, saturate):
    gfloat = pytest.importorskip("gfloat")
    x = probes(format)
    x = x[np.isfinite(x)]
    mode = gfloat.RoundMode[GFLOAT_MODES[rounding]]
    expected = gfloat.round_ndarray(
        gfloat_description(gfloat, format), x.astype(float), mode, saturate
    )
    qp = nq.QParams(format, 1, rounding=rounding, saturate=saturate)
    assert_same(oracle.levels_of(device.get(nq.quantize(device.put(x), qp)), format), expected)


@pytest.mark.parametrize(
    ("format", "rounding", "saturate"),
    [
        (nq.float8_e4m3fn, "nearest_up", True),
        (nq.float8_e4m3fn, "nearest_even", False),
        (nq.float8_e5m2, "floor", False),
        (nq.float4_e2m1fn, "nearest_even", True),
        *((format, "nearest_even", True) for format in CUSTOM),
        *((nq.nf4, rounding, True) for rounding in ROUNDINGS),
    ],
    ids=str,
)
def test_values_and_masks_at_every_boundary(device, format, rounding, saturate):
    check_rounding(
        device, probes(format), nq.QParams(format, 1, rounding=rounding, saturate=saturate)
    )


@pytest.mark.parametrize("format", CUSTOM, ids=str)
def test_every_code_of_a_custom_format(device, format):
    codes = np.arange(2**format.bits).astype(format.dtype)
    values = nq.dequantize(device.put(codes), nq.QParams(format, 1))
    assert_same(device.get(values), oracle.levels_of(codes, format).astype(np.float32))


def test_float64_is_rounded_once(device):
    x = with_neighbours(boundaries(nq.float8_e4m3fn), "float64")
    check_rounding(device, x, nq.QParams("float8_e4m3fn", 1))


@pytest.mark.parametrize("size", [2, 3, 40, 256])
def test_codebooks_of_any_size(device, size):
    format = nq.Codebook(np.sort(np.random.default_rng(0).normal(1, 1, size)))
    check_rounding(device, probes(format), nq.QParams(format, 1))
    values = nq.dequantize(device.put(np.arange(size).astype(np.uint8)), nq.QParams(format, 2))
    assert_same(device.get(values), 2 * np.float32(format.values))


@pytest.mark.parametrize("rounding", [mode for mode in modes.ROUNDINGS if mode != "stochastic"])
def test_the_fields_of_a_rounding_mode_agree(rounding):
    def rounded(x, format, **options):
        return nq.fake_quantize(np.float32(x), nq.QParams(format, 1, rounding=rounding, **options))

    x = [whole + part for whole in range(-3, 3) for part in (0, 0.25, 0.75)]
    assert_same(rounded(x, nq.Codebook(range(-8, 8))), rounded(x, "int4"))
    # The largest float8_e5m2 is 7 steps of 8192.
    steps = np.float32([-7.75, -7.25, 7.25, 7.75])
    overflows = np.isinf(rounded(8192 * steps, "float8_e5m2", saturate=False))
    assert_same(overflows, abs(rounded(steps, "int8")) == 8)
