"""`importance=`: the weighted search for ranges."""

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.calibrating.oracle import weighted_error
from tests.support import assert_same, normal, on_host

COLUMNS = 300
IMPORTANCE = np.random.default_rng(1).lognormal(0, 2, COLUMNS)
SCHEMES = [
    nq.Scheme("int4", "symmetric", block=64, scale_format="bfloat16"),
    nq.Scheme("uint3", block=24),
    nq.Scheme("uint2", "float", axis=0),
    nq.Scheme("int4", "symmetric"),
    nq.Scheme("int3", block=(2, 128)),
    nq.Scheme("int3", axis=1, clip_search=7),
    nq.Scheme(nq.Codebook([-1, -0.2, 0.3, 1]), block=32),
]


def _best_of_the_usual_ranges(w, scheme, importance):
    lo, hi = oracle.minmax(w, scheme.axis, scheme.block)
    errors = []
    for kept in np.linspace(1, 0.5, (scheme.clip_search or 20) + 1, dtype="f4"):
        cut = (hi / 2 - lo / 2) * (1 - kept)
        ends = (lo + cut, hi - cut) if scheme.mapping == "float" else (lo * kept, hi * kept)
        scale, zero = oracle.qparams_for_range(*ends, scheme)
        qp = nq.QParams(scheme.format, scale, zero, axis=scheme.axis, block=scheme.block)
        errors.append(weighted_error(w, qp, importance))
    return np.min(errors, 0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_no_block_is_worse_than_the_oracles_best(device, scheme):
    w = normal((3 if device.name == "ptx" else 19, COLUMNS))
    w[1, 7], w[2, 70] = np.nan, np.inf
    qp = on_host(nq.choose_qparams(device.put(w), scheme, importance=IMPORTANCE), device)
    ours, best = weighted_error(w, qp, IMPORTANCE), _best_of_the_usual_ranges(w, scheme, IMPORTANCE)
    assert (ours <= best * 1.002 + 1e-9).all()
    assert (
        ours.sum()
        < 0.99
        * weighted_error(w, nq.choose_qparams(w, scheme.replace(clip_search=0)), IMPORTANCE).sum()
    )
    assert qp == nq.choose_qparams(w, scheme, importance=IMPORTANCE)


@pytest.mark.parametrize("scheme", [nq.NVFP4, nq.MXFP4, nq.NF4, nq.Scheme("int8", axis=0)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_it_improves_on_the_whole_range(scheme, dtype):
    w = normal((40, COLUMNS), dtype)
    qp, plain = nq.choose_qparams(w, scheme, importance=IMPORTANCE), nq.choose_qparams(w, scheme)
    ours, theirs = (weighted_error(w, each, IMPORTANCE) for each in (qp, plain))
    assert (ours <= theirs * 1.002).all()
    assert ours.sum() < 0.97 * theirs.sum()
    assert_same(nq.quantize_dynamic(w, scheme, importance=IMPORTANCE).codes, nq.quantize(w, qp))
    assert_same(nq.fake_quantize_dynamic(w, scheme, importance=IMPORTANCE), nq.fake_quantize(w, qp))


@pytest.mark.parametrize("scheme", SCHEMES[:5], ids=str)
def test_only_the_ratios_count(scheme):
    w = normal((5, COLUMNS))
    qp = nq.choose_qparams(w, scheme, importance=IMPORTANCE)
    for factor in (2.0**900, 2.0**-900):
        assert nq.choose_qparams(np.asfortranarray(w), scheme, importance=IMPORTANCE * factor) == qp
    ones, zeros = (nq.choose_qparams(w, scheme, importance=[n] * COLUMNS) for n in (1, 0))
    assert ones == zeros


@pytest.mark.parametrize("scheme", SCHEMES[:4], ids=str)
@pytest.mark.parametrize("value", [0, 1e-40, 7, 3e38, np.nan])
def test_odd_blocks_get_usable_scales(scheme, value):
    w = np.full((2, COLUMNS), value, "f4")
    w[1, ::2] *= -1
    qp = nq.choose_qparams(w, scheme, importance=IMPORTANCE)
    assert (np.isfinite(qp.scale) & (qp.scale > 0)).all()
    ours, plain = (weighted_error(w, q, IMPORTANCE) for q in (qp, nq.choose_qparams(w, scheme)))
    assert (ours <= plain * 1.002 + 1e-70).all()


def test_an_mx_block_with_a_nan_keeps_its_nan_scale():
    w = normal((1, 64))
    w[0, 3] = np.nan
    qp = nq.choose_qparams(w, nq.MXFP4, importance=np.ones(64))
    assert np.isnan(qp.scale).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("w", "importance", "message"),
    [
        (np.ones((2, 4)), [1, 2, 3], "a number for each of 4 columns, not 3"),
        (np.ones((2, 2)), [1, -1], "0 or more, not -1.0 at index 1"),
        (np.ones((2, 2)), np.eye(2), "one axis"),
        (1.0, [1], "at least one axis"),
    ],
)
def test_bad_importance(w, importance, message):
    with pytest.raises(ValueError, match=message):
        nq.choose_qparams(w, nq.Scheme("int8"), importance=importance)


def test_an_observer_in_place_of_its_importance():
    w = np.ones((2, 4))
    with pytest.raises(TypeError, match=r"give its \.importance"):
        nq.choose_qparams(w, nq.Scheme("int8"), importance=nq.InputObserver().update(w))
