"""`hessian=`, for qparams and for layouts."""

import gguf
import numpy as np
import pytest

import nbquant as nq
from nbquant._interop import algebra
from nbquant.cpu import _launch
from tests import oracle
from tests.calibrating.oracle import hessian_of, inputs, output_error, with_feedback
from tests.layouts.searched import kind_of, read_by_gguf
from tests.support import assert_same, normal, on_host, strided

#: More than a tile, and no multiple of a vector.
COLUMNS = 150
H = hessian_of(inputs(600, COLUMNS))
INT4 = nq.Scheme("int4", "symmetric", block=32)
GGUF = [name for name in nq.LAYOUTS if not name.startswith("rowwise")]


@pytest.mark.parametrize(
    ("scheme", "rows"),
    [
        (INT4, (19,)),
        (nq.Scheme("uint3", axis=0), (3,)),
        (nq.Scheme("uint4", "float"), (3,)),
        (nq.Scheme("int4", axis=-1), (24,)),
        (nq.Scheme("int4", block=(None, 2, 40)), (2, 3)),
        (nq.Scheme("int4", "symmetric", axis=1), (2, 3)),
        (nq.Scheme("int4", rounding="floor", block=16), ()),
        (nq.Scheme(nq.Codebook([-1, -0.3, 0.1, 0.4, 1]), block=64), (3,)),
        (nq.NVFP4, (3,)),
        (nq.MXFP4, (3,)),
    ],
    ids=str,
)
def test_it_is_optimal_brain_quantization(device, scheme, rows):
    w = normal((*rows, COLUMNS), "f8")
    qp = nq.choose_qparams(w, scheme)
    codes = device.get(nq.quantize(device.put(w), qp, hessian=device.put(H)))
    expected = with_feedback(w, H, lambda x: oracle.fake_quantize(x, qp))
    assert_same(nq.dequantize(codes, qp, "f8") + 0.0, expected + 0.0)
    assert (
        output_error(w, expected, H).sum() < 0.5 * output_error(w, nq.fake_quantize(w, qp), H).sum()
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrower_floats_are_as_good_as_the_oracle(device, dtype):
    w = normal((20, COLUMNS), dtype)
    codes, qp = nq.quantize_dynamic(device.put(w), INT4, hessian=device.put(H.astype("f4")))
    qp = on_host(qp, device)
    expected = with_feedback(w, H, lambda x: oracle.fake_quantize(x, qp))
    # One code that falls the other way changes the rest of its row.
    is_same = np.isclose(nq.dequantize(device.get(codes), qp), expected).all(1)
    assert is_same.sum() >= 18
    values = nq.fake_quantize_dynamic(device.put(w), INT4, hessian=device.put(H.astype("f4")))
    assert_same(device.get(values), nq.dequantize(device.get(codes), qp, dtype))


@pytest.mark.parametrize("scheme", [INT4, nq.NF4, INT4.replace(rounding="stochastic")], ids=str)
def test_the_dynamic_functions_choose_by_the_diagonal_and_then_quantize(scheme):
    w = normal((5, COLUMNS))
    qp = nq.choose_qparams(w, scheme, importance=np.diag(H))
    codes = nq.quantize(w, qp, hessian=H, seed=1)
    dynamic = nq.quantize_dynamic(w, scheme, hessian=H, seed=1)
    assert dynamic.qparams == qp
    assert_same(dynamic.codes, codes)
    assert_same(nq.fake_quantize_dynamic(w, scheme, hessian=H, seed=1), nq.dequantize(codes, qp))
    flat = nq.quantize_dynamic(w, scheme, hessian=H, importance=np.ones(COLUMNS)).qparams
    assert flat == nq.choose_qparams(w, scheme, importance=np.ones(COLUMNS)) != qp


def test_the_sweep_foresees_stochastic_noise(device):
    w, scheme = normal((4, COLUMNS), "f8"), INT4.replace(rounding="stochastic")
    qp = nq.choose_qparams(w, scheme)
    codes = device.get(nq.quantize(device.put(w), qp, hessian=device.put(H), seed=5))
    expected = with_feedback(w, H, lambda x: nq.fake_quantize(x, qp, seed=5))
    assert_same(nq.dequantize(codes, qp, "f8"), expected)
    unseeded = nq.fake_quantize_dynamic(w, scheme, hessian=H)
    assert output_error(w, unseeded, H).sum() < 2 * output_error(w, expected, H).sum()


def _hard_hessians():
    x = inputs(600, COLUMNS)
    yield "one row", hessian_of(x[:1])
    yield "few rows", hessian_of(x[:20])
    yield "dead columns", hessian_of(x * (np.arange(COLUMNS) % 3 > 0))
    yield "equal columns", np.ones((COLUMNS, COLUMNS))
    yield "an outlier", hessian_of(x * np.where(np.arange(COLUMNS) == 7, 1e6, 1))
    yield "huge", H * 1e300
    yield "tiny", H * 1e-300
    yield "huge in float32", (H * (3e38 / H.max())).astype("f4")
    yield "subnormal in float32", (H * (1e-39 / H.max())).astype("f4")
    yield "in bfloat16", hessian_of(x[:20]).astype("bfloat16")
    yield "one triangle", 2 * np.triu(H) - np.diag(np.diag(H))


@pytest.mark.parametrize(
    ("name", "hessian"), [*_hard_hessians()], ids=lambda v: v if isinstance(v, str) else ""
)
@pytest.mark.parametrize("scheme", [INT4, nq.Scheme("int2", axis=0)], ids=str)
def test_no_row_is_worse_than_with_plain_rounding(name, hessian, scheme):
    w = normal((200, COLUMNS))
    qp = nq.choose_qparams(w, scheme)
    # Some rows have weights that the scales cannot reach, and some need no rounding.
    w[:20] *= 30
    w[20:30] = nq.fake_quantize(w, qp)[20:30]
    values = nq.dequantize(nq.quantize(w, qp, hessian=hessian), qp)
    exact = hessian.astype("f8") / float(hessian.max())
    ours, plain = (output_error(w, v, exact) for v in (values, nq.fake_quantize(w, qp)))
    assert (ours <= plain + 1e-5 * abs(plain)).all()
    assert np.median(ours[30:] / plain[30:]) < (1.01 if name == "an outlier" else 0.7)


def test_a_row_that_feedback_would_harm_is_rounded_plainly():
    w, hessian = normal((3000, 3), "f8"), hessian_of(inputs(9, 3))
    qp = nq.QParams("int2", 1.0)
    values, plain = (
        nq.dequantize(nq.quantize(w, qp, hessian=hessian), qp, "f8"),
        nq.fake_quantize(w, qp),
    )
    assert (values != plain).any()
    assert (output_error(w, values, hessian) <= output_error(w, plain, hessian)).all()


def test_rows_whose_gain_is_in_doubt_are_weighed_to_the_last_column():
    """Three columns decide for most rows. The others are left, for two more tiles."""
    w, hessian = normal((600, 300), "f8"), 1e-4 * hessian_of(inputs(900, 300))
    hessian[:3, :3] += hessian_of(inputs(9, 3))
    qp = nq.QParams("int2", 1.0)
    expected = with_feedback(w, hessian, lambda x: np.clip(x.round(), -2, 1))
    assert 0 < (expected == nq.fake_quantize(w, qp)).all(1).sum() < len(w) // 4
    assert_same(nq.dequantize(nq.quantize(w, qp, hessian=hessian), qp, "f8"), expected + 0.0)


@pytest.mark.parametrize("hessian", [np.zeros((COLUMNS, COLUMNS)), np.diag(np.diag(H))])
def test_columns_with_nothing_in_common_are_rounded_plainly(hessian):
    w = normal((5, COLUMNS))
    qp = nq.choose_qparams(w, INT4)
    assert_same(nq.quantize(w, qp, hessian=hessian), nq.quantize(w, qp))


def test_weights_that_are_not_finite_spoil_no_others(device):
    w, qp = normal((3, COLUMNS)), nq.QParams("float8_e5m2", 0.01, saturate=False)
    w[0, 5], w[1, 9], w[2, 3] = np.nan, -np.inf, 3e38
    codes = device.get(nq.quantize(device.put(w), qp, hessian=device.put(H)))
    values, plain = nq.dequantize(codes, qp), nq.fake_quantize(w, qp)
    is_plain = np.isfinite(plain)
    assert_same(values[~is_plain], plain[~is_plain])
    ours, theirs = (output_error(*np.where(is_plain, (w, v), 0), H) for v in (values, plain))
    assert (ours < 0.5 * theirs).all()


@pytest.mark.parametrize("name", GGUF)
def test_a_layout_keeps_its_scales_and_gets_the_oracles_codes(device, name):
    if device.name == "ptx" and name not in ("q4_1", "mxfp4", "q3_k"):
        return
    block = gguf.GGML_QUANT_SIZES[kind_of(name)][0]
    w, hessian = normal((3, 256)), hessian_of(inputs(900, 256))
    data = device.get(nq.encode(device.put(w), name, hessian=device.put(hessian)))
    plain = nq.encode(w, name, importance=None if name == "mxfp4" else np.diag(hessian))
    choices = _values_of_all_codes(plain, name, block)

    def nearest(x):
        return np.take_along_axis(choices, abs(choices - x).argmin(0)[None], 0)[0]

    values = read_by_gguf(data, name)
    assert (values == choices).any(0).all()
    assert np.isclose(values, with_feedback(w, hessian, nearest)).all(1).sum() >= 2
    ours, theirs = (output_error(w, v, hessian) for v in (values, read_by_gguf(plain, name)))
    assert (ours < 0.5 * theirs).all()


#: The bytes of a block that hold its codes, lowest bits first, as in ggml's structs.
_CODES = {
    **dict.fromkeys(("q8_0", "q4_0", "iq4_nl"), ((2, None),)),
    **{"mxfp4": [(1, None)], "q4_1": [(4, None)], "iq4_xs": [(8, None)], "q4_k": [(16, None)]},
    **{"q5_0": [(6, None), (2, 6)], "q5_1": [(8, None), (4, 8)], "q5_k": [(48, None), (16, 48)]},
    **{"q2_k": [(16, 80)], "q3_k": [(32, 96), (0, 32)], "q6_k": [(0, 128), (128, 192)]},
}


def _values_of_all_codes(data, name, block):
    """What gguf-py reads if every code is set to each value in turn."""
    low = {"q8_0": range(-127, 128), "q2_k": range(0, 256, 0x55), "q3_k": range(0, 256, 0x55)}
    high = range(0, 256, 0x55 if name == "q6_k" else 0xFF) if _CODES[name][1:] else [0]
    found = []
    for fill in ((a % 256, b) for a in low.get(name, range(0, 256, 0x11)) for b in high):
        blocks = data.reshape(len(data), 256 // block, -1).copy()
        for (start, stop), byte in zip(_CODES[name], fill, strict=False):
            blocks[..., start:stop] = byte
        found.append(read_by_gguf(blocks.reshape(data.shape), name))
    return np.array(found, np.float64)


def test_any_strides_and_out_give_the_same_codes():
    w = normal((6, 160))
    hessian, qp = hessian_of(inputs(400, 160)), nq.choose_qparams(w, INT4)
    codes, data = nq.quantize(w, qp, hessian=hessian), nq.encode(w, "q4_0", hessian=hessian)
    values = nq.fake_quantize_dynamic(w, INT4, hessian=hessian)
    for odd in (np.asfortranarray, strided, lambda a: a.astype(a.dtype.newbyteorder())):
        x, h = odd(w), odd(hessian)
        assert_same(nq.quantize(x, qp, hessian=h, out=np.empty_like(codes, order="F")), codes)
        assert_same(nq.encode(x, "q4_0", hessian=h, out=np.empty_like(data)), data)
        assert_same(nq.dequantize(*nq.quantize_dynamic(x, INT4, hessian=h)), values)
        assert_same(nq.fake_quantize_dynamic(x, INT4, hessian=h, out=x).astype("f4"), values)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_weights(shape):
    w, hessian = np.zeros(shape, "f4"), np.eye(shape[1])
    assert nq.quantize_dynamic(w, INT4, hessian=hessian).codes.shape == shape
    assert nq.encode(w, "q8_0", hessian=hessian).shape == (shape[0], shape[1] // 32 * 34)


def test_layers_that_share_an_observer_share_its_factorization(monkeypatch):
    calls, cholesky = [], algebra.Algebra.cholesky
    monkeypatch.setattr(algebra.Algebra, "cholesky", lambda *a: calls.append(1) or cholesky(*a))
    x, w = inputs(600, COLUMNS), normal((4, COLUMNS), "f8")
    stats, qp = nq.InputObserver(hessian=True).update(x[:300]), nq.choose_qparams(w, INT4)
    for weight in (-w, w):
        codes = nq.quantize(weight, qp, hessian=stats)
    assert len(calls) == 1
    # Its damping is the number of columns over that of rows.
    expected = with_feedback(w, hessian_of(x[:300]), lambda v: oracle.fake_quantize(v, qp), 0.5)
    assert_same(nq.dequantize(codes, qp, "f8"), expected)
    assert (nq.quantize(w, qp, hessian=stats.update(x[300:])) != codes).any()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("hessian", "error", "message"),
    [
        (np.eye(31), ValueError, r"for each column of x, of shape \(2, 32\), not shape \(31, 31\)"),
        (np.ones(32), ValueError, r"square matrix, not of shape \(32,\)"),
        (np.eye(32, dtype=int), TypeError, "hessian must be an array of"),
        (np.where(np.eye(32), 1, np.nan), ValueError, "hessian must be finite"),
        (-np.eye(32), ValueError, "no negative diagonal, not -1.0 at index 0"),
        (np.where(np.eye(32), 1.0, -1), ValueError, "positive semi-definite"),
        (nq.InputObserver().update(np.ones(32)), ValueError, "hessian=True"),
        (nq.InputObserver(hessian=True), ValueError, "must see data first"),
    ],
)
def test_a_bad_hessian_is_refused_before_anything_is_written(hessian, error, message):
    w = normal((2, 32))
    for function, how, out in (
        (nq.quantize, nq.QParams("int8", 0.1), np.ones(w.shape, "i1")),
        (nq.fake_quantize_dynamic, INT4, np.ones_like(w)),
        (nq.encode, "q8_0", np.ones((2, 34), "u1")),
    ):
        with pytest.raises(error, match=message):
            function(w, how, hessian=hessian, out=out)
        assert (out == 1).all()


def test_kernels_leave_the_cores_to_blas_and_get_them_back_after_a_refusal(monkeypatch):
    held = []
    monkeypatch.setattr(algebra.Algebra, "cholesky", lambda *a: held.append(_launch._POOL.locked()))
    with pytest.raises(ValueError, match="semi-definite"):
        nq.quantize_dynamic(normal((2, COLUMNS)), INT4, hessian=H)
    assert set(held) == {True}
    assert not _launch._POOL.locked()


def test_other_refusals():
    with pytest.raises(ValueError, match="hessian must be None for rowwise8"):
        nq.encode(normal((2, 32)), "rowwise8", hessian=np.eye(32))
    with pytest.raises(ValueError, match=r"row 1 of x must be finite"):
        nq.encode([[1.0] * 32, [np.nan] * 32], "q4_0", hessian=np.eye(32))
    with pytest.raises(ValueError, match="scale must have shape"):
        nq.quantize(normal((2, 32)), nq.QParams("int8", [1.0] * 3, axis=0), hessian=np.eye(32))
    with pytest.raises(ValueError, match=r"of shape \(\)"):
        nq.quantize(1.0, nq.QParams("int8", 1.0), hessian=np.eye(1))
