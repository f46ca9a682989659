"""Numbers that differ from layer to layer compile nothing, and give the oracle's results."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest

import nbquant as nq
from nbquant import nn
from nbquant._arithmetic.statistics import Extremes
from nbquant._backend import disk_cache
from tests import oracle
from tests.nn.oracle import centered, random_quantized
from tests.support import (
    assert_same,
    check_chosen,
    check_rounding,
    levels,
    normal,
    random_qparams,
    tie_heavy,
)

SHAPE = (5, 131)


def codebooks(*lengths):
    rng = np.random.default_rng(0)
    return [nq.Codebook(np.sort(rng.standard_normal(length)) * 3) for length in lengths]


#: The formats in each list share their kernels.
LIKE = {
    "two entries": codebooks(2, 2),
    "codebooks": codebooks(16, 9, 13, 16),
    "long codebooks": codebooks(256, 129),
    "bounds": [nq.Int.between(*ends) for ends in [(-5, 90), (-100, 3), (-9, -2), (-1, 126)]],
    "wide bounds": [nq.Int.between(5, 2**32 - 7), nq.Int.between(2**31, 2**31 + 9)],
    "biases": [nq.Float(4, 3, specials="fn", bias=bias) for bias in (9, -2, 60)],
    "biases without NaN": [nq.Float(3, 0, specials="none", bias=bias) for bias in (1, 20)],
}


def with_the_kernels_of_the_first(check, cases):
    """Every kernel that is new to a process is looked for on the disk."""
    check(cases[0])
    with mock.patch.object(disk_cache, "read", wraps=disk_cache.read) as read:
        for case in cases[1:]:
            check(case)
    read.assert_not_called()


@pytest.mark.parametrize(
    ("kind", "rounding", "dtype"),
    [
        *((kind, "nearest_even", "float32") for kind in LIKE),
        *((kind, "ceil", "float64") for kind in ("codebooks", "bounds", "biases")),
    ],
)
def test_formats(device, kind, rounding, dtype):
    def check(format):
        qp = random_qparams(format, SHAPE, "float", axis=0, rounding=rounding)
        x = tie_heavy(qp, SHAPE, dtype)
        values = nq.dequantize(check_rounding(device, x, qp), qp, dtype)
        assert_same(device.get(values), oracle.values_of(oracle.rounded(x, qp)[0], qp, dtype))

    with_the_kernels_of_the_first(check, LIKE[kind])


def test_stochastic_rounding_stays_between_the_neighbours(device):
    def check(format):
        x = np.float32([np.inf, -np.inf, np.nan, *levels(format), *normal(500) * 4][:500])
        codes = nq.quantize(device.put(x), nq.QParams(format, 1, rounding="stochastic"), seed=0)
        level = oracle.levels_of(device.get(codes), format)
        down, up = (
            oracle.rounded(x, nq.QParams(format, 1, rounding=way))[0] for way in ("floor", "ceil")
        )
        assert ((level == down) | (level == up)).all()
        assert 0.3 < (level == up)[down != up].mean() < 0.7

    with_the_kernels_of_the_first(check, LIKE["codebooks"])


@pytest.mark.parametrize(
    "schemes",
    [
        [nq.Scheme("int8", axis=0, min_scale=scale) for scale in (2.0**-30, 2.0**-5, 3)],
        *([nq.Scheme(format, axis=0) for format in LIKE[kind]] for kind in ("bounds", "codebooks")),
        [nq.Scheme(format, "float", axis=0) for format in LIKE["bounds"]],
        [nq.NVFP4.replace(min_scale=scale) for scale in (2.0**-6, 64)],
    ],
    ids=["min_scale", "bounds", "codebooks", "float zero points", "two levels"],
)
def test_schemes(device, schemes):
    def check(scheme):
        x = normal((5, 128)) * np.float32([[1e-3], [0.1], [1], [10], [2]])
        codes, qp = nq.quantize_dynamic(device.put(x), scheme)
        expected = oracle.rounded(x, check_chosen(device, qp, x, scheme))[0]
        assert_same(oracle.levels_of(device.get(codes), scheme.format), expected)

    with_the_kernels_of_the_first(check, schemes)


def test_copies_of_a_layer():
    rng = np.random.default_rng(0)
    x, w = random_quantized(rng, (3, 9)), random_quantized(rng, (5, 9))
    layer = nn.QLinear(w)
    layer.accumulate(x)

    def check(layer):
        np.testing.assert_array_equal(layer.accumulate(x), centered(x) @ centered(w).T)

    copies = [layer, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)]
    with_the_kernels_of_the_first(check, copies)


def test_equal_compile_time_values_are_one_object():
    step = Extremes(np.dtype("float32"))
    assert Extremes(np.dtype("float32"), True, counting=False) is step
    assert pickle.loads(pickle.dumps(step)) is step
