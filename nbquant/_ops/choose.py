"""The functions that choose qparams from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbquant._arithmetic.elementwise import Quantize, RuleStep
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Granularity
from nbquant._base.dtypes import COMPUTE_DTYPE
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayLike, ArrayT, BlockLike, Integer, Operand, Out
from nbquant._interop.arrays import Source, take_typed
from nbquant._ops.apply import apply_step, key_for
from nbquant._ops.choosing import (
    plan_choice,
    plan_dynamic,
    plan_extremes,
    search_clipping,
    search_weighted,
)
from nbquant._ops.chunks import fixed_seed
from nbquant._ops.feedback import targets_for
from nbquant._ops.hessian import HasHessian, checked_hessian
from nbquant._ops.importance import checked_importance
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, qparams_from
from nbquant._values.recipe import Recipe
from nbquant._values.scaling import Scales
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
def choose_qparams(x: Operand, scheme: Scheme, *, importance: Operand | None = None) -> QParams:
    """The qparams that `scheme` gives the finite values of `x`.

    `importance` has a finite number, 0 or more, for each column: see `InputObserver`. With it, each
    block gets the range with the least squared error so weighted, of a few dozen that are tried.

    Their arrays are on the device of `x`. Raises `TypeError` unless `x` holds floats and is in
    memory, and `ValueError` if the scheme's `axis` or `block` does not fit it. For a Dask array,
    use an observer.

    >>> nq.choose_qparams([0.0, 127.5], nq.Scheme("int8"))
    QParams(int8, scale=0.5, zero_point=-128)
    """
    (device, array), recipe = take_typed("x", x, COMPUTE_DTYPE), recipe_of(scheme)
    scales = _scales(device, recipe, array, checked_importance(importance))
    return qparams_from(recipe.scaling(device, scales))


@eager
def quantize_dynamic(
    x: ArrayLike[ArrayT],
    scheme: Scheme,
    *,
    importance: Operand | None = None,
    hessian: Operand | HasHessian | None = None,
    seed: Integer | None = None,
) -> Quantized[ArrayT]:
    """`quantize` with `choose_qparams(x, scheme)`, reading `x` once if its blocks fit in cache.

    `importance` is for the choice, and `hessian` for the codes. Its diagonal is the default
    `importance`. Returns `Quantized(codes, qparams)`. Raises what those two functions raise.

    >>> codes, qp = nq.quantize_dynamic([0.0, 1.2, 127.5], nq.Scheme("int8"))
    >>> codes, float(qp.scale)
    (array([-128, -126,  127], dtype=int8), 0.5)
    """
    (device, array), recipe = take_typed("x", x, COMPUTE_DTYPE), recipe_of(scheme)
    step = recipe.rule.quantize
    results = _run_dynamic(step, recipe, device, array, importance, hessian, seed)
    return Quantized(device.export(results[0]), qparams_from(recipe.scaling(device, results[1:])))


@eager
def fake_quantize_dynamic(
    x: ArrayLike[ArrayT],
    scheme: Scheme,
    *,
    importance: Operand | None = None,
    hessian: Operand | HasHessian | None = None,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """`fake_quantize` with `choose_qparams(x, scheme)`, fused like `quantize_dynamic`.

    The result has the dtype of `x`, and `out` may be `x`. For the rest, see `quantize_dynamic`.

    >>> nq.fake_quantize_dynamic([0.0, 1.2, 127.5], nq.Scheme("int8"))
    array([  0. ,   1. , 127.5])
    """
    source = Source("x", x, keep_order=hessian is None)
    step = (recipe := recipe_of(scheme)).rule.round_trip
    y = None if out is None else source.result(source.array.dtype, out)
    results = _run_dynamic(step, recipe, source.device, source.array, importance, hessian, seed, y)
    return source.deliver(results[0], out)


def _run_dynamic(
    step: RuleStep,
    recipe: Recipe,
    device: Device,
    x: Array,
    importance: Any,
    hessian: Any,
    seed: Integer | None,
    y: Array = None,
) -> tuple[Array, ...]:
    """The step's result, which is `y` if that is given, and then the fields of `Scales`."""
    key = key_for(step, seed, device) if seed is not None or recipe.rule.is_random else None
    if importance is None and hessian is None and not (recipe.clip_search or recipe.from_mean):
        return device.perform(plan_dynamic, (step, recipe, y is None), x, y, key)
    if feedback := checked_hessian(hessian):
        feedback.check_fits(device, x)
    weights = checked_importance(importance, None if recipe.from_mean else feedback)
    scales = _scales(device, recipe, x, weights)
    scaling = recipe.scaling(device, scales)
    dtype = recipe.rule.format.dtype if isinstance(step, Quantize) else x.dtype
    if feedback:
        # The sweep must foresee the noise that the codes will get.
        seed = fixed_seed(seed, qparams_from(scaling))
        x = targets_for(device, x, scaling, feedback, key_for(step, seed, device))
    return apply_step(step, scaling, device, x, seed, dtype, y), *scales


def _scales(device: Device, recipe: Recipe, x: Array, importance: np.ndarray | None) -> Scales:
    if importance is not None:
        if recipe.from_mean:
            raise ValueError("importance must be None for a mean magnitude, which is not searched")
        return search_weighted(device, recipe, x, importance)
    if recipe.clip_search:
        return search_clipping(device, recipe, x, recipe.clip_search)
    return device.perform(plan_choice, (recipe,), x)
