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
    Tile,
    ToColumns,
    pitch_for,
)
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Granularity, Shape, grid_of
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, INT64
from nbquant._interop.algebra import Algebra, algebra_of, column_squares
from nbquant._layouts.levels import Graded
from nbquant._layouts.recoding import SHORTEST_PART, ByLevels, Lines, Recode
from nbquant._ops.hessian import Factor, Hessian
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
    x, algebra = device.dense(x), algebra_of(device)
    if not x.size:
        return device.empty(x.shape, dtype)
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    pitch = pitch_for(rows)
    sweep, blocks = Sweep(rounder, dtype), _blocks(device, x.shape, granularity)
    with algebra.settings():
        factor = hessian.factor(algebra, dtype)
        targets, errors, plain = (device.empty((width, pitch), dtype) for _ in range(3))
        state = Progress(targets, errors, plain, device.upload(np.zeros(rows)))
        turning, lower = (factor.places, (pitch, width)), algebra.of(factor.lower)
        device.run_items(ToColumns(dtype), rows, width, x, targets, *turning)
        operands = factor.columns, factor.damping, blocks, params, (rows, width, pitch)
        for start in reversed(range(0, width, TILE)):
            stop = min(start + TILE, width)
            carried = lower[stop:, start:stop].T @ algebra.of(errors)[stop:, :rows]
            square = lower[start:stop, start:stop]
            tile = Tile(start, stop - start, algebra.array(square), algebra.array(carried))
            device.run_items(sweep, rows, TILE * TILE, state, tile, *operands)
        gains = device.upload(_least_gains(algebra, factor, state))
        del state, errors, plain
        result = device.empty(x.shape, dtype)
        device.run_items(FromColumns(dtype), rows, width, x, result, targets, gains, *turning)
    return result


def _least_gains(algebra: Algebra, factor: Factor, state: Progress) -> np.ndarray:
    """For each row, a lower bound on what feedback saves. It is above 0 if any saving is.

    The whole cost of plain rounding would take as long to find as the sweep's own products. But it
    is a sum of squares, so a row needs no more terms once it is over its bar.
    """
    gains = -algebra.device.download(state.bars)
    rows, lower = np.arange(gains.size), algebra.of(factor.lower)
    plain = algebra.of(state.plain)[:, : rows.size]
    for start in factor.richest_tiles:
        terms = algebra.array(lower[start:, start : start + TILE].T @ plain[start:])
        gains[rows] += column_squares(algebra.device, terms)
        in_doubt = np.flatnonzero(gains[rows] <= 0)
        if not in_doubt.size:
            break
        if in_doubt.size <= rows.size // 4:
            rows, plain = rows[in_doubt], plain[:, algebra.put(in_doubt.astype(np.int32))]
    return gains


def _blocks(device: Device, shape: Shape, granularity: Granularity) -> Blocks:
    lengths = [length or n for length, n in zip(granularity.lengths(shape), shape, strict=True)]
    counts, firsts = grid_of(shape, granularity).block_shape, np.zeros((), INT64)
    for axis, n in enumerate(shape[:-1]):
        firsts = (firsts[..., None] + np.arange(n) // lengths[axis]) * counts[axis + 1]
    return Blocks(device.upload(firsts.ravel()), min(lengths[-1], shape[-1]))
