"""Scales that round up, and scales from the mean magnitude."""

from pathlib import Path

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.data.make_schemes_file import schemes
from tests.support import assert_same, normal

TERNARY = nq.Scheme(nq.Int.between(-1, 1), "symmetric", scale_from="mean_magnitude")
BINARY = TERNARY.replace(format="int1")


@pytest.mark.parametrize("scale_format", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"])
def test_a_scale_is_the_least_that_covers_its_block(scale_format):
    x = (normal((400, 8), float) * 10 ** np.linspace(-7, 7, 400)[:, None]).astype(np.float32)
    scheme = nq.Scheme("int8", "symmetric", axis=0, scale_format=scale_format, scale_rule="rceil")
    scale = nq.choose_qparams(x, scheme).scale
    assert_same(scale, oracle.choose(x, scheme)[0])
    assert (scale > nq.choose_qparams(x, scheme.replace(scale_rule="floor")).scale).any()


def test_nvfp4_with_scales_rounded_up_has_no_bias():
    x = np.tile(normal((1, 256)), (4096, 1))
    noisy = nq.NVFP4.replace(rounding="stochastic")
    rounded_up = noisy.replace(scale_rule="rceil")
    assert_same(nq.choose_qparams(x, rounded_up).scale, oracle.choose(x, rounded_up)[0])
    bias = [
        abs(nq.fake_quantize_dynamic(x, scheme, seed=0).mean(0, float) - x[0]).max()
        for scheme in (rounded_up, noisy)
    ]
    # Four standard errors of the widest step are 0.03.
    assert bias[0] < 0.03 < bias[1] / 2


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize(
    ("granularity", "axes"), [({}, None), ({"axis": 0}, 1), ({"axis": 1}, 0)], ids=str
)
def test_bitnets_weights(granularity, axes, dtype):
    w = normal((130, 521), dtype)
    mean = abs(w.astype(float)).mean(axes, keepdims=True)
    close = {"rtol": max(2e-7, np.finfo(dtype).eps)}
    binary = nq.fake_quantize_dynamic(w, BINARY.replace(**granularity))
    np.testing.assert_allclose(binary, np.sign(w) * mean, **close)
    codes, qp = nq.quantize_dynamic(w, TERNARY.replace(**granularity))
    np.testing.assert_allclose(qp.scale, mean.squeeze(), rtol=2e-7)
    assert (codes == np.rint(w / mean).clip(-1, 1)).all()


def test_the_mean_skips_what_is_not_finite_and_survives_extremes():
    x = np.float32([[1, -3, np.nan, np.inf], [0, 0, 0, 0], [3e38, -3e38, 3e38, 3e38], [np.nan] * 4])
    scale = nq.choose_qparams(x, TERNARY.replace(axis=0)).scale
    assert_same(scale, np.float32([2, 2**-23, 3e38, 2**-23]))


def test_the_mean_does_not_depend_on_the_order():
    x, scheme = normal((300, 700)) ** 3, TERNARY.replace(block=(100, 64))
    expected = nq.choose_qparams(x, scheme)
    assert nq.choose_qparams(np.asfortranarray(x), scheme) == expected
    assert_same(nq.choose_qparams(x[::-1], scheme).scale[::-1], expected.scale)


def test_a_hessian_moves_the_codes_and_not_the_mean():
    w, x = normal((8, 64)), normal((200, 64), seed=1).cumsum(1)
    plain, fed = (nq.quantize_dynamic(w, TERNARY, hessian=h) for h in (None, x.T @ x))
    assert fed.qparams == plain.qparams
    errors = [((x @ (nq.dequantize(*each) - w).T) ** 2).sum() for each in (fed, plain)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TERNARY.replace(format="int2"), "two or three levels"),
        (lambda: TERNARY.replace(mapping="affine"), "symmetric mapping"),
        (lambda: TERNARY.replace(clip_search=True), "no clip_search"),
        (lambda: TERNARY.replace(scale_from="mean"), "one of range, mean_magnitude"),
        (lambda: nq.MinMaxObserver(TERNARY), "scale_from='range'"),
        (lambda: nq.choose_qparams([1.0], TERNARY, importance=[1]), "importance must be None"),
        (lambda: nq.NVFP4.replace(scale_rule="even"), "scale_rule needs"),
        (lambda: nq.Scheme("int8", scale_rule="rceil"), "any format but float32"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("name", "version"), [("mean", b"5"), ("up", b"5"), ("plain", b"1")])
def test_only_these_schemes_need_a_new_reader(name, version, tmp_path):
    nq.save(tmp_path / "file", {name: schemes()[name]})
    content = (tmp_path / "file").read_bytes()
    assert b'"nbquant_version":"' + version in content
    assert (b"scale_from" in content) == (name == "mean")


def test_a_version_5_file_still_opens():
    assert nq.load(Path(__file__).parents[1] / "data" / "saved_version_5.safetensors") == schemes()
