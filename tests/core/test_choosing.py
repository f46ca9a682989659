"""How schemes turn data into qparams."""

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, check_chosen, normal, on_host, to_torch

FLOAT32_MAX = float(np.finfo(np.float32).max)


def rows(dtype="float32"):
    """Two-sided, one-sided, constant, zero and tiny rows, and some that are not all finite."""
    x = normal((40, 50), float) * 10 ** np.linspace(-9, 3, 40)[:, None]
    x[20::5], x[21::5] = abs(x[20::5]) + 1, -abs(x[21::5])
    x[0], x[1], x[2], x[3] = 0, 2.5, -2.5, np.nan
    x[30:33, 7] = np.nan, np.inf, -np.inf
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("format", "mapping", "dtype", "options"),
    [
        *(("int8", mapping, "float32", {}) for mapping in ("affine", "symmetric", "float")),
        *(("uint8", mapping, "float32", {}) for mapping in ("affine", "symmetric", "float")),
        ("int8", "affine", "float16", {}),
        ("int8", "symmetric", "bfloat16", {}),
        ("int8", "affine", "float64", {}),
        ("int8", "affine", "float32", {"reduce_range": True}),
        ("uint8", "symmetric", "float32", {"reduce_range": True}),
        ("int8", "symmetric", "float32", {"min_scale": 1e-12}),
        ("int8", "affine", "float32", {"scale_format": "float16"}),
        ("int8", "symmetric", "float32", {"scale_format": "bfloat16"}),
        ("int8", "symmetric", "float32", {"scale_format": "float8_e4m3fn"}),
        (nq.Int(8, narrow=True), "symmetric", "float32", {}),
        ("uint1", "affine", "float32", {}),
        ("int32", "affine", "float32", {}),
        ("float8_e4m3fn", None, "float32", {}),
        ("float8_e4m3fn", "float", "float32", {}),
        (nq.Codebook([-3, 0, 1]), None, "float32", {}),
    ],
    ids=str,
)
def test_the_formulas(device, format, mapping, dtype, options):
    x, scheme = rows(dtype), nq.Scheme(format, mapping, axis=0, **options)
    check_chosen(device, nq.choose_qparams(device.put(x), scheme), x, scheme)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        (nq.Scheme("int8", axis=0), "float32"),
        (nq.Scheme("uint4", "float", block=16, rounding="floor"), "bfloat16"),
        (nq.Scheme("int4", "symmetric", block=(8, 20), scale_format="float16"), "float16"),
        (nq.Scheme("float8_e4m3fn", axis=1), "float64"),
    ],
    ids=str,
)
def test_dynamic_functions_equal_choosing_and_then_applying(device, scheme, dtype):
    x = rows(dtype)
    codes, qp = nq.quantize_dynamic(device.put(x), scheme)
    qp = check_chosen(device, qp, x, scheme)
    assert (qp.axis, qp.block, qp.rounding) == (scheme.axis, scheme.block, scheme.rounding)
    assert_same(oracle.levels_of(device.get(codes), qp.format), oracle.rounded(x, qp)[0])
    y = nq.fake_quantize_dynamic(device.put(x), scheme)
    assert_same(device.get(y), oracle.fake_quantize(x, qp))


@pytest.mark.parametrize(
    ("format", "mapping", "dtype", "qscheme"),
    [
        ("int8", "affine", "qint8", "per_channel_affine"),
        ("int8", "symmetric", "qint8", "per_channel_symmetric"),
        ("uint8", "affine", "quint8", "per_channel_affine"),
        ("uint8", "symmetric", "quint8", "per_channel_symmetric"),
        ("uint8", "float", "quint8", "per_channel_affine_float_qparams"),
    ],
)
def test_the_bits_of_torchs_observers(device, format, mapping, dtype, qscheme):
    torch = pytest.importorskip("torch")
    x = np.concatenate([np.nan_to_num(rows(), posinf=1, neginf=1), normal((500, 50))])
    theirs = torch.ao.quantization.PerChannelMinMaxObserver(
        dtype=getattr(torch, dtype), qscheme=getattr(torch, qscheme)
    )
    theirs(to_torch(x))
    scale, zero_point = theirs.calculate_qparams()
    qp = nq.choose_qparams(device.put(x), nq.Scheme(format, mapping, axis=0))
    assert_same(device.get(qp.scale), scale.numpy())
    np.testing.assert_array_equal(device.get(qp.zero_point), zero_point.numpy())


def test_the_float_mapping_uses_all_of_a_signed_format(device):
    x = device.put(np.float32([[3, 5, 9]]))
    codes = nq.quantize_dynamic(x, nq.Scheme("int8", "float", axis=0)).codes
    assert device.get(codes).tolist() == [[-128, -43, 127]]


