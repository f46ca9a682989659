"""Quantization-aware training in JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbquant._arithmetic.rounding import checked_seed
from nbquant._base import checks
from nbquant._base.blocks import Shape, grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE
from nbquant._base.float_mode import with_subnormals
from nbquant._base.typing import Operand
from nbquant._interop.arrays import lazy_version, take
from nbquant._ops import apply
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant.cpu._device import HOST

__all__ = ["fake_quantize"]


def fake_quantize(
    x: Operand, qp: QParams, *, seed: int | np.integer | np.ndarray | jax.Array | None = None
) -> jax.Array:
    """`nbquant.fake_quantize`, whose derivative is 1 wherever the clamp changed nothing, else 0.

    Under `jit` or `vmap` the kernel runs in a host callback.

    Args:
        x: Floats, traced or not.
        qp: Constants, which get no gradient. Under `vmap` they describe one item of the batch.
        seed: Needed for stochastic rounding: an integer, or a key from `jax.random.key` or
            `PRNGKey`, traced or not.

    Returns:
        A JAX array with the shape and dtype of `x`.

    Raises:
        TypeError: `x` does not hold floats, `qp` is no `QParams`, or `seed` is no integer or key.
        ValueError: The scales do not fit `x`, or stochastic rounding has no seed.

    >>> import jax
    >>> qp = nq.QParams("int4", 0.5)
    >>> jax.grad(lambda x: nq.jax.fake_quantize(x, qp).sum())(np.float32([0.3, 9])).tolist()
    [1.0, 0.0]
    """
    for leaf in jax.tree.leaves(x):
        # JAX would read any tensor's memory, and drop the masks of arrays in a list.
        if not isinstance(leaf, jax.Array | int | float) and not lazy_version(leaf):
            take("x", leaf)
    x = jnp.asarray(x)
    checks.dtype("x's dtype", x.dtype, COMPUTE_DTYPE)
    scaling = scaling_of(qp)
    scaling.check_fits(grid_of(x.shape, scaling.granularity))
    words = None if seed is None else _seed_words(seed)
    if qp.rounding != "stochastic":
        return _fake_quantize(qp, x, None)
    if seed is None:
        raise ValueError("seed must be given for stochastic rounding, as JAX's functions are pure")
    return _fake_quantize(qp, x, words)


def _seed_words(seed: Any) -> Any:
    """The low and the high 32 bits, since JAX has no 64-bit integers by default."""
    if isinstance(seed, jax.Array | np.ndarray) and seed.ndim:
        try:
            seed = jax.random.wrap_key_data(jnp.asarray(seed))
            is_one_key = seed.ndim == 0
        except TypeError:
            is_one_key = False
        if not is_one_key:
            raise TypeError(
                f"seed must be an integer or one key, not {seed.dtype} of shape {seed.shape}"
            )
    if isinstance(seed, jax.Array):
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return jax.random.bits(seed, (2,), jnp.uint32)
        if jnp.issubdtype(seed.dtype, jnp.integer) and isinstance(seed, jax.core.Tracer):
            high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
            return jnp.stack([seed, high]).astype(jnp.uint32)
    return np.array(divmod(checked_seed(seed), 2**32)[::-1], np.uint32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fake_quantize(qp: QParams, x: jax.Array, words: Any) -> jax.Array:
    return _call(qp, False, x, words)


@_fake_quantize.defjvp
def _straight_through(qp: QParams, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, words = primals
    y, mask = _call(qp, True, jax.lax.stop_gradient(x), words)
    return _masked_tangent((x, y, mask), tangents)


@jax.custom_jvp
def _attached(x: jax.Array, y: jax.Array, mask: jax.Array) -> jax.Array:
    """`y`, as a function of `x` again, so that derivatives of any order see the estimator."""
    return y


@_attached.defjvp
def _masked_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _attached(*primals), jnp.where(primals[2], tangents[0], 0)


def _call(qp: QParams, with_mask: bool, x: jax.Array, words: Any) -> Any:
    if not any(isinstance(a, jax.core.Tracer) for a in (x, words)) and len(x.devices()) == 1:
        return apply.fake_quantize(x, qp, return_mask=with_mask, seed=_number(words))
    y, mask = (jax.ShapeDtypeStruct(x.shape, dtype) for dtype in (x.dtype, BOOL))
    return jax.pure_callback(
        functools.partial(_on_host, qp, with_mask, x.shape),
        (y, mask) if with_mask else y,
        x,
        words,
        # Noise depends on an element's index, which must not count the batch.
        vmap_method="expand_dims" if words is None else "sequential",
    )


# XLA's threads flush subnormals to zero.
@with_subnormals()
def _on_host(qp: QParams, with_mask: bool, shape: Shape, x: Any, words: Any) -> Any:
    x = np.asarray(x)
    if x.ndim > len(shape):
        qp = qparams_from(scaling_of(qp).moved(HOST).batched(shape, x.ndim - len(shape)))
    return apply.fake_quantize(x, qp, return_mask=with_mask, seed=_number(words))


def _number(words: Any) -> int | None:
    if words is None:
        return None
    low, high = np.asarray(words).tolist()
    return high << 32 | low
