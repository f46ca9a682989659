"""The layouts whose scales are searched for, beside gguf-py's decoders and ggml's encoders."""

import numpy as np
import pytest

import nbquant as nq
from benchmarks import ggml
from tests.layouts.data import rows_of_every_kind
from tests.layouts.searched import (
    ALWAYS,
    PARTED,
    SEARCHED,
    any_bytes,
    assert_near,
    read_by_gguf,
    weights_and_importance,
)
from tests.support import assert_same

X, IMPORTANCE = weights_and_importance(67, 768)


def restored(x, layout, importance=None):
    return read_by_gguf(nq.encode(x, layout, importance=importance), layout)


@pytest.mark.parametrize("layout", ALWAYS)
def test_any_bytes_decode_and_add_up_as_in_gguf(device, layout):
    data = any_bytes(layout, 9)
    rows, table = read_by_gguf(data, layout), device.put(data)
    assert device.get(nq.decode(table, layout)).tobytes() == rows.tobytes()
    sums = device.get(nq.embedding_bag(table, layout, [8, 1, 3], [0, 2]))
    np.testing.assert_array_equal(sums, [rows[8] + rows[1], rows[3]])


@pytest.mark.parametrize("layout", SEARCHED)
def test_each_device_gives_the_hosts_bytes(device, layout):
    x = np.vstack([X[:2, :512], rows_of_every_kind(512)[::4]])
    data = nq.encode(device.put(x), layout, importance=device.put(IMPORTANCE[:512]))
    rows = [nq.encode(row, layout, importance=IMPORTANCE[:512]) for row in x]
    assert_same(device.get(data), np.array(rows))


@pytest.mark.parametrize("layout", SEARCHED)
def test_the_weighted_error_is_below_ggmls(layout):
    if ggml.build() is None:
        pytest.skip("`make peers` installs ggml")
    theirs = read_by_gguf(ggml.encode(X, layout, IMPORTANCE), layout)
    ours = restored(X, layout, IMPORTANCE)
    assert (IMPORTANCE * (ours - X) ** 2).sum() < (IMPORTANCE * (theirs - X) ** 2).sum()


@pytest.mark.parametrize("layout", PARTED)
def test_a_column_that_outweighs_all_others_is_no_worse_than_ggmls(layout):
    """Models have such columns, where their largest activations are."""
    if ggml.build() is None:
        pytest.skip("`make peers` installs ggml")
    importance = np.where(np.arange(768) % 256 == 77, 1e5, 1).astype(np.float32)
    theirs = read_by_gguf(ggml.encode(X, layout, importance), layout)
    ours = restored(X, layout, importance)
    assert (importance * (ours - X) ** 2).sum() < (importance * (theirs - X) ** 2).sum()


@pytest.mark.parametrize("layout", SEARCHED)
def test_each_block_of_a_row_follows_its_own_importance(layout):
    plain, weighted = (restored(X, layout, each) - X for each in (np.ones(768), IMPORTANCE))
    ratios = [(IMPORTANCE * e**2).reshape(-1, 3, 256).sum((0, 2)) for e in (weighted, plain)]
    assert (ratios[0] < 0.8 * ratios[1]).all()


@pytest.mark.parametrize("layout", SEARCHED)
def test_zero_constant_one_signed_and_tiny_blocks_are_kept(layout):
    extremes = X[:4, :256] * np.float32([1e-42, 1e-30, 1e-20, 1e5])[:, None]
    x = np.vstack([rows_of_every_kind(256), extremes, np.eye(2, 256, dtype=np.float32)])
    values = restored(x, layout, np.ones(256))
    assert_near(values, x, layout)
    assert not values[~x.any(1)].any()


@pytest.mark.parametrize("layout", SEARCHED)
def test_columns_of_no_importance_are_still_rounded(layout):
    importance = np.zeros(768)
    importance[[3, 300, 301]] = 1e300, 1e-300, 1e-305
    values = restored(X, layout, importance)
    assert_near(values, X, layout)
    assert_same(values[:, 512:], restored(X[:, 512:], layout, np.ones(256)))


@pytest.mark.parametrize("layout", SEARCHED)
@pytest.mark.parametrize("value", [1e12, -1e20, 3e38])
def test_a_huge_block_is_refused_by_its_row(layout, value):
    x = X[:20].copy()
    x[[11, 17], 300] = value
    with pytest.raises(ValueError, match=f"row 11 of x spans .* overflows the float16 .*{layout}"):
        nq.encode(x, layout, importance=np.where(np.arange(768) == 300, 0, 1))


@pytest.mark.parametrize("layout", ["q4_k", "iq4_nl"])
def test_the_form_of_the_arguments_changes_nothing(layout):
    x = X.astype(np.float16)
    expected = nq.encode(x.astype(np.float32), layout, importance=IMPORTANCE)
    out = np.empty_like(expected)
    nq.encode(np.asfortranarray(x), layout.upper(), importance=list(4 * IMPORTANCE), out=out)
    assert_same(out, expected)
    assert_same(nq.encode(X, layout), nq.encode(X, layout, importance=np.full(768, 7)))
    assert nq.encode(X[:0], layout, importance=IMPORTANCE).shape == (0, expected.shape[1])
    assert nq.encode(X[:, :0], layout, importance=[]).shape == (len(X), 0)


def test_a_dask_array_is_weighted_like_one_in_memory():
    lazy = pytest.importorskip("dask.array").from_array(X, (20, 100))
    data = nq.encode(lazy, "q4_k", importance=IMPORTANCE).compute(scheduler="synchronous")
    assert_same(data, nq.encode(X, "q4_k", importance=IMPORTANCE))


@pytest.mark.parametrize(
    ("layout", "importance", "error", "message"),
    [
        ("q4_k", np.ones(256), ValueError, "a number for each of 768 columns, not 256"),
        ("q4_k", np.ones((1, 768)), ValueError, r"one axis, not shape \(1, 768\)"),
        ("q4_k", [1, -1], ValueError, r"finite and 0 or more, not -1\.0 at index 1"),
        ("q4_0", [1, 2, np.nan], ValueError, "not nan at index 2"),
        ("q4_0", [np.inf], ValueError, "not inf at index 0"),
        ("q4_k", "high", TypeError, "importance must be an array"),
        ("mxfp4", IMPORTANCE, ValueError, "importance must be None for mxfp4"),
        ("rowwise8", IMPORTANCE, ValueError, "importance must be None for rowwise8"),
    ],
)
def test_bad_importance_is_refused(layout, importance, error, message):
    with pytest.raises(error, match=message):
        nq.encode(X, layout, importance=importance)
