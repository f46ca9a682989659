"""The families of the steps: each format, mode, dtype, granularity and scheme."""

import contextlib
import ctypes
import platform
import warnings
from unittest import mock

import numpy as np

import nbquant as nq
from nbquant._arithmetic.equation import ARITHMETICS
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._arithmetic.scales import MAPPINGS, SCALE_RULES
from nbquant._backend.device import ROUTINES
from nbquant._base.dtypes import COMPUTE_DTYPE
from nbquant._base.formats import NAMED
from nbquant._values.qparams import SCALE_FORMATS, qparams_from, scaling_of
from nbquant._values.scaling import Chunk
from nbquant.compat import deepspeed, onnx, pytorch
from nbquant.cpu import _caches
from nbquant.cpu._target import TARGET
from tests import oracle
from tests.compat import test_deepspeed
from tests.core.test_histogram_observer import counts
from tests.support import (
    assert_same,
    boundaries,
    levels,
    normal,
    random_qparams,
    tie_heavy,
    with_neighbours,
)
from tests.targets.table import family

#: Rows that end in a partial vector.
SHAPE = (7, 203)
#: Each kind of format, as a constant and as an operand.
KINDS = [nq.int8, nq.float8_e4m3fn, nq.nf4]
VARYING = [
    nq.Int.between(-5, 90),
    nq.Float(4, 3, bias=9),
    nq.Codebook([-3, -1, 0.25, 2, 7]),
    nq.Codebook(np.linspace(-2, 3, 27) ** 3),
    nq.Codebook(np.linspace(-2, 3, 200) ** 3),
]
INTEGERS = [nq.Int(bits, signed) for bits in (8, 16, 32) for signed in (True, False)]
PRESETS = {name: value for name, value in vars(nq).items() if isinstance(value, nq.Scheme)}
#: Which of 64 ties are rounded up with the seed 0, on every machine and in every release.
WENT_UP = np.unpackbits(np.frombuffer(bytes.fromhex("6c447617d0b4fb46"), np.uint8))
GRANULARITIES = {
    "rows": {"axis": 0},
    "columns": {"axis": 1},
    "threes": {"block": 3},
    "tiles": {"block": (2, 40)},
}


