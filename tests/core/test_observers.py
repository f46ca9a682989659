import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, check_chosen, normal, permuted, to_torch

KINDS = [nq.MinMaxObserver, nq.MovingAverageObserver, nq.HistogramObserver]
every_kind = pytest.mark.parametrize("kind", KINDS)
mergeable = pytest.mark.parametrize("kind", [nq.MinMaxObserver, nq.HistogramObserver])
UINT8, ROWS = nq.Scheme("uint8"), nq.Scheme("uint8", axis=0)


def assert_same_state(actual, expected):
    np.testing.assert_equal(actual.state_dict(), expected.state_dict())


# PyTorch's test of its per-channel observers: the input, and its results for each axis.
X = np.float32([[[[1, 2], [2, 2.5]], [[3, 4], [4.5, 6]]], [[[-4, -3], [5, 5]], [[6, 3], [7, 8]]]])
MINIMA = [[1, -4], [-4, 3], [-4, 2], [-4, -3]]
MAXIMA = [[6, 8], [5, 8], [6, 8], [7, 8]]
RANGES = {
    "symmetric": [[12, 16], [10, 16], [12, 16], [14, 16]],
    "affine": [[6, 12], [9, 8], [10, 8], [11, 11]],
    "float": [[5, 12], [9, 5], [10, 6], [11, 11]],
}
UINT8_ZERO_POINTS = {
    "symmetric": [[128, 128]] * 4,
    "affine": [[0, 85], [113, 0], [102, 0], [93, 70]],
    "float": [[-51, 85], [113.33, -153], [102, -85], [92.73, 69.55]],
}


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("mapping", RANGES)
@pytest.mark.parametrize("format", ["uint8", "int8"])
@pytest.mark.parametrize("axis", range(4))
def test_pytorchs_per_channel_table(device, tmp_path, axis, format, mapping, reduce_range):
    scheme = nq.Scheme(format, mapping, axis=axis, reduce_range=reduce_range)
    zero_point = np.array(UINT8_ZERO_POINTS[mapping][axis])
    if reduce_range:
        zero_point = zero_point * 127 / 255 if mapping == "float" else zero_point // 2
    zero_point -= (format == "int8") * (64 if reduce_range else 128)
    scale = np.divide(RANGES[mapping][axis], 127 if reduce_range else 255)
    average = nq.MovingAverageObserver(scheme, 0.5).update(device.put(X / 2))
    for observer in (
        nq.MinMaxObserver(scheme).update(device.put(X)),
        average.update(device.put(X * 1.5)),
    ):
        assert device.get(observer.min).tolist() == MINIMA[axis]
        assert device.get(observer.max).tolist() == MAXIMA[axis]
        qp = observer.qparams()
        np.testing.assert_allclose(device.get(qp.scale), scale, rtol=1e-6)
        np.testing.assert_allclose(device.get(qp.zero_point), zero_point, atol=0.005)
        nq.save(tmp_path / "state", observer.state_dict())
        assert type(observer)(scheme).load_state_dict(nq.load(tmp_path / "state")).qparams() == qp


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        (nq.Scheme("int8"), "float32"),
        (nq.Scheme("int8", axis=-1), "bfloat16"),
        (nq.Scheme("float8_e4m3fn", axis=1), "float64"),
        (nq.Scheme("nf4", block=(None, 2, 4)), "float32"),
    ],
    ids=str,
)
def test_min_max_over_batches_is_that_of_all_the_data(device, scheme, dtype):
    x, observer = normal((9, 5, 7), dtype), nq.MinMaxObserver(scheme)
    for batch in x[:2], x[:0], permuted(x[2:], (2, 0, 1)):
        assert observer.update(device.put(batch)) is observer
    lo, hi = oracle.minmax(x, scheme.axis, scheme.block)
    assert_same(device.get(observer.min), lo)
    assert_same(device.get(observer.max), hi)
    check_chosen(device, observer.qparams(), x, scheme)


@pytest.mark.parametrize("scheme", [nq.MXFP4, nq.NVFP4], ids=str)
def test_an_observer_chooses_a_presets_scales(device, scheme):
    x = device.put(normal((3, 64)) - 1)
    assert nq.MinMaxObserver(scheme).update(x).qparams() == nq.choose_qparams(x, scheme)


def test_the_moving_average_has_the_bits_of_torchs(device):
    torch = pytest.importorskip("torch")
    theirs = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver()
    ours = nq.MovingAverageObserver(ROWS)
    for batch in normal((8, 100, 5)):
        theirs(to_torch(batch))
        ours.update(device.put(batch))
    assert_same(device.get(ours.min), theirs.min_val.numpy())
    assert_same(device.get(ours.max), theirs.max_val.numpy())
    assert_same(device.get(ours.qparams().scale), theirs.calculate_qparams()[0].numpy())


def test_rounding_never_crosses_the_ends_of_a_moving_average(device):
    observer = nq.MovingAverageObserver(UINT8, 1)
    for batch in [-1, 1e8], [1, 1.5]:
        observer.update(device.put(np.float32(batch)))
    assert device.get(observer.min) <= device.get(observer.max)
    assert_same_state(pickle.loads(pickle.dumps(observer)), observer)


