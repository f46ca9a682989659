"""The functions that choose qparams from data."""

from __future__ import annotations

import numpy as np

from nbquant._arithmetic.clipping import Candidate, KeepBetter, SquaredError
from nbquant._arithmetic.elementwise import Quantize, RoundTrip, RuleStep
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.scales import ChooseTensorScale, Choosing
from nbquant._arithmetic.statistics import Extremes, KeysToFloats, LargestMagnitude
from nbquant._arithmetic.step import as_operand
from nbquant._backend.device import Array, Device, Job
from nbquant._base.blocks import Granularity, Grid, grid_of
from nbquant._base.dtypes import FLOAT32
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayLike, ArrayT, BlockLike, Integer, Operand, Out
from nbquant._interop.arrays import Source
from nbquant._ops.apply import key_for, raw_bits
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, qparams_from
from nbquant._values.recipe import Recipe
from nbquant._values.rule import checked_rule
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
    source = Source("x", x)
    grid = source.grid(Granularity.checked(axis, block))
    dtype = source.compute_dtype
    lo, hi = source.empty_per_block(dtype, grid), source.empty_per_block(dtype, grid)
    finish = Job(KeysToFloats(), (), (lo, hi))
    source.device.reduce(Job(Extremes(dtype), (source.array,)), grid, finish)
    return source.deliver(lo), source.deliver(hi)


@eager
def choose_qparams(x: Operand, scheme: Scheme) -> QParams:
    """The qparams that `scheme` gives the finite values of `x`.

    Their arrays are on the device of `x`. Raises `TypeError` unless `x` holds floats and is in
    memory, and `ValueError` if the scheme's `axis` or `block` does not fit it. For a Dask array,
    use an observer.

    >>> nq.choose_qparams([0.0, 127.5], nq.Scheme("int8"))
    QParams(int8, scale=0.5, zero_point=-128)
    """
    source, recipe = Source("x", x), recipe_of(scheme)
    grid = source.grid(recipe.granularity)
    return _as_qparams(source, recipe, grid, _choose(source, recipe, grid))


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
    source, recipe = Source("x", x), recipe_of(scheme)
    codes = source.result(recipe.rule.format.dtype)
    step, output = Quantize(recipe.rule.method), raw_bits(codes, recipe.rule.format)
    grid, scales = _run_dynamic(step, source, recipe, output, seed)
    return Quantized(source.deliver(codes), _as_qparams(source, recipe, grid, scales))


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
    y = source.result(source.array.dtype, out)
    _run_dynamic(RoundTrip(recipe.rule.method, False), source, recipe, y, seed)
    return source.deliver(y, out)


def scales_from_range(device: Device, recipe: Recipe, lo: Array, hi: Array) -> Scales:
    """The scales for blocks whose extremes are known, in their shape. Both are in C order."""
    tensor_scale = _tensor_scale(device, recipe, (lo, hi), lo.dtype)
    scale, zero, _ = _scales_from(device, recipe, (lo, hi), lo.dtype, tensor_scale)
    return Scales(
        scale.reshape(lo.shape), zero if zero is None else zero.reshape(lo.shape), tensor_scale
    )


def _run_dynamic(
    step: RuleStep, source: Source, recipe: Recipe, output: Array, seed: Integer | None
) -> tuple[Grid, Scales]:
    device, inputs, key = source.device, (source.array,), key_for(step, seed, source.device)
    grid, dtype = source.grid(recipe.granularity, step.indexed), source.compute_dtype
    if recipe.clip_search:
        scales = _choose(source, recipe, grid)
    else:
        tensor_scale = _tensor_scale(device, recipe, inputs, dtype)
        scales = _empty_scales(device, recipe, grid.blocks, tensor_scale)
    operands = recipe.rule.operands(device, dtype)
    job = Job(
        step,
        inputs,
        (output,),
        BlockScale(scales.block, scales.zero),
        Shared(scales.tensor, key),
        operands,
    )
    if recipe.clip_search:
        device.run(job, grid)
    else:
        device.run_dynamic(recipe.statistic(dtype), _choosing(recipe, scales, dtype), job, grid)
    return grid, scales


