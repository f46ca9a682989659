import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import (
    assert_same,
    check_gradients,
    normal,
    random_qparams,
    tie_heavy,
    to_torch,
)

SHAPE = (6, 150)
CASES = pytest.mark.parametrize(
    ("format", "zero", "dtype", "dy_dtype"),
    [
        (nq.int8, "int", "float32", "float32"),
        (nq.int8, "float", "float64", "float64"),
        (nq.int4, "none", "bfloat16", "float32"),
        (nq.float8_e4m3fn, "none", "float16", "float16"),
        (nq.nf4, "none", "float32", "bfloat16"),
    ],
    ids=str,
)


@CASES
def test_a_masked_gradient_is_zero_whatever_it_was(device, format, zero, dtype, dy_dtype):
    qp = random_qparams(format, SHAPE, zero, axis=0)
    x = tie_heavy(qp, SHAPE, dtype)
    dy = np.resize(np.array([1.5, np.nan, -2, np.inf, -np.inf, -0.0, 3], dy_dtype), SHAPE)
    inside = oracle.rounded(x, qp)[1]
    x, placed = device.put(x), device.put(dy)
    mask = nq.gradient_mask(x, qp)
    assert_same(device.get(mask), inside)
    for dx in (
        nq.apply_mask(placed, mask),
        nq.fake_quantize_backward(placed, x, qp),
        nq.learnable_backward(placed, x, qp)[0],
    ):
        assert_same(device.get(dx), np.where(inside, dy, np.zeros_like(dy)))


@CASES
def test_learnable_gradients(device, format, zero, dtype, dy_dtype):
    qp = random_qparams(format, SHAPE, zero, axis=0)
    x = tie_heavy(qp, SHAPE, dtype, edges=[0.0, np.inf, -np.inf, 3e38])
    check_gradients(device, normal(SHAPE, dy_dtype), x, qp, grad_factor=0.25)


def test_learnable_gradients_are_derivatives_once_rounding_is_held_still(device):
    x, dy, scale, zero = normal(100, float) * 3, normal(100, float, seed=1), 0.25, 2.0
    offset = np.rint(x / scale) - x / scale
    x, dy, offset = (a[~np.isin(np.rint(x / scale) + zero, [-8, 7])] for a in (x, dy, offset))

    def loss(scale, zero):
        return dy @ ((np.clip(x / scale + offset + zero, -8, 7) - zero) * scale)

    qp, h = nq.QParams("int4", scale, zero), 1e-6
    _, dscale, dzero = nq.learnable_backward(device.put(dy), device.put(x), qp)
    expected = (
        loss(scale + h, zero) - loss(scale - h, zero),
        loss(scale, zero + h) - loss(scale, zero - h),
    )
    np.testing.assert_allclose(
        [device.get(dscale), device.get(dzero)], np.divide(expected, 2 * h), rtol=1e-6
    )


def test_a_long_sum_does_not_drift():
    ones = np.ones(3_000_000, np.float32)
    _, dscale, dzero = nq.learnable_backward(ones * 0.1, ones * 1000, nq.QParams("int8", 1))
    np.testing.assert_allclose([dscale, dzero], [127 * 300_000, -300_000], rtol=1e-4)


def test_each_term_has_the_bits_of_torchs_learnable_backward(device):
    torch = pytest.importorskip("torch")
    shape = (2000,)
    qp = random_qparams(nq.uint8, shape, "int", axis=0, arithmetic="reciprocal_fma")
    x, dy = tie_heavy(qp, shape, edges=[]), normal(shape)
    leaves = [to_torch(a).float().requires_grad_() for a in (x[:, None], qp.scale, qp.zero_point)]
    y = torch._fake_quantize_learnable_per_channel_affine(*leaves, 0, 0, 255, 0.3)
    y.backward(to_torch(dy[:, None]))
    gradients = nq.learnable_backward(device.put(dy), device.put(x), qp, 0.3)
    for ours, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_array_equal(device.get(ours), leaf.grad.numpy().ravel())


def test_the_straight_through_estimator_equals_torchs(device):
    torch = pytest.importorskip("torch")
    qp = random_qparams(nq.uint8, SHAPE, "int", axis=0, arithmetic="reciprocal")
    x, dy = tie_heavy(qp, SHAPE, edges=[]), normal(SHAPE)
    leaf, scale, zero_point = map(to_torch, (x, qp.scale, qp.zero_point))
    y = torch.fake_quantize_per_channel_affine(leaf.requires_grad_(), scale, zero_point, 0, 0, 255)
    y.backward(to_torch(dy))
    assert_same(device.get(nq.fake_quantize(device.put(x), qp)), y.detach().numpy())
    dx = nq.fake_quantize_backward(device.put(dy), device.put(x), qp)
    np.testing.assert_array_equal(device.get(dx), leaf.grad.numpy())
