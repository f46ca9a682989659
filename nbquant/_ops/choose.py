"""The functions that choose qparams from data."""

from __future__ import annotations

from nbquant._arithmetic.elementwise import Quantize, RuleStep
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Granularity
from nbquant._base.dtypes import COMPUTE_DTYPE
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayLike, ArrayT, BlockLike, Integer, Operand, Out
from nbquant._interop.arrays import Source, take_typed
from nbquant._ops.apply import apply_step, key_for
from nbquant._ops.choosing import plan_choice, plan_dynamic, plan_extremes, search_clipping
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, qparams_from
from nbquant._values.recipe import Recipe
from nbquant._values.scheme import Scheme, recipe_of


@eager
def minmax(
    x: ArrayLike[ArrayT], axis: Integer | None = None, block: BlockLike = None
) -> tuple[ArrayT, ArrayT]:
    """The smallest and largest finite value of each block, in the shape of its scale.

    As in `QParams`, `axis` is the axis that is kept. The results are float32, or float64 if `x` is.
    A block with no finite value gives `(inf, -inf)`.

    Raises `TypeError` unless `x` holds floats, and `ValueError` if `axis` or `block` does not fit.

    >>> nq.minmax([[1.0, -2.0], [3.0, np.inf]], axis=0)
    (array([-2.,  3.]), array([1., 3.]))
    """
    device, array = take_typed("x", x, COMPUTE_DTYPE)
    lo, hi = device.perform(plan_extremes, (Granularity.checked(axis, block),), array)
    return device.export(lo), device.export(hi)


@eager
def choose_qparams(x: Operand, scheme: Scheme) -> QParams:
    """The qparams that `scheme` gives the finite values of `x`.

    Their arrays are on the device of `x`. Raises `TypeError` unless `x` holds floats and is in
    memory, and `ValueError` if the scheme's `axis` or `block` does not fit it. For a Dask array,
    use an observer.

    >>> nq.choose_qparams([0.0, 127.5], nq.Scheme("int8"))
    QParams(int8, scale=0.5, zero_point=-128)
    """
    (device, array), recipe = take_typed("x", x, COMPUTE_DTYPE), recipe_of(scheme)
    if recipe.clip_search:
        return qparams_from(recipe.scaling(device, search_clipping(device, recipe, array)))
    return qparams_from(recipe.scaling(device, device.perform(plan_choice, (recipe,), array)))


@eager
def quantize_dynamic(
    x: ArrayLike[ArrayT], scheme: Scheme, *, seed: Integer | None = None
) -> Quantized[ArrayT]:
    """`quantize` with `choose_qparams(x, scheme)`, reading `x` once if its blocks fit in cache.

    Returns `Quantized(codes, qparams)`. Raises what `choose_qparams` raises.

    >>> codes, qp = nq.quantize_dynamic([0.0, 1.2, 127.5], nq.Scheme("int8"))
    >>> codes, float(qp.scale)
    (array([-128, -126,  127], dtype=int8), 0.5)
    """
    (device, array), recipe = take_typed("x", x, COMPUTE_DTYPE), recipe_of(scheme)
    results = _run_dynamic(recipe.rule.quantize, recipe, device, array, seed)
    return Quantized(device.export(results[0]), qparams_from(recipe.scaling(device, results[1:])))


@eager
def fake_quantize_dynamic(
    x: ArrayLike[ArrayT], scheme: Scheme, *, seed: Integer | None = None, out: Out[ArrayT] = None
) -> ArrayT:
    """`fake_quantize` with `choose_qparams(x, scheme)`, fused like `quantize_dynamic`.

    The result has the dtype of `x`, and `out` may be `x`. Raises what `choose_qparams` raises.

    >>> nq.fake_quantize_dynamic([0.0, 1.2, 127.5], nq.Scheme("int8"))
    array([  0. ,   1. , 127.5])
    """
    source, recipe = Source("x", x), recipe_of(scheme)
    step = recipe.rule.round_trip
    y = None if out is None else source.result(source.array.dtype, out)
    return source.deliver(_run_dynamic(step, recipe, source.device, source.array, seed, y)[0], out)


def _run_dynamic(
    step: RuleStep, recipe: Recipe, device: Device, x: Array, seed: Integer | None, y: Array = None
) -> tuple[Array, ...]:
    """The step's result, which is `y` if that is given, and then the fields of `Scales`."""
    key = key_for(step, seed, device) if seed is not None or recipe.rule.is_random else None
    if not recipe.clip_search:
        return device.perform(plan_dynamic, (step, recipe, y is None), x, y, key)
    scales = search_clipping(device, recipe, x)
    dtype = recipe.rule.format.dtype if isinstance(step, Quantize) else None
    return apply_step(step, recipe.scaling(device, scales), device, x, seed, dtype, y), *scales
