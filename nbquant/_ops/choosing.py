"""The routines that choose scales. Those that give `Scales` give them in their public shape."""

from typing import Any

import numpy as np

from nbquant._arithmetic.clipping import Candidate, KeepBetter, SquaredError
from nbquant._arithmetic.elementwise import Quantize, RuleStep
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.mean import Largest, MeanMagnitude, SumMagnitudes
from nbquant._arithmetic.ranges import LONGEST_TILE, Given, RangeSearch, Rows, trials
from nbquant._arithmetic.scales import ChooseTensorScale, Choosing
from nbquant._arithmetic.statistics import Extremes, KeysToFloats, LargestMagnitude
from nbquant._arithmetic.step import as_operand
from nbquant._backend.device import Device
from nbquant._backend.job import Array, Job, memory_order
from nbquant._backend.planner import Planner, Slot
from nbquant._base.blocks import Granularity, Grid, Order, Shape, grid_of
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32
from nbquant._interop.arrays import per_block, plan_per_block
from nbquant._ops.apply import raw_bits
from nbquant._ops.importance import relative_importance
from nbquant._values.recipe import DEFAULT_STEPS, Recipe
from nbquant._values.rule import Rule, checked_rule
from nbquant._values.scaling import Scales


def plan_extremes(planner: Planner, granularity: Granularity, x: Slot) -> tuple[Slot, ...]:
    x, order = planner.source(x)
    grid, dtype = grid_of(x.shape, granularity, order), COMPUTE_DTYPE[x.dtype]
    ends = planner.empty(grid.scale_shape, dtype), planner.empty(grid.scale_shape, dtype)
    planner.reduce(Job(Extremes(dtype), (x,)), grid, Job(KeysToFloats(), (), ends))
    return tuple(plan_per_block(planner, end, grid, order) for end in ends)


def plan_choice(planner: Planner, recipe: Recipe, x: Slot) -> Scales:
    x, order = planner.source(x)
    grid, dtype = grid_of(x.shape, recipe.granularity, order), COMPUTE_DTYPE[x.dtype]
    scales = _empty_scales(planner, recipe, grid.scale_shape, _tensor_scale(planner, recipe, x))
    choose = _choosing(recipe, scales, dtype)
    if recipe.from_mean:
        planner.map(choose._replace(inputs=(_mean_magnitude(planner, x, grid),)))
    else:
        planner.reduce(Job(recipe.statistic(dtype), (x,)), grid, choose)
    return _public(planner, scales, grid, order)


def _mean_magnitude(planner: Planner, x: Slot, grid: Grid) -> Slot:
    dtype = COMPUTE_DTYPE[x.dtype]
    (largest,) = planner.run(Job(LargestMagnitude(dtype), (x,)), grid)
    sums = planner.run(Job(SumMagnitudes(), (x,), (), Largest(largest)), grid)
    mean = planner.empty(grid.scale_shape, dtype)
    planner.map(Job(MeanMagnitude(), (largest, *sums), (mean,)))
    return mean


def plan_dynamic(
    planner: Planner, step: RuleStep, recipe: Recipe, allocates: bool, x: Slot, y: Any, key: Slot
) -> tuple[Slot | None, ...]:
    """Chooses the scales, and applies the step with them. Returns its result, and their fields."""
    (x, order), format = planner.source(x), recipe.rule.format
    if allocates:
        y = planner.empty(x.shape, format.dtype if isinstance(step, Quantize) else x.dtype, order)
    grid, dtype = grid_of(x.shape, recipe.granularity, order, step.indexed), COMPUTE_DTYPE[x.dtype]
    scales = _empty_scales(planner, recipe, grid.scale_shape, _tensor_scale(planner, recipe, x))
    job = Job(
        step,
        (x,),
        (raw_bits(y, format) if isinstance(step, Quantize) else y,),
        BlockScale(scales.block, scales.zero),
        Shared(scales.tensor, key),
        recipe.rule.operands(planner, dtype),
    )
    planner.run_dynamic(recipe.statistic(dtype), _choosing(recipe, scales, dtype), job, grid)
    return y, *_public(planner, scales, grid, order)


