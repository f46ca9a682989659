"""Every element meets its own block's scale, whatever the shape, blocks and memory order."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbquant as nq
from tests import oracle
from tests.devices import Cpu
from tests.support import (
    assert_same,
    check_chosen,
    check_gradients,
    normal,
    permuted,
    random_qparams,
    strided,
    tie_heavy,
)

# Around one and two vectors of 8 or 16 lanes.
LENGTHS = st.sampled_from([1, 2, 3, 8, 16, 17, 32, 33, 70, 131])


@st.composite
def layouts(draw, max_rank=3):
    """A shape, a granularity, and a function that lays an array out in memory."""
    shape = draw(
        st.lists(LENGTHS, min_size=1, max_size=max_rank).filter(lambda s: np.prod(s) < 3000)
    )
    axes = st.integers(-len(shape), len(shape) - 1)
    tiles = st.tuples(*[LENGTHS | st.none()] * len(shape))
    granularity = draw(
        st.fixed_dictionaries({"block": tiles})
        | st.fixed_dictionaries({"block": LENGTHS}, optional={"axis": axes})
        | st.fixed_dictionaries({}, optional={"axis": axes})
    )
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2, -1]))
    return (
        tuple(shape),
        granularity,
        lambda x: permuted(x, order) if step == 1 else strided(x, step),
    )


def check_applied(device, shape, granularity, arrange, dtype="float32"):
    qp = random_qparams(nq.int8, shape, "int", **granularity)
    x = tie_heavy(qp, shape, dtype)
    y, mask = nq.fake_quantize(device.put(arrange(x)), qp, return_mask=True)
    assert_same(device.get(y), oracle.fake_quantize(x, qp))
    assert_same(device.get(mask), oracle.rounded(x, qp)[1])


def check_extremes(device, shape, granularity, arrange):
    x = normal(shape)
    x.flat[::11] = np.resize([np.nan, np.inf, -np.inf], x.flat[::11].size)
    actual = nq.minmax(device.put(arrange(x)), **granularity)
    for result, expected in zip(actual, oracle.minmax(x, **granularity), strict=True):
        assert_same(device.get(result), expected)


def check_dynamic(device, shape, granularity, arrange):
    x = normal(shape)
    codes, qp = nq.quantize_dynamic(device.put(arrange(x)), nq.Scheme("int8", **granularity))
    qp = check_chosen(device, qp, x, nq.Scheme("int8", **granularity))
    assert_same(device.get(codes), oracle.rounded(x, qp)[0].astype(np.int8))


def check_sums(device, shape, granularity, arrange):
    qp = random_qparams(nq.int8, shape, "int", **granularity)
    check_gradients(device, normal(shape), arrange(tie_heavy(qp, shape, edges=[])), qp)


def check_noise(device, shape, granularity, arrange):
    """With equal scales, neither blocks nor memory order may change stochastic codes."""
    x, ones = normal(shape), np.ones(oracle.scale_shape(shape, **granularity))
    qp = nq.QParams("int8", ones, rounding="stochastic", **granularity)
    flat = nq.quantize(x.ravel(), nq.QParams("int8", 1, rounding="stochastic"), seed=5)
    assert_same(device.get(nq.quantize(device.put(arrange(x)), qp, seed=5)), flat.reshape(shape))


CHECKS = [check_applied, check_extremes, check_dynamic, check_sums, check_noise]


@pytest.mark.parametrize("check", CHECKS)
@settings(max_examples=60)
@given(layout=layouts())
def test_any_layout(device, check, layout):
    check(device, *layout)


@given(layout=layouts(max_rank=2), dtype=st.sampled_from(["float16", "bfloat16", "float64"]))
def test_any_layout_of_other_dtypes(device, layout, dtype):
    check_applied(device, *layout, dtype)


@pytest.mark.parametrize("length", range(2, 16))
def test_every_block_that_is_shorter_than_a_vector(device, length):
    check_extremes(device, (2, 541), {"block": length}, np.asarray)


@pytest.mark.parametrize("check", [check_applied, check_extremes])
def test_five_axes_that_cannot_be_merged(device, check):
    check(device, (3, 5, 3, 5, 19), {"block": (2, 2, 2, 3, 17)}, np.asarray)


#: Each is cut into several tasks, which end inside rows and blocks, and is run on threads.
LARGE = {
    "tensor": ((100_003,), {}),
    "beyond the cache": ((2, 270_001), {"axis": 0}),
    "long rows": ((3, 70_001), {"axis": 0}),
    "short rows": ((2_503, 41), {"axis": 0}),
    "columns": ((301, 517), {"axis": 1}),
    "long row of columns": ((4, 20_011), {"axis": 1}),
    "pixels": ((33_335, 3), {"axis": 1}),
    "pixels in pairs": ((20_001, 6), {"block": (None, 2)}),
    "middle axis": ((37, 53, 49), {"axis": 1}),
    "groups": ((97, 1_000), {"block": 128}),
    "short groups": ((3, 25_013), {"block": 7}),
    "groups down the rows": ((301, 259), {"axis": 0, "block": 32}),
    "tiles": ((300, 333), {"block": (128, 100)}),
    "tiles of three axes": ((9, 70, 130), {"block": (4, 33, 5)}),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", LARGE)
def test_across_tasks_and_threads(name, check):
    check(Cpu(), *LARGE[name], np.asarray)


@pytest.mark.parametrize("check", CHECKS)
def test_large_channels_last_images(check):
    check(Cpu(), (2, 3, 120, 121), {"axis": 1}, lambda x: permuted(x, (0, 2, 3, 1)))


def test_more_than_2_to_the_31_elements():
    # Pages of zeros that are only read take no memory.
    x = np.zeros((2, 2**30 + 40), np.float16)
    x[0, 5], x[1, -1], x[1, -30] = 3, 7, -2
    assert [end.tolist() for end in nq.minmax(x, axis=0)] == [[0, -2], [3, 7]]
    codes = nq.quantize(x, nq.QParams("int8", [1, 0.5], [1, 2], axis=0))
    assert codes[:, [0, 5, -30, -2, -1]].tolist() == [[1, 4, 1, 1, 1], [2, 2, -2, 2, 16]]


def test_groups_and_bytes_beyond_2_to_the_31_elements():
    x, groups = np.zeros((2**21 + 1, 1024), np.float16), nq.Scheme("uint4", block=128)
    x[-1] = normal(1024)
    codes = nq.quantize_dynamic(x, groups).codes
    expected = nq.quantize_dynamic(x[-2:], groups).codes
    assert_same(codes[-2:], expected)
    packed, codes[-2:] = nq.pack(codes, 4), 99
    assert_same(nq.unpack(packed, 4, 1024, out=codes)[-2:], expected)
    del codes, packed
    table, last = nq.encode(x, "rowwise2"), nq.encode(x[-1:], "rowwise2")
    assert_same(table[-1:], last)
    assert_same(nq.embedding_bag(table, "rowwise2", [2**21], [0]), nq.decode(last, "rowwise2"))
