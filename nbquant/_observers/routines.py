"""The routines that take a batch into an observer's `State`."""

import numpy as np

from nbquant._arithmetic.elementwise import RoundTrip
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.statistics import Averaging, Extremes, Observe
from nbquant._arithmetic.step import as_operand
from nbquant._backend.job import Job
from nbquant._backend.planner import Planner, Slot
from nbquant._base.blocks import Granularity, Order, Shape, grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64
from nbquant._interop.arrays import plan_per_block
from nbquant._observers.state import check_same_blocks
from nbquant._ops.choosing import plan_from_range
from nbquant._values.recipe import Recipe

#: The shape and the dtype of a state's ranges, and the averaging constant or None.
Kept = tuple[Shape, np.dtype, float | None]


def plan_union(
    planner: Planner, weight: float | None, _: np.dtype, *states: Slot, in_place: bool = False
) -> tuple[Slot, ...]:
    """Of two ranges with their counts, or their average. `_` is the dtype of the second."""
    dtype = FLOAT64 if 8 in (states[0].dtype.itemsize, states[3].dtype.itemsize) else FLOAT32
    outputs = states[:3]
    if not (in_place and dtype == states[0].dtype):
        outputs = tuple(planner.empty(states[0].shape, kind) for kind in (dtype, dtype, INT64))
    uniform = Averaging(None if weight is None else as_operand(weight, dtype))
    planner.map(Job(Observe(dtype), states, outputs, uniform=uniform))
    return outputs


def plan_update(
    planner: Planner, granularity: Granularity, kept: Kept, x: Slot, *state: Slot
) -> tuple[Slot, ...]:
    """How many values were skipped in each block, and then the new range and its counts."""
    return _updated(planner, granularity, kept, *planner.source(x), state)


def plan_training(
    planner: Planner,
    recipe: Recipe,
    kept: Kept,
    with_mask: bool,
    in_place: bool,
    x: Slot,
    *state: Slot,
) -> tuple[Slot | None, ...]:
    """`x` fake-quantized for the range after it, its mask or None, and `plan_update`'s results."""
    x, order = planner.source(x)
    updated = _updated(planner, recipe.granularity, kept, x, order, state, in_place)
    scale, zero, tensor_scale = plan_from_range(planner, recipe, *updated[1:3])
    y = planner.empty(x.shape, x.dtype, order)
    mask = planner.empty(x.shape, BOOL, order) if with_mask else None
    job = Job(
        RoundTrip(recipe.rule.method, with_mask),
        (x,),
        (y, mask) if mask else (y,),
        BlockScale(planner.dense(scale, order), zero and planner.dense(zero, order)),
        Shared(tensor_scale),
        recipe.rule.operands(planner, COMPUTE_DTYPE[x.dtype]),
    )
    planner.run(job, grid_of(x.shape, recipe.granularity, order))
    return y, mask, *updated


def _updated(
    planner: Planner,
    granularity: Granularity,
    kept: Kept,
    x: Slot,
    order: Order,
    state: tuple[Slot, ...],
    in_place: bool = False,
) -> tuple[Slot, ...]:
    grid, (shape, _, weight) = grid_of(x.shape, granularity, order), kept
    check_same_blocks("x", shape, grid.scale_shape)
    totals = planner.run(Job(Extremes(COMPUTE_DTYPE[x.dtype], True, True), (x,)), grid)
    batch = [plan_per_block(planner, total, grid, order) for total in totals]
    batch = batch if order is None else [planner.dense(total) for total in batch]
    return batch[2], *plan_union(planner, weight, batch[0].dtype, *state, *batch, in_place=in_place)