def scales_from_range(device: Device, recipe: Recipe, lo: Array, hi: Array) -> tuple[Array, ...]:
    """The scales for blocks whose extremes are known. Both have one dtype, and are in C order."""
    return device.perform(plan_from_range, (recipe,), lo, hi)


def plan_from_range(planner: Planner, recipe: Recipe, lo: Slot, hi: Slot) -> Scales:
    scales = _empty_scales(planner, recipe, lo.shape, _tensor_scale(planner, recipe, lo, hi))
    planner.map(_choosing(recipe, scales, lo.dtype)._replace(inputs=(lo, hi)))
    return scales


def search_weighted(device: Device, recipe: Recipe, x: Array, importance: np.ndarray) -> Scales:
    """Keeps, for each block, the range that gives the least error with the columns so weighted."""
    if not x.ndim:
        raise ValueError("x must have at least one axis for importance, not shape ()")
    *across, length = recipe.granularity.lengths(x.shape)
    weights = relative_importance(importance, x.shape[-1], length, recipe.rule.format.bits)
    x, steps = device.dense(x), recipe.clip_search or DEFAULT_STEPS
    if not x.size:
        return device.perform(plan_choice, (recipe,), x)
    if all(1 in pair for pair in zip(across, x.shape, strict=False)):
        tried = trials(recipe.choose, steps)
        return device.perform(_plan_in_rows, (recipe,), x, *map(device.upload, (weights, tried)))
    # The integer sums of `SquaredError` are finest, and still safe, if weights average 1.
    starts = np.arange(0, weights.size, length or weights.size)
    counts = np.diff(starts, append=weights.size)
    weights /= np.repeat(np.add.reduceat(weights, starts) / counts, counts)
    each = device.dense(device.upload(np.broadcast_to(weights, x.shape)))
    return search_clipping(device, recipe, x, steps, each)


