"""The families of calibration: moments, the weighted search, and error feedback."""

import contextlib
import warnings
import zlib
from unittest import mock

import numpy as np

import nbquant as nq
from nbquant._interop.algebra import Algebra
from tests import oracle
from tests.calibrating.oracle import hessian_of, inputs, output_error, weighted_error, with_feedback
from tests.layouts import searched
from tests.support import assert_same, normal
from tests.targets.table import family

_SCHEMES = {
    "groups": nq.Scheme("int4", block=32),
    "rows": nq.Scheme("nf4", axis=0),
    "tiles": nq.Scheme("int3", "symmetric", block=(4, 64)),
    "nvfp4": nq.NVFP4,
}
#: These hold every CPU to the same scales.
_CHECKSUMS = {"groups": 0xA91EEE30, "rows": 0xA87CE9CB, "tiles": 0x71EC86CF, "nvfp4": 0xB4FF6E3B}


def _with_any_hessian():
    """Where kernels are not run, the matrix that they arrange may be anything."""
    cholesky = Algebra.cholesky

    def or_identity(algebra, matrix, damping):
        lower = cholesky(algebra, matrix, damping)
        return np.eye(len(matrix), dtype=matrix.dtype) if lower is None else lower

    return mock.patch.object(Algebra, "cholesky", or_identity)


@family()
def sums_of_squares():
    x = normal((37, 21))
    stats = nq.InputObserver()
    # Where kernels are not run, the sums may be anything, and are then refused.
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        stats.update(x)
    yield
    np.testing.assert_allclose(stats.importance, np.mean(x.astype("f8") ** 2, 0), rtol=1e-7)


@family(name=_SCHEMES)
def weighted_ranges(name):
    w, importance = searched.weights_and_importance(19, 300)
    qp = nq.choose_qparams(w, _SCHEMES[name], importance=importance)
    plain = nq.choose_qparams(w, _SCHEMES[name])
    yield
    assert (
        weighted_error(w, qp, importance).sum() < 0.9 * weighted_error(w, plain, importance).sum()
    )
    assert zlib.crc32(qp.scale.tobytes()) == _CHECKSUMS[name]


@family(format=["int4", "float4_e2m1fn", "nf4"])
def feedback(format):
    w, hessian = normal((19, 140), "f8"), hessian_of(inputs(400, 140))
    qp = nq.QParams(format, np.full(19, 2.5 if format == "nf4" else 0.4), axis=0)
    with _with_any_hessian():
        codes = nq.quantize(w, qp, hessian=hessian)
    yield
    expected = with_feedback(w, hessian, lambda x: oracle.fake_quantize(x, qp))
    assert_same(oracle.values_of(oracle.levels_of(codes, qp.format), qp, "f8"), expected)


@family(name=["mxfp4", "q4_0", "q8_0", "iq4_nl", "q2_k"])
def feedback_in_layouts(name):
    w, hessian = normal((19, 256)), hessian_of(inputs(600, 256))
    with _with_any_hessian():
        data, plain = nq.encode(w, name, hessian=hessian), nq.encode(w, name)
    yield
    ours, theirs = (output_error(w, searched.read_by_gguf(d, name), hessian) for d in (data, plain))
    assert (ours < theirs).all()
    assert ours.sum() < 0.5 * theirs.sum()
