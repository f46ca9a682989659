"""Stored bytes are never silently wrong."""

import numpy as np
import pytest

import nbquant as nq


def assert_refused(device, x, layout, message):
    out = nq.encode(device.put(np.zeros_like(x)), layout)
    before = device.get(out).copy()
    for options in ({}, {"out": out}):
        with pytest.raises(ValueError, match=message):
            nq.encode(device.put(x), layout, **options)
    np.testing.assert_array_equal(device.get(out), before)


@pytest.mark.parametrize("layout", nq.LAYOUTS)
def test_a_value_that_is_not_finite_is_named_and_out_is_untouched(device, layout):
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        x = np.ones((40, 256), np.float32)
        x[[21, 33], [37, 2]] = value
        assert_refused(device, x, layout, f"row 21 of x must be finite, not {value} in column 37")


@pytest.mark.parametrize("layout", sorted(set(nq.LAYOUTS) - {"mxfp4"}))
def test_a_scale_that_overflows_is_named(device, layout):
    x = np.ones((3, 256), np.float32)
    x[2, :2] = -3e38, 3e38
    assert_refused(device, x, layout, f"row 2 of x spans .* overflows the .* of {layout}")


@pytest.mark.parametrize("layout", ["rowwise4", "rowwise2", "q4_1", "q5_1"])
def test_a_bias_that_overflows_is_named(device, layout):
    x = np.array([[-70000, 0, 1, 2] * 8], np.float32)
    assert_refused(device, x, layout, "row 0 of x spans -70000 to 2 .* float16")


def test_the_first_bad_row_is_named_across_threads():
    x = np.ones((5000, 64), np.float32)
    x[[4999, 2600, 2400], 5] = np.nan
    with pytest.raises(ValueError, match="row 2400 "):
        nq.encode(x, "q8_0")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nq.encode(np.ones((2, 33)), "q4_0"), "multiple of 32 columns for q4_0, not 33"),
        (lambda: nq.encode(np.ones(4), "q3"), "layout must be one of rowwise8, .* not 'q3'"),
        (lambda: nq.encode(1.0, "rowwise8"), "at least one axis"),
        (lambda: nq.decode(np.ones(35, np.uint8), "q4_0"), "multiple of 18 bytes .* not 35"),
        (lambda: nq.decode(np.ones(7, np.uint8), "rowwise8"), "at least 8 bytes .* not 7"),
        (lambda: nq.decode(np.ones(7, np.uint8), "rowwise4", 4), "count must be from 5 to 6"),
        (lambda: nq.decode(np.ones(18, np.uint8), "q4_0", 31), "count must be 32"),
    ],
)
def test_shapes_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call()