def _choose(source: Source, recipe: Recipe, grid: Grid) -> Scales:
    device, dtype = source.device, source.compute_dtype
    measure = Job(recipe.statistic(dtype), (source.array,))
    tensor_scale = _tensor_scale(device, recipe, measure.inputs, dtype)
    if recipe.clip_search:
        return _search_clipping(source, recipe, grid, device.run(measure, grid), tensor_scale)
    scales = _empty_scales(device, recipe, grid.blocks, tensor_scale)
    device.reduce(measure, grid, _choosing(recipe, scales, dtype))
    return scales


def _search_clipping(
    source: Source, recipe: Recipe, grid: Grid, statistics: tuple[Array, ...], tensor_scale: Array
) -> Scales:
    """Keeps, for each block, the fraction of its range that gives the least squared error."""
    device, dtype, rule = source.device, source.compute_dtype, recipe.rule
    # Stochastic rounding is judged by nearest rounding, so that the choice needs no seed.
    rounding = "nearest_even" if rule.rounding == "stochastic" else rule.rounding
    rule = checked_rule(rule.format, rounding, rule.arithmetic, True)
    operands = rule.operands(device, dtype)
    measure = Job(
        SquaredError(rule.method), (source.array,), (), (), Shared(tensor_scale), operands
    )

    def attempt(kept: float) -> tuple[Scales, tuple[Array, ...]]:
        fraction = as_operand(kept, FLOAT32)
        scales = _scales_from(device, recipe, statistics, dtype, tensor_scale, fraction)
        per_block = Candidate(scales.block, scales.zero, statistics[0], statistics[-1])
        errors = device.run(measure._replace(per_block=per_block), grid)
        return scales, (*errors, *_chosen(scales))

    scales, best = attempt(1.0)
    for kept in np.linspace(1.0, 0.5, recipe.clip_search + 1)[1:]:
        device.map(Job(KeepBetter(), (*best, *attempt(kept)[1]), best))
    return scales


def _scales_from(
    device: Device,
    recipe: Recipe,
    statistics: tuple[Array, ...],
    dtype: np.dtype,
    tensor_scale: Array,
    kept: int | None = None,
) -> Scales:
    scales = _empty_scales(device, recipe, statistics[0].size, tensor_scale)
    device.map(_choosing(recipe, scales, dtype, kept)._replace(inputs=statistics))
    return scales


def _choosing(recipe: Recipe, scales: Scales, dtype: np.dtype, kept: int | None = None) -> Job:
    """The job that fills `scales`, once it has statistics of `dtype` as its inputs."""
    uniform = Choosing(scales.tensor, kept)
    return Job(recipe.choose, (), _chosen(scales), (), uniform, recipe.limits(dtype))


def _chosen(scales: Scales) -> tuple[Array, ...]:
    return (scales.block,) if scales.zero is None else (scales.block, scales.zero)


def _empty_scales(device: Device, recipe: Recipe, blocks: int, tensor_scale: Array) -> Scales:
    zero_dtype = recipe.choose.zero_dtype
    zero = None if zero_dtype is None else device.empty((blocks,), zero_dtype)
    return Scales(device.empty((blocks,), FLOAT32), zero, tensor_scale)


def _tensor_scale(
    device: Device, recipe: Recipe, arrays: tuple[Array, ...], dtype: np.dtype
) -> Array | None:
    """The tensor scale for the values in `arrays`."""
    if recipe.tensor_scale is False:
        return None
    if recipe.tensor_scale is not True:
        return device.upload(np.array(recipe.tensor_scale, FLOAT32))
    grid = grid_of((arrays[0].size,))
    magnitudes = tuple(device.run(Job(LargestMagnitude(dtype), (a,)), grid)[0] for a in arrays)
    result = device.empty((), FLOAT32)
    limits = recipe.tensor_limits(dtype)
    device.map(Job(ChooseTensorScale(), magnitudes, (result,), operands=limits))
    return result


def _as_qparams(source: Source, recipe: Recipe, grid: Grid, scales: Scales) -> QParams:
    scale, zero = (a if a is None else source.per_block(a, grid) for a in scales[:2])
    return qparams_from(recipe.scaling(source.device, Scales(scale, zero, scales.tensor)))