@family(format=[*NAMED.values(), *INTEGERS, *VARYING])
def codes(format):
    spots = boundaries(format)
    x = np.append(with_neighbours(spots[:: spots.size // 2000 + 1]), [np.nan, np.inf, -np.inf])
    x, qp = x.astype(np.float32), nq.QParams(format, 1)
    codes = nq.quantize(x, qp)
    values = nq.dequantize(_valid(codes, format), qp)
    yield
    level = oracle.rounded(x, qp)[0]
    assert_same(oracle.levels_of(codes, format), level)
    assert_same(values, oracle.values_of(level, qp, np.float32))


def _valid(codes, format):
    """Codes that `dequantize` accepts even if their kernel did not run."""
    return np.minimum(codes, len(format.values) - 1) if isinstance(format, nq.Codebook) else codes


def _values_and_mask(qp, dtype="float32"):
    x = tie_heavy(qp, SHAPE, dtype)
    y, mask = nq.fake_quantize(x, qp, return_mask=True)
    yield
    assert_same(y, oracle.fake_quantize(x, qp))
    assert_same(mask, oracle.rounded(x, qp)[1])


@family(format=KINDS, rounding=[name for name in ROUNDINGS if name != "stochastic"])
def rounding(format, rounding):
    return _values_and_mask(nq.QParams(format, 0.25, rounding=rounding))


@family(format=KINDS)
def stochastic(format):
    table = levels(format)
    lower, upper = table[-2:]
    x = np.full((8, 8), (lower + upper) / 2, np.float32)
    codes = nq.quantize(x, nq.QParams(format, 1, rounding="stochastic"), seed=0)
    yield
    assert_same(oracle.levels_of(codes, format).ravel(), np.where(WENT_UP, upper, lower))


@family()
def stochastic_chunk():
    """As Dask rounds the chunk that starts at element 9."""
    whole = scaling_of(nq.QParams("int8", 1, rounding="stochastic"))
    part = qparams_from(whole.with_scales(whole.home, whole.scales, chunk=Chunk((64,), 9)))
    codes = nq.quantize(np.full(55, 0.5, np.float32), part, seed=0)
    yield
    np.testing.assert_array_equal(codes, WENT_UP[9:])


@family(arithmetic=ARITHMETICS)
def arithmetic(arithmetic):
    return _values_and_mask(random_qparams(nq.uint8, SHAPE, "float", arithmetic=arithmetic))


@family(dtype=COMPUTE_DTYPE)
def dtype(dtype):
    qp = random_qparams(nq.int16, SHAPE, "int")
    every_half = np.arange(1 << 16, dtype=np.uint16).view(dtype) if dtype.itemsize == 2 else []
    x = np.append(tie_heavy(qp, SHAPE, dtype), np.array(every_half, dtype))
    y = nq.fake_quantize(x, qp)
    yield
    assert_same(y, oracle.fake_quantize(x, qp))


def _dynamic(scheme, shape=SHAPE):
    x = normal(shape) * 3
    codes, qp = nq.quantize_dynamic(x, scheme)
    scale, stored_scale = qp.scale, qp.stored_scale
    yield
    expected_scale, expected_zero = oracle.choose(x, scheme)
    assert_same(scale, expected_scale)
    np.testing.assert_array_equal(qp.zero_point, expected_zero)
    factor = np.float32(1) if qp.tensor_scale is None else qp.tensor_scale
    assert_same(stored_scale.astype(np.float32) * factor, expected_scale)
    assert_same(oracle.levels_of(codes, qp.format), oracle.rounded(x, qp)[0])


@family(name=GRANULARITIES)
def granularity(name):
    """With enough values for several tasks and threads."""
    return _dynamic(nq.Scheme("uint8", **GRANULARITIES[name]), (130, 521))


@family(name=PRESETS)
def preset(name):
    return _dynamic(PRESETS[name], (7, 320))


@family(mapping=MAPPINGS)
def mapping(mapping):
    return _dynamic(nq.Scheme("uint8", mapping, axis=0))


@family(scale_format=SCALE_FORMATS)
def scale_format(scale_format):
    return _dynamic(nq.Scheme("int8", "symmetric", axis=0, scale_format=scale_format))


@family(rule=SCALE_RULES)
def scale_rule(rule):
    return _dynamic(nq.MXFP8.replace(scale_rule=rule), (7, 320))


@family(scale_format=["float8_e4m3fn", "bfloat16"])
def scale_rounded_up(scale_format):
    options = {"scale_format": scale_format, "scale_rule": "rceil"}
    return _dynamic(nq.Scheme("int8", "symmetric", axis=0, **options))


@family()
def mean_magnitude():
    x = normal(SHAPE)
    qp = nq.choose_qparams(x, nq.Scheme("int1", "symmetric", axis=0, scale_from="mean_magnitude"))
    yield
    np.testing.assert_allclose(qp.scale, 2 * abs(x).mean(1, float), rtol=2e-7)


@family()
def clip_search():
    x, plain = normal(SHAPE) ** 3, nq.Scheme("uint8", axis=0)
    qp = nq.choose_qparams(x, plain.replace(clip_search=200))
    yield
    fractions = np.linspace(1, 0.5, 201, dtype=np.float32)[:12]
    tried = [nq.QParams("uint8", *oracle.choose(x * kept, plain), axis=0) for kept in fractions]
    errors = [((oracle.fake_quantize(x, each) - x) ** 2).sum(1) for each in (qp, *tried)]
    assert (errors[0] <= np.min(errors[1:], 0) * (1 + 1e-5)).all()
    assert (errors[0] < errors[1]).any()


@family()
def gradients():
    qp = random_qparams(nq.int8, SHAPE, axis=0)
    x, dy = tie_heavy(qp, SHAPE, edges=[]), normal(SHAPE)
    mask = nq.gradient_mask(x, qp)
    *learned, dscale, dzero = nq.learnable_backward(dy, x, qp)
    slopes = nq.apply_mask(dy, mask), nq.fake_quantize_backward(dy, x, qp), *learned
    yield
    for dx in slopes:
        assert_same(dx, np.where(oracle.rounded(x, qp)[1], dy, 0))
    for total, terms in zip((dscale, dzero), oracle.learnable_terms(dy, x, qp), strict=True):
        assert (abs(total - terms.sum(1)) <= 16 * 2.0**-23 * abs(terms).sum(1)).all()


@family()
def extremes():
    x = tie_heavy(nq.QParams("int8", 1), SHAPE)
    in_pieces = np.append(np.zeros(1 << 16, x.dtype), x)
    ends, whole = nq.minmax(x, axis=0), nq.minmax(in_pieces)
    yield
    assert_same(ends, oracle.minmax(x, axis=0))
    assert_same(whole, oracle.minmax(in_pieces))


@family()
def observers():
    first, second = normal(SHAPE), normal(SHAPE, seed=1)
    scheme = nq.Scheme("uint8", axis=0)
    # Kernels that did not run leave counts to warn of.
    with warnings.catch_warnings(action="ignore"):
        histogram = nq.HistogramObserver(scheme).update(first).update(first)
        moving = nq.MovingAverageObserver(scheme, 0.25).update(first).update(second)
    yield
    np.testing.assert_array_equal(histogram.histogram, [2 * counts(row) for row in first])
    old, new = first.max(1), second.max(1)
    assert_same(moving.max, old + 0.25 * (new - old))


@family(formula=["symmetric", "asymmetric"])
def ds_quantize(formula):
    x = normal(SHAPE)
    y = deepspeed.ds_quantize(x.copy(), 7, 4, asymmetric=formula == "asymmetric")
    yield
    assert_same(y, getattr(test_deepspeed, formula)(x, 7, 4))


@family()
def torch_fake_quantize():
    qp = nq.QParams(nq.Int.between(0, 100), 0.3, 40, arithmetic="reciprocal")
    x = tie_heavy(qp, SHAPE)
    y = pytorch.fake_quantize_per_tensor_affine(x, 0.3, 40, 0, 100)
    yield
    assert_same(y, oracle.fake_quantize(x, qp))


@family()
def streaming_stores():
    codes, out = np.arange(5001).astype(np.int8), np.empty(5002, np.float32)[1:]
    with (
        mock.patch.object(_caches, "_STREAMED_BYTES", 0),
        mock.patch.object(TARGET, "streams"),
        mock.patch.dict(ROUTINES, clear=True),
    ):
        nq.dequantize(codes, nq.QParams("int8", 3), out=out)
    yield
    assert_same(out, codes * np.float32(3))


@contextlib.contextmanager
def flushing_to_zero():
    """Sets the thread's mode through glibc's `fenv_t`."""
    word, flush = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    library, usual, flushing = ctypes.CDLL("libm.so.6"), *((ctypes.c_uint32 * 8)() for _ in "ab")
    for environment in usual, flushing:
        library.fegetenv(environment)
    flushing[word] |= flush
    library.fesetenv(flushing)
    try:
        yield
    finally:
        library.fesetenv(usual)


@family()
def float_mode():
    x, entries = np.float32([1e-40, 2e-40]), [0, 0.9e-40, 1.9e-40, 1, 2]
    scale = np.float32(1e-41)
    with flushing_to_zero():
        codes = nq.quantize(x, nq.QParams("int8", 1e-41))
        places = nq.quantize(x, nq.QParams(nq.Codebook(entries), 1))
        by_onnx = onnx.quantize_linear(x, scale, np.int8(0))
        flushed = x * 1
    yield
    assert [each.tolist() for each in (codes, by_onnx, places)] == [[10, 20], [10, 20], [1, 2]]
    assert not flushed.view(np.uint32).any(), "the caller's mode was not restored"