@every_kind
def test_nan_and_infinities_are_counted_and_skipped(device, kind):
    dirty = np.float32([[np.nan, -1, 4], [np.nan, np.inf, -np.inf]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        observer = kind(ROWS).update(device.put(dirty))
    assert ["skipped 4" in str(w.message) for w in caught] == [True] * (device.name == "cpu")
    assert (device.get(observer.qparams().scale) > 0).all()
    observer.update(device.put(np.float32([[-1, 0, 4], [2, 3, 5]])))
    assert device.get(observer.min).tolist() == [-1, 2]
    assert device.get(observer.max).tolist() == [4, 5]
    assert observer.nonfinite == 4


@every_kind
@pytest.mark.parametrize("end", [0, 1e-44, 1, 3e38])
def test_extreme_batches_give_a_usable_scale(device, kind, end):
    observer = kind(UINT8)
    for batch in [end, end], [-end, -end], [-end, end]:
        scale = device.get(observer.update(device.put(np.float32(batch))).qparams().scale)
        assert 0 < scale <= max(end / 127, 2**-23)


@every_kind
def test_before_any_data_and_after_a_reset(kind):
    for observer in kind(UINT8), kind(UINT8).update(normal(5)).reset():
        assert (observer.min, observer.max, observer.nonfinite) == (np.inf, -np.inf, 0)
        assert observer.qparams() == nq.QParams("uint8", 1)
    with pytest.raises(ValueError, match="must see data first"):
        kind(ROWS).qparams()


@every_kind
def test_a_restored_observer_carries_on_alike_and_apart(device, kind):
    first, second = (device.put(normal((3, 50), seed=n) * n) for n in (1, 2))
    observer = kind(ROWS).update(first)
    restored = kind(ROWS).load_state_dict(observer.state_dict())
    twins = (
        restored,
        pickle.loads(pickle.dumps(observer)),
        copy.copy(observer),
        copy.deepcopy(observer),
    )
    for array in observer.state_dict().values():
        array[...] = 0
    observer.update(second)
    for twin in twins:
        assert twin.qparams() != observer.qparams()
        assert_same_state(twin.update(second), observer)


@mergeable
def test_merge_returns_a_new_observer_that_has_seen_both(device, kind):
    x = normal((3, 400)) * np.float32([1] * 200 + [3] * 200)
    first, second = (kind(ROWS).update(device.put(half.copy())) for half in np.hsplit(x, 2))
    before, merged = copy.copy(first), first.merge(second)
    assert_same(device.get(merged.min), x.min(1))
    assert_same(device.get(merged.max), x.max(1))
    assert_same_state(second.merge(first), merged)
    for alone in first.merge(kind(ROWS)), kind(ROWS).merge(first):
        assert_same_state(alone, first)
        alone.update(device.put(x))
    assert_same_state(first, before)


@mergeable
def test_only_like_observers_merge(kind):
    observer = kind(ROWS).update(normal((3, 2)))
    for other in kind(UINT8), nq.MovingAverageObserver(ROWS), kind(ROWS).update(normal((4, 2))):
        with pytest.raises((TypeError, ValueError), match=r"^other must"):
            observer.merge(other)


def test_threads_that_share_an_observer_lose_no_batch():
    observer, x = nq.HistogramObserver(UINT8), normal(20_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(observer.update, [x] * 100))
    assert observer.histogram.sum() == 100 * x.size


@every_kind
def test_bad_input_leaves_the_state_alone(kind):
    observer = kind(ROWS).update(normal((3, 2)))
    before, state = copy.copy(observer), observer.state_dict()
    for x in normal((4, 2)), normal(()), np.ones((3, 2), int), "text":
        with pytest.raises((TypeError, ValueError), match=r"x must|axis 0"):
            observer.update(x)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        observer.update(np.float32([[100, np.nan]] * 3))
    for wrong in (
        [1],
        {"min": state["min"]},
        state | {"extra": 1},
        state | {"max": state["max"][:2]},
        state | {"max": state["min"] - 1},
        state | {"min": state["min"] * np.nan},
        state | {"min": "text"},
        state | {"nonfinite": state["nonfinite"] - 1},
        kind(UINT8).update(normal(2)).state_dict(),
    ):
        with pytest.raises((TypeError, ValueError), match=r"^state"):
            observer.load_state_dict(wrong)
    assert_same_state(observer, before)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (nq.MinMaxObserver, {"scheme": "int8"}, "scheme must be a Scheme"),
        (nq.MinMaxObserver, {"scheme": UINT8.replace(clip_search=True)}, "clip_search"),
        (nq.MovingAverageObserver, {"averaging_constant": 1.5}, "from 0 to 1"),
        (nq.HistogramObserver, {"bins": 1}, "bins must be"),
        (nq.HistogramObserver, {"method": "kl"}, "method must be one of"),
        (nq.HistogramObserver, {"percentile": 0}, "percentile must be"),
    ],
)
def test_bad_arguments(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**{"scheme": UINT8} | options)


class Logging(nq.MinMaxObserver):
    def __init__(self, scheme, label=""):
        super().__init__(scheme)
        self.label, self.sizes = label, []

    def _after_batch(self, before, after, source, grid):
        self.sizes.append(grid.size)
        return after


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda observer: pickle.loads(pickle.dumps(observer))]
)
def test_a_clone_has_its_own_copy_of_added_attributes(clone):
    observer = Logging(ROWS, "input").update(normal((3, 2)))
    twin = clone(observer).update(normal((3, 4)))
    assert (twin.label, twin.sizes, observer.sizes) == ("input", [6, 12], [6])