def test_minmax_puts_negative_zero_first_in_any_order(device):
    lo, hi = nq.minmax(device.put(np.float32([[0.0, -0.0], [-0.0, 0.0]])), axis=0)
    assert_same(device.get(lo), np.float32([-0.0, -0.0]))
    assert_same(device.get(hi), np.float32([0.0, 0.0]))


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((nq.Scheme("int8", mapping), "float32") for mapping in ("affine", "symmetric", "float")),
        (nq.Scheme("int8"), "float64"),
        (nq.Scheme("int8", "float"), "float64"),
        (nq.Scheme("uint1"), "float32"),
        (nq.Scheme("int8", scale_format="float16"), "float32"),
        (nq.Scheme("int8", "symmetric", scale_format="bfloat16"), "float32"),
        (nq.Scheme("int8", "float", scale_format="float8_e8m0fnu"), "float32"),
        (nq.Scheme("float8_e4m3fn"), "float32"),
        (nq.Scheme("float8_e4m3fn", "float"), "float32"),
        (nq.MXFP4, "float32"),
        (nq.MXINT8, "float32"),
        (nq.NVFP4, "float32"),
        (nq.NVFP4, "float64"),
        (nq.NF4, "float32"),
    ],
    ids=str,
)
def test_any_finite_block_gets_a_usable_scale(device, scheme, dtype):
    limits = np.finfo(dtype)
    ends = [0, limits.smallest_subnormal, 1e-38, 1e-7, 1, 3e38, FLOAT32_MAX, limits.max]
    for end in ends:
        x = np.array([[0, 0], [1, 1], [-1, -1], [-1, 1], [0, 1], [0.999, 1]], dtype) * np.array(
            end, dtype
        )
        chosen = nq.choose_qparams(
            device.put(x), scheme if scheme.block else scheme.replace(axis=0)
        )
        qp = on_host(chosen, device)
        assert (np.isfinite(qp.scale) & (qp.scale > 0)).all()
        y = oracle.fake_quantize(x, qp)
        assert not np.isnan(y).any()
        assert (y[0] == 0).all()
        if 1 <= end <= 3e38 and scheme.scale_format == "float32" and scheme.format.bits > 1:
            np.testing.assert_allclose(y, x, atol=0.04 * end)


def squared_errors(x, qp):
    errors = (oracle.fake_quantize(x, qp).astype(float) - x) ** 2
    return oracle.per_block(np.sum, errors, qp.axis, qp.block)


@pytest.mark.parametrize("mapping", ["affine", "symmetric"])
def test_clip_search_finds_the_best_of_its_ranges(device, mapping):
    x = np.random.default_rng(0).laplace(size=(8, 300)).astype(np.float32)
    plain = nq.Scheme("int4", mapping, block=128)
    candidates = [
        nq.QParams("int4", *oracle.choose(x * np.float32(kept), plain), block=128)
        for kept in np.linspace(1, 0.5, 11)
    ]
    errors = np.array([squared_errors(x, qp) for qp in candidates])
    qp = on_host(nq.choose_qparams(device.put(x), plain.replace(clip_search=10)), device)
    np.testing.assert_allclose(squared_errors(x, qp), errors.min(0), rtol=1e-5)
    assert errors.argmin(0).min() < errors.argmin(0).max(), "every block has the same best range"


@pytest.mark.parametrize(
    "scheme", [nq.Scheme("uint4", "float", block=64), nq.NVFP4, nq.MXFP4], ids=str
)
def test_clip_search_never_makes_a_block_worse(device, scheme):
    x = normal((8, 128)) * 10 ** np.float32([[-30], [-3], [0], [0], [0], [0], [0], [1]])
    x[2], x[3], x[4] = 0, x[3] + 1000, x[4] + 30_000
    searching = scheme.replace(clip_search=True)
    codes, qp = nq.quantize_dynamic(device.put(x), searching)
    qp, plain = on_host(qp, device), on_host(nq.choose_qparams(device.put(x), scheme), device)
    assert (squared_errors(x, qp) <= squared_errors(x, plain) * (1 + 1e-5)).all()
    assert nq.choose_qparams(device.put(x), searching) == qp
    assert_same(oracle.levels_of(device.get(codes), qp.format), oracle.rounded(x, qp)[0])


def test_clip_search_skips_what_is_not_finite_and_needs_no_seed(device):
    x, scheme = normal(200), nq.Scheme("int4", clip_search=True)
    dirty = device.put(np.append(x, np.float32([np.nan, np.inf])))
    qp = nq.choose_qparams(dirty, scheme.replace(rounding="stochastic"))
    assert_same(device.get(qp.scale), device.get(nq.choose_qparams(device.put(x), scheme).scale))


@pytest.mark.parametrize(
    "scheme",
    [
        nq.Scheme("int1", "symmetric"),
        nq.Scheme("uint1", "symmetric"),
        nq.Scheme(nq.Int.between(6, 7), "symmetric"),
        nq.Scheme("int2", "symmetric", reduce_range=True),
    ],
    ids=str,
)
def test_two_symmetric_codes_are_a_sign(device, scheme):
    x = device.put(np.float32([-3, -0.5, 0.25, 3]))
    observed = nq.MinMaxObserver(scheme).update(x).qparams()
    for y in nq.fake_quantize_dynamic(x, scheme), nq.fake_quantize(x, observed):
        assert device.get(y).tolist() == [-3, -3, 3, 3]


def test_two_symmetric_codes_need_a_float32_between_them():
    with pytest.raises(ValueError, match=r"the middle of .* must be a float32"):
        nq.choose_qparams([1.0], nq.Scheme(nq.Int.between(2**25, 2**25 + 1), "symmetric"))
