"""Quantization-aware training in JAX."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nbquant._arithmetic.rounding import checked_seed
from nbquant._base import checks
from nbquant._base.blocks import Granularity, Shape, grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE
from nbquant._base.float_mode import with_subnormals
from nbquant._base.typing import Operand
from nbquant._interop.arrays import lazy_version, take
from nbquant._ops import apply
from nbquant._ops.choose import choose_qparams, fake_quantize_dynamic
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant._values.scheme import Scheme
from nbquant.cpu._device import HOST

__all__ = ["fake_quantize", "quantize_gradient"]

_Seed: TypeAlias = int | np.integer | np.ndarray | jax.Array | None


def fake_quantize(
    x: Operand, qp: QParams | Scheme, *, seed: _Seed = None, clip_gradient: bool | None = None
) -> jax.Array:
    """`nbquant.fake_quantize`, or with a `Scheme`, `fake_quantize_dynamic`, with a derivative.

    Under `jit` or `vmap` the kernel runs in a host callback.

    Args:
        x: Floats, traced or not.
        qp: Scales get no gradient. Under `vmap` they describe, or come from, one item of the batch.
        seed: Needed for stochastic rounding: an integer, or a key from `jax.random.key` or
            `PRNGKey`, traced or not.
        clip_gradient: If so, the derivative is 0 wherever the clamp changed something. Otherwise
            it is 1. It is on by default for `QParams`, and off for a `Scheme`.

    Returns:
        A JAX array with the shape and dtype of `x`.

    Raises:
        TypeError: `x` does not hold floats, or another argument has the wrong type.
        ValueError: The scales do not fit `x`, or stochastic rounding has no seed.

    >>> import jax
    >>> qp = nq.QParams("int4", 0.5)
    >>> jax.grad(lambda x: nq.jax.fake_quantize(x, qp).sum())(np.float32([0.3, 9])).tolist()
    [1.0, 0.0]
    """
    if not isinstance(qp, QParams | Scheme):
        raise TypeError(f"qp must be a QParams or a Scheme, not {type(qp).__name__}")
    clips = isinstance(qp, QParams) if clip_gradient is None else clip_gradient
    return _fake_quantize(qp, checks.flag("clip_gradient", clips), *_checked(x, qp, seed))


def quantize_gradient(x: Operand, scheme: Scheme, *, seed: _Seed = None) -> jax.Array:
    """`x`, whose gradient is fake-quantized with `scheme` on its way back.

    It has no forward mode. For `seed` and the errors, see `fake_quantize`.

    >>> import jax
    >>> _, pull_back = jax.vjp(lambda x: nq.jax.quantize_gradient(x, nq.MXFP8), np.ones(2, "f4"))
    >>> pull_back(np.float32([1.2, 100]))[0].tolist()
    [1.25, 96.0]
    """
    return _quantize_gradient(scheme, *_checked(x, checks.instance("scheme", scheme, Scheme), seed))


def _checked(x: Any, qp: QParams | Scheme, seed: _Seed) -> tuple[jax.Array, Any]:
    """The input, and the words of the seed if the rounding needs one."""
    for leaf in jax.tree.leaves(x):
        # JAX would read any tensor's memory, and drop the masks of arrays in a list.
        if not isinstance(leaf, jax.Array | int | float) and not lazy_version(leaf):
            take("x", leaf)
    x = jnp.asarray(x)
    checks.dtype("x's dtype", x.dtype, COMPUTE_DTYPE)
    grid = grid_of(x.shape, Granularity(qp.axis, qp.block))
    if isinstance(qp, QParams):
        scaling_of(qp).check_fits(grid)
    words = None if seed is None else _seed_words(seed)
    if qp.rounding != "stochastic":
        return x, None
    if seed is None:
        raise ValueError("seed must be given for stochastic rounding, as JAX's functions are pure")
    return x, words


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _quantize_gradient(scheme: Scheme, x: jax.Array, words: Any) -> jax.Array:
    return x


def _rounded_gradient(scheme: Scheme, words: Any, dy: jax.Array) -> tuple[jax.Array, None]:
    return _fake_quantize(scheme, False, jnp.asarray(dy), words), None


_quantize_gradient.defvjp(lambda scheme, x, words: (x, words), _rounded_gradient)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fake_quantize(qp: QParams | Scheme, clips: bool, x: jax.Array, words: Any) -> jax.Array:
    return _call(qp, False, x, words)


@_fake_quantize.defjvp
def _straight_through(
    qp: Any, clips: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    x, words = primals
    if not clips:
        return _fake_quantize(qp, clips, x, words), tangents[0]
    y, mask = _call(qp, True, jax.lax.stop_gradient(x), words)
    return _masked_tangent((x, y, mask), tangents)


@jax.custom_jvp
def _attached(x: jax.Array, y: jax.Array, mask: jax.Array) -> jax.Array:
    """`y`, as a function of `x` again, so that derivatives of any order see the estimator."""
    return y


@_attached.defjvp
def _masked_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _attached(*primals), jnp.where(primals[2], tangents[0], 0)


def _call(qp: QParams | Scheme, with_mask: bool, x: jax.Array, words: Any) -> Any:
    if not any(isinstance(a, jax.core.Tracer) for a in (x, words)) and len(x.devices()) == 1:
        return _rounded(qp, with_mask, x, words)
    y, mask = (jax.ShapeDtypeStruct(x.shape, dtype) for dtype in (x.dtype, BOOL))
    return jax.pure_callback(
        functools.partial(_on_host, qp, with_mask, x.shape),
        (y, mask) if with_mask else y,
        x,
        words,
        # Noise depends on an element's index, and chosen scales on one example.
        vmap_method="expand_dims" if words is None and isinstance(qp, QParams) else "sequential",
    )


# XLA's threads flush subnormals to zero.
@with_subnormals()
def _on_host(qp: QParams | Scheme, with_mask: bool, shape: Shape, x: Any, words: Any) -> Any:
    x = np.asarray(x)
    if x.ndim > len(shape):
        qp = qparams_from(scaling_of(qp).moved(HOST).batched(shape, x.ndim - len(shape)))
    return _rounded(qp, with_mask, x, words)


def _rounded(qp: QParams | Scheme, with_mask: bool, x: Any, words: Any) -> Any:
    if isinstance(qp, Scheme):
        if not with_mask:
            return fake_quantize_dynamic(x, qp, seed=_number(words))
        qp = choose_qparams(x, qp)
    return apply.fake_quantize(x, qp, return_mask=with_mask, seed=_number(words))


def _number(words: Any) -> int | None:
    if words is None:
        return None
    low, high = np.asarray(words).tolist()
    return high << 32 | low
