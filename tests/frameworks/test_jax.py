"""`nbquant.jax.fake_quantize` under each transformation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")
nqj = pytest.importorskip("nbquant.jax")

X = np.random.default_rng(0).normal(size=(2, 3, 4, 20)).astype(np.float32)
SCALE = np.float32([0.1, 0.2, 0.05, 0.4])
QP = nq.QParams("int4", SCALE, [1, 0, -3, 2], axis=0)
STOCHASTIC = nq.QParams("int4", 0.2, rounding="stochastic")
TRANSFORMS = {"eager": lambda function: function, "jit": jax.jit}


def by_hand(x):
    """The value and the mask of `QP`."""
    zero, scale = QP.zero_point[:, None].astype(np.float32), SCALE[:, None]
    codes = np.rint(x / scale) + zero
    return (codes.clip(-8, 7) - zero) * scale, (codes >= -8) & (codes <= 7)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("batch_axes", [0, 1, 2])
def test_value_and_gradient(transform, batch_axes):
    def forward(x):
        return nqj.fake_quantize(x, QP)

    functions = [forward, jax.grad(lambda x: (forward(x) ** 2).sum())]
    for _ in range(batch_axes):
        functions = [jax.vmap(function) for function in functions]
    x = X[(0,) * (2 - batch_axes)]
    y, dx = (TRANSFORMS[transform](function)(jnp.asarray(x)) for function in functions)
    expected, mask = by_hand(x)
    assert 0 < mask.mean() < 1
    assert isinstance(y, jax.Array)
    assert_array_equal(y, expected)
    assert_array_equal(dx, 2 * expected * mask)


@pytest.mark.parametrize("granularity", [{}, {"block": 8}, {"block": (2, None)}], ids=str)
def test_vmap_over_an_inner_axis(granularity):
    qp = nq.choose_qparams(X[0, 0], nq.Scheme("int4", **granularity))
    y = jax.vmap(lambda x: nqj.fake_quantize(x, qp), in_axes=1)(X[0].swapaxes(0, 1))
    assert_array_equal(y, [nq.fake_quantize(x, qp) for x in X[0]])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_forward_mode_and_second_derivatives(transform):
    def forward(x):
        return nqj.fake_quantize(x, nq.QParams("int4", 0.25))

    x, wrap = jnp.array([0.26, 100.0]), TRANSFORMS[transform]
    assert wrap(lambda x: jax.jvp(forward, (x,), (jnp.array([2, jnp.inf]),))[1])(x).tolist() == [
        2,
        0,
    ]
    assert wrap(jax.hessian(lambda x: (forward(x) ** 2).sum()))(x).tolist() == [[2, 0], [0, 0]]


def test_a_large_bfloat16_array_under_jit():
    x, qp = jnp.linspace(-3, 3, 1 << 20).astype(jnp.bfloat16), nq.QParams("int8", 0.0123)
    y = jax.jit(lambda x: nqj.fake_quantize(x * 2, qp))(x)
    assert_array_equal(np.asarray(y), nq.fake_quantize(np.asarray(x * 2), qp), strict=True)


def test_subnormals_survive_although_xla_flushes_them():
    x, qp = np.float32([3e-40, -7e-40] * (1 << 16)), nq.QParams("int4", 1e-40)
    expected = nq.fake_quantize(x, qp)
    assert expected.all()
    assert_array_equal(np.asarray(jax.jit(lambda x: nqj.fake_quantize(x, qp))(x)), expected)


def test_stochastic_rounding_with_each_kind_of_seed():
    def forward(x, seed):
        return nqj.fake_quantize(x, STOCHASTIC, seed=seed)

    x, large = X[0, 0], 2**64 - 3
    assert_array_equal(
        jax.jit(forward, static_argnums=1)(x, large), nq.fake_quantize(x, STOCHASTIC, seed=large)
    )
    expected = [nq.fake_quantize(x, STOCHASTIC, seed=seed) for seed in range(3)]
    assert_array_equal(jax.jit(jax.vmap(forward, (None, 0)))(x, jnp.arange(3)), expected)
    first, second = jax.random.split(jax.random.key(0))
    assert_array_equal(jax.jit(forward)(x, first), forward(x, first))
    assert not np.array_equal(forward(x, first), forward(x, second))
    for function in forward, jax.jit(forward):
        assert_array_equal(function(x, jax.random.PRNGKey(5)), forward(x, jax.random.key(5)))
    dx = jax.jit(jax.grad(lambda x, seed: forward(x, seed).sum()))(x, 2)
    assert_array_equal(dx, nq.gradient_mask(x, STOCHASTIC, seed=2))


@pytest.mark.parametrize(
    ("x", "qp", "seed", "error", "message"),
    [
        (X, QP, None, ValueError, r"scale must have shape \(2,\)"),
        (X.astype(np.int32), STOCHASTIC, 0, TypeError, "x's dtype must be"),
        (X, nq.nf4, None, TypeError, "qp must be a QParams or a Scheme"),
        (X, STOCHASTIC, None, ValueError, "seed must be given"),
        (X, STOCHASTIC, 0.5, TypeError, "seed must be an integer"),
        (X, STOCHASTIC, np.arange(2), TypeError, "seed must be an integer or one key"),
        (X, STOCHASTIC, np.ones((3, 2), "u4"), TypeError, "seed must be an integer or one key"),
    ],
)
def test_bad_arguments_raise_while_tracing(x, qp, seed, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: nqj.fake_quantize(x, qp, seed=seed), x)
