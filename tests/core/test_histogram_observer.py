import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, normal, permuted, to_torch

UINT8 = nq.Scheme("uint8")
METHODS = ["mse", "percentile", "entropy"]


def counts(x, bins=2048):
    lo, hi = x.min(), x.max()
    index = np.minimum(((x - lo) * bins / (hi - lo)).astype(int), bins - 1)
    return np.bincount(index.ravel(), minlength=bins)


def clipped_range(qp):
    return nq.dequantize(np.array([qp.format.min, qp.format.max]), qp)


def heavy_tailed(size=50_000):
    return np.random.default_rng(0).laplace(size=size).astype(np.float32)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_counts(device, axis):
    x = normal((5, 7, 60))
    observer = nq.HistogramObserver(UINT8.replace(axis=axis))
    observer.update(device.put(x)).update(device.put(permuted(x, (2, 1, 0))))
    expected = counts(x) if axis is None else [counts(part) for part in np.moveaxis(x, axis, 0)]
    np.testing.assert_array_equal(observer.histogram, 2 * np.array(expected))


@pytest.mark.parametrize("shape", [(1, 300_001), (3, 300_001), (90, 3_001)])
def test_counts_across_tasks_and_threads(shape):
    x = normal(shape)
    for batch in x, np.asfortranarray(x):
        observer = nq.HistogramObserver(UINT8.replace(axis=0)).update(batch)
        np.testing.assert_array_equal(observer.histogram, [counts(row) for row in x])


def test_a_growing_range_keeps_every_count_near_its_place(device):
    batches = [normal(3000, seed=n) * n + n for n in (1, 2, 5)]
    observer, merged = nq.HistogramObserver(UINT8), nq.HistogramObserver(UINT8)
    for batch in map(device.put, batches):
        observer.update(batch)
        merged = merged.merge(nq.HistogramObserver(UINT8).update(batch))
    exact = np.cumsum(counts(np.concatenate(batches)))
    for cumulative in np.cumsum(observer.histogram), np.cumsum(merged.histogram):
        assert cumulative[-1] == 9000
        assert (exact[:-4] <= cumulative[2:-2]).all()
        assert (cumulative[2:-2] <= exact[4:]).all()


def test_counts_go_on_beyond_float32():
    observer = nq.HistogramObserver(UINT8).update(np.float32([0, 1]))
    for _ in range(30):
        observer = observer.merge(observer)
    assert observer.update(np.float32([0])).histogram[0] == 2**30 + 1


@pytest.mark.parametrize("method", METHODS)
def test_zeros_and_then_a_range(device, method):
    observer = nq.HistogramObserver(UINT8, method=method)
    for batch in [0, 0], [0, 0], [0, 255]:
        observer.update(device.put(np.float32(batch)))
    assert device.get(observer.qparams().scale) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("seed", range(16))
def test_mse_has_the_bits_of_torchs_search(seed):
    """With a round number of values, the search's quantiles fall exactly on counts."""
    torch = pytest.importorskip("torch")
    theirs, ours = torch.ao.quantization.HistogramObserver(), nq.HistogramObserver(UINT8)
    rng = np.random.default_rng(seed)
    for batch in range(1 + seed % 3):
        x = rng.standard_normal([1000, 50_000, 100_000, 32_768][seed % 4]) * (1 + batch / 5)
        x = np.float32(np.maximum(x, 0) if seed % 5 == 4 else x)
        theirs(to_torch(x))
        ours.update(x)
    scale, zero_point = theirs.calculate_qparams()
    assert ours.qparams() == nq.QParams("uint8", scale.item(), zero_point.item())


@pytest.mark.parametrize(
    "scheme",
    [
        nq.Scheme("uint4"),
        nq.Scheme("int4", "symmetric"),
        nq.Scheme("uint4", "float"),
        nq.Scheme("float4_e2m1fn"),
        nq.Scheme("nf4"),
    ],
    ids=str,
)
def test_mse_comes_close_to_the_best_clipping(scheme):
    x = heavy_tailed()

    def error(qp):
        return np.mean((oracle.fake_quantize(x, qp) - x) ** 2)

    clipped = (oracle.choose(np.clip(x, -limit, limit), scheme) for limit in range(3, 9))
    best = min(error(nq.QParams(scheme.format, *chosen)) for chosen in clipped)
    assert error(nq.choose_qparams(x, scheme)) > 1.4 * best
    assert error(nq.HistogramObserver(scheme).update(x).qparams()) < 1.1 * best


@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentile_keeps_the_middle_of_the_values(percentile):
    x, scheme = heavy_tailed(), nq.Scheme("uint8", "float")
    observer = nq.HistogramObserver(scheme, method="percentile", percentile=percentile).update(x)
    expected = np.percentile(x, [50 - percentile / 2, 50 + percentile / 2])
    np.testing.assert_allclose(
        clipped_range(observer.qparams()), expected, atol=3 * np.ptp(x) / 2048
    )
    assert (observer.min, observer.max) == (x.min(), x.max())


def test_entropy_drops_outliers_but_not_the_bulk():
    def chosen(x):
        return clipped_range(nq.HistogramObserver(UINT8, method="entropy").update(x).qparams())

    bell = normal(50_000)
    for x in np.append(bell, np.float32([-60, 50])), np.append(bell.clip(0), np.float32(50)):
        assert 3 < chosen(x)[1] < 10
    flat = np.random.default_rng(0).uniform(-1, 3, 50_000).astype(np.float32)
    np.testing.assert_allclose(chosen(flat), [-1, 3], atol=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_each_channel_is_searched_as_if_alone(device, method):
    x = heavy_tailed(3000).reshape(3, -1) * np.float32([[1], [0], [1e30]])
    together = nq.HistogramObserver(UINT8.replace(axis=0), method=method).update(device.put(x))
    alone = [nq.HistogramObserver(UINT8, method=method).update(row).qparams().scale for row in x]
    assert_same(device.get(together.qparams().scale), np.array(alone))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "values", [[-3e38, 3e38], [0, 1e-45], [1, 1 + 2**-23], [-7, -5], [1000, 1001]], ids=str
)
def test_awkward_ranges_are_kept(method, values):
    x = np.float32(values * 10)
    for scheme in UINT8, nq.Scheme("nf4"):
        scale = nq.HistogramObserver(scheme, method=method).update(x).qparams().scale
        assert scale == pytest.approx(nq.choose_qparams(x, scheme).scale, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_format": "float8_e8m0fnu"},
        {"scale_format": "float8_e8m0fnu", "scale_rule": "rceil"},
        {"scale_format": "float8_e8m0fnu", "tensor_scale": 1.5},
        {"scale_format": "float8_e5m2"},
        {"rounding": "toward_zero"},
        {"min_scale": 0.7},
    ],
    ids=str,
)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_the_search_judges_ranges_with_all_of_the_schemes_options(format, options):
    x, scheme = normal(20_000) * 1.6, nq.Scheme(format, "symmetric", **options)
    qp = nq.HistogramObserver(scheme).update(x).qparams()
    tried = [nq.choose_qparams(x * kept, scheme) for kept in np.linspace(0.1, 1, 46, dtype="f4")]
    errors = [np.mean((oracle.fake_quantize(x, each) - x) ** 2) for each in (qp, *tried)]
    assert errors[0] <= 1.02 * min(errors[1:])


def test_the_best_power_of_two_for_four_bits():
    scheme = nq.Scheme("int4", "symmetric", scale_format="float8_e8m0fnu")
    assert nq.HistogramObserver(scheme).update(normal(100_000) * 1.6).qparams().scale == 0.5
