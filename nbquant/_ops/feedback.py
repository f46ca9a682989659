"""Error feedback. It moves each weight to a target, which plain rounding then gives its code."""

import math
from typing import Any

import numpy as np

from nbquant._arithmetic.feedback import (
    TILE,
    Blocks,
    ByRule,
    FromColumns,
    Progress,
    Rounder,
    RuleParams,
    Sweep,
    ToColumns,
)
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Granularity, Shape, grid_of
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, INT64
from nbquant._interop.algebra import algebra_of
from nbquant._layouts.levels import Graded
from nbquant._layouts.recoding import SHORTEST_PART, ByLevels, Lines, Recode
from nbquant._ops.hessian import Hessian
from nbquant._values.scaling import Scaling


def targets_for(
    device: Device, x: Array, scaling: Scaling, hessian: Hessian, key: int | None
) -> Array:
    """In C order, and as float32 or float64. `key` is that of any stochastic rounding to come."""
    dtype = COMPUTE_DTYPE[x.dtype]
    scaling.check_fits(grid_of(x.shape, scaling.granularity))
    scale, zero, tensor_scale = (a if a is None else device.dense(a) for a in scaling.on(device))
    operands = scaling.rule.host_operands(dtype)
    operands = tuple(o if isinstance(o, int) else device.upload(o) for o in operands)
    params = RuleParams(scale, zero, tensor_scale, key, operands)
    rounder = ByRule(scaling.rule.method)
    return _targets(device, x, dtype, hessian, rounder, scaling.granularity, params)


def recode(device: Device, x: Array, data: Array, layout: Graded, hessian: Hessian) -> None:
    """Chooses the codes in `data` again, and keeps its scales."""
    if not x.size:
        return
    lines, blocks = device.empty((x.size // SHORTEST_PART, 2), FLOAT32), x.size // layout.block
    device.transcode(Lines(layout), data, lines, blocks, layout.block)
    parts = Granularity(block=SHORTEST_PART)
    targets = _targets(device, x, FLOAT32, hessian, ByLevels(layout.levels), parts, lines)
    device.run_items(Recode(layout), blocks, layout.block, targets, lines, data)


def _targets(
    device: Device,
    x: Array,
    dtype: np.dtype,
    hessian: Hessian,
    rounder: Rounder,
    granularity: Granularity,
    params: Any,
) -> Array:
    x, targets, algebra = device.dense(x), device.empty(x.shape, dtype), algebra_of(device)
    if not x.size:
        return targets
    rows, width = shape = math.prod(x.shape[:-1]), x.shape[-1]
    by_column = device.empty((width, rows), dtype), device.empty((width, 2 * rows), dtype)
    state = Progress(*by_column, device.upload(np.zeros(rows)))
    sweep, blocks = Sweep(rounder, dtype), _blocks(device, x.shape, granularity)
    with algebra.settings():
        factor = hessian.factor(algebra, dtype)
        device.run_items(ToColumns(dtype), rows, width, x, state.targets, factor.places, shape)
        lower = algebra.of(factor.lower)
        for start in reversed(range(0, width, TILE)):
            stop = min(start + TILE, width)
            carried = algebra.array(lower[stop:, start:stop].T @ algebra.of(state.errors)[stop:])
            operands = state, carried, factor, blocks, params, (start, stop - start, *shape)
            device.run_items(sweep, rows, TILE * TILE, *operands)
    device.run_items(FromColumns(dtype), rows, width, x, targets, state, factor.places, shape)
    return targets


def _blocks(device: Device, shape: Shape, granularity: Granularity) -> Blocks:
    lengths = [length or n for length, n in zip(granularity.lengths(shape), shape, strict=True)]
    counts, firsts = grid_of(shape, granularity).block_shape, np.zeros((), INT64)
    for axis, n in enumerate(shape[:-1]):
        firsts = (firsts[..., None] + np.arange(n) // lengths[axis]) * counts[axis + 1]
    return Blocks(device.upload(firsts.ravel()), min(lengths[-1], shape[-1]))