def _plan_in_rows(
    planner: Planner, recipe: Recipe, x: Slot, importance: Slot, tried: Slot
) -> Scales:
    grid, dtype, width = grid_of(x.shape, recipe.granularity), COMPUTE_DTYPE[x.dtype], x.shape[-1]
    length = min(recipe.granularity.lengths(x.shape)[-1] or width, width)
    tensor_scale, *statistics = _plan_statistics(planner, recipe, None, x)
    scales, rule = _empty_scales(planner, recipe, grid.scale_shape, tensor_scale), _judge(recipe)
    tile = min(1 << (length - 1).bit_length(), LONGEST_TILE)
    search = RangeSearch(recipe.choose, rule.method, dtype, tile, length > tile)
    numbers = recipe.limits(dtype), rule.operands(planner, dtype)
    given = Given(importance, tried, tried.shape[0], tuple(statistics), tensor_scale, *numbers)
    operands = x, Rows(width, length, grid.block_shape[-1]), given, *_chosen(scales)
    planner.run_items(search, operands, x.size // width, width * tried.shape[0])
    return scales


def search_clipping(
    device: Device, recipe: Recipe, x: Array, steps: int, weights: Array | None = None
) -> Scales:
    """Keeps, for each block, the fraction of its range that gives the least squared error.

    Each attempt is a call of its own, so that its arrays do not outlive it.
    """
    order = memory_order(x)
    x, settings = device.dense(x, order), (recipe, order)
    tensor_scale, *statistics = device.perform(_plan_statistics, settings, x)

    def attempt(kept: float) -> tuple[Array, ...]:
        fraction = as_operand(kept, FLOAT32)
        operands = x, weights, fraction, tensor_scale, *statistics
        return device.perform(_plan_attempt, (*settings, weights is None), *operands)

    best = attempt(1.0)
    for kept in np.linspace(1.0, 0.5, steps + 1)[1:]:
        device.map(Job(KeepBetter(), (*best, *attempt(kept)), best))
    grid = grid_of(x.shape, recipe.granularity, order)
    scale, *zero = (per_block(chosen, grid, order) for chosen in best[1:])
    return Scales(scale, zero[0] if zero else None, tensor_scale)


def _plan_statistics(planner: Planner, recipe: Recipe, order: Order, x: Slot) -> tuple[Array, ...]:
    """The tensor scale, and the totals of each block."""
    measure = Job(recipe.statistic(COMPUTE_DTYPE[x.dtype]), (x,))
    grid = grid_of(x.shape, recipe.granularity, order)
    return _tensor_scale(planner, recipe, x), *planner.run(measure, grid)


def _plan_attempt(
    planner: Planner,
    recipe: Recipe,
    order: Order,
    is_unweighted: bool,
    x: Slot,
    weights: Slot,
    kept: Slot,
    tensor_scale: Slot | None,
    *statistics: Slot,
) -> tuple[Slot, ...]:
    """Each block's squared error with that fraction of its range, and the choice that gave it."""
    grid, dtype = grid_of(x.shape, recipe.granularity, order), COMPUTE_DTYPE[x.dtype]
    scales = _empty_scales(planner, recipe, (grid.blocks,), tensor_scale)
    planner.map(_choosing(recipe, scales, dtype, kept)._replace(inputs=statistics))
    rule, inputs = _judge(recipe), (x,) if is_unweighted else (x, weights)
    per_block = Candidate(scales.block, scales.zero, statistics[0], statistics[-1])
    operands = rule.operands(planner, dtype)
    job = Job(SquaredError(rule.method), inputs, (), per_block, Shared(tensor_scale), operands)
    return *planner.run(job, grid), *_chosen(scales)


def _judge(recipe: Recipe) -> Rule:
    """Stochastic rounding is judged by nearest rounding, so that the choice needs no seed."""
    rounding = "nearest_even" if recipe.rule.is_random else recipe.rule.rounding
    return checked_rule(recipe.rule.format, rounding, recipe.rule.arithmetic, True)


def _choosing(recipe: Recipe, scales: Scales, dtype: np.dtype, kept: Slot | None = None) -> Job:
    """The job that fills `scales`, once it has statistics of `dtype` as its inputs."""
    uniform = Choosing(scales.tensor, kept)
    return Job(recipe.choose, (), _chosen(scales), (), uniform, recipe.limits(dtype))


def _chosen(scales: Scales) -> tuple[Slot, ...]:
    return (scales.block,) if scales.zero is None else (scales.block, scales.zero)


def _empty_scales(planner: Planner, recipe: Recipe, shape: Shape, tensor: Slot | None) -> Scales:
    scale, zero_dtype = planner.empty(shape, FLOAT32), recipe.choose.zero_dtype
    return Scales(scale, None if zero_dtype is None else planner.empty(shape, zero_dtype), tensor)


def _public(planner: Planner, scales: Scales, grid: Grid, order: Order) -> Scales:
    scale, zero = (slot and plan_per_block(planner, slot, grid, order) for slot in scales[:2])
    return Scales(scale, zero, scales.tensor)


def _tensor_scale(planner: Planner, recipe: Recipe, *arrays: Slot) -> Slot | None:
    """The tensor scale for the values in `arrays`."""
    if recipe.tensor_scale is False:
        return None
    if recipe.tensor_scale is not True:
        fixed = np.array(recipe.tensor_scale, FLOAT32)
        return planner.later(lambda device: device.upload(fixed.copy()), like=fixed)
    grid, dtype = grid_of((arrays[0].size,)), COMPUTE_DTYPE[arrays[0].dtype]
    magnitudes = tuple(planner.run(Job(LargestMagnitude(dtype), (a,)), grid)[0] for a in arrays)
    result = planner.empty((), FLOAT32)
    limits = recipe.tensor_limits(dtype)
    planner.map(Job(ChooseTensorScale(), magnitudes, (result,), operands=limits))
    return result
