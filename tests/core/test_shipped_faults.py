"""Faults that other libraries have shipped, with the right answers written out."""

import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same

#: For rows of 20. They reach a kernel by different loops.
GRANULARITIES = pytest.mark.parametrize(
    ("granularity", "scale_shape"),
    [({}, ()), ({"axis": 0}, (2,)), ({"axis": 1}, (20,)), ({"block": 4}, (2, 5))],
    ids=["tensor", "rows", "columns", "groups"],
)


def tiled(values, dtype=np.float32):
    return np.resize(np.array(values, dtype), (2, 20))


@GRANULARITIES
def test_huge_values_saturate_by_sign(device, granularity, scale_shape):
    x = device.put(tiled([np.inf, 1e20, 3e9, -3e9, -np.inf, np.nan]))
    qp = nq.QParams("int8", np.ones(scale_shape), **granularity)
    assert_same(device.get(nq.fake_quantize(x, qp)), tiled([127, 127, 127, -128, -128, np.nan]))
    qp = nq.QParams("uint8", np.ones(scale_shape), 100, **granularity)
    assert_same(device.get(nq.quantize(x, qp)), tiled([255, 255, 255, 0, 0, 0], np.uint8))


@GRANULARITIES
@pytest.mark.parametrize("zero_point", [1, 1.0], ids=repr)
def test_a_whole_float_zero_point_acts_like_an_integer(
    device, granularity, scale_shape, zero_point
):
    qp = nq.QParams("uint8", np.ones(scale_shape), zero_point, **granularity)
    codes = nq.quantize(device.put(tiled([0.5, 1.5, 2.5])), qp)
    assert_same(device.get(codes), tiled([1, 3, 3], np.uint8))


@GRANULARITIES
@pytest.mark.parametrize(("arithmetic", "code"), [("divide", 7), ("reciprocal", 8)])
def test_division_is_not_replaced_by_a_reciprocal(
    device, granularity, scale_shape, arithmetic, code
):
    qp = nq.QParams("uint8", np.full(scale_shape, 0.3), 1, arithmetic=arithmetic, **granularity)
    assert (device.get(nq.quantize(device.put(tiled([2.25])), qp)) == code + 1).all()


def test_a_row_of_zeros_in_fp8_is_not_nan(device):
    x = np.float32([[0, 0], [1, 2]])
    y = nq.fake_quantize_dynamic(device.put(x), nq.Scheme("float8_e4m3fn", axis=0))
    assert_same(device.get(y), x)


def test_a_short_last_group_has_its_own_scale(device):
    x = np.float32([255] * 8 + [510])
    codes, qp = nq.quantize_dynamic(device.put(x), nq.Scheme("uint8", block=8))
    assert device.get(qp.scale).tolist() == [1, 2]
    assert device.get(codes).tolist() == [255] * 9
