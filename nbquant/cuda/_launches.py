"""Chooses the kernel and the plan for a job."""

from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.hadamard import Hadamard
from nbquant._arithmetic.step import Step, Tally
from nbquant._base.blocks import Grid, grid_of
from nbquant._base.dtypes import COMPUTE_DTYPE, INT64
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout
from nbquant.cuda import _codec, _copy, _hadamard, _items, _sweep
from nbquant.cuda._compiler import Kernel
from nbquant.cuda._divisor import Divisor
from nbquant.cuda._plan import (
    Arrays,
    Cuts,
    Placement,
    Seating,
    index_dtype,
    plan,
    team_size,
    windows_for,
)
from nbquant.cuda._target import SHARED_BYTES, THREADS
from nbquant.cuda._team import exchange_bytes

#: Several times what a GPU holds at once.
_ENOUGH_CTAS = 4096
#: A map is cut as finely as it can be, since its pieces need no merging.
_MAPS = Cuts(1 << 30)
#: A piece of a block must bring this many values for each of its totals to be worth merging.
_VALUES_PER_TOTAL = 16
#: A few more turns take less time than starting a kernel to merge pieces.
_WHOLE_TURNS = 8
#: In a shorter run a thread would not have enough windows to load together.
_SHORT_RUN = 64
#: The windows that `spread` loads together: fewer if each of their lanes has its own params.
_SPREAD_DEPTH, _STRADDLING_DEPTH = 4, 2
#: How many pieces of bytes, or elements to copy, hide a thread's set-up.
_ITEMS_PER_THREAD = 4

Placements = tuple[Placement, ...]


class Launch(NamedTuple):
    """A kernel, its size, and its first operands, which describe the work."""

    kernel: Kernel
    ctas: int
    shared_bytes: int
    operands: tuple[Any, ...]
    #: The dtype in which the kernel gets the ints among them.
    integer: np.dtype = INT64


def _split(placed: Placements, inputs: int) -> Arrays:
    return Arrays(placed[:inputs], placed[inputs:])


def mapping(grid: Grid, placed: Placements, inputs: int) -> Launch:
    """Takes the job."""
    arrays, row, flat = _split(placed, inputs), grid.axes[-1], grid_of((grid.size,))
    width, origin = windows_for(flat, arrays)
    straddles = any(n % width for n in (row.length, row.block, origin))
    has_long_runs = row.block >= _SHORT_RUN or row.block == 1
    if grid.blocks == 1 or ((has_long_runs or straddles) and windows_for(grid, arrays)[0] > 1):
        shares = plan(grid, arrays, _MAPS)
        return Launch(_sweep.sweep, shares.ctas, 0, (shares,), index_dtype(grid))
    shares = plan(flat, arrays, _MAPS, _STRADDLING_DEPTH if straddles else _SPREAD_DEPTH)
    axes = tuple(
        _sweep.BlockAxis(Divisor.of(length), Divisor.of(block), *strides)
        for length, block, *strides in grid.axes
    )
    return Launch(_sweep.spread, shares.ctas, 0, (shares, axes, straddles), index_dtype(grid))


def reduction(step: Step, grid: Grid, placed: Placements, inputs: int) -> tuple[Launch, int]:
    """Takes the job and the one that finishes it. Also returns the pieces in each block."""
    cuts = Cuts(_ENOUGH_CTAS, _WHOLE_TURNS, _VALUES_PER_TOTAL)
    shares = plan(grid, _split(placed, inputs), cuts)
    shared_bytes = exchange_bytes(step, shares.vectors.blocks)
    launch = Launch(_sweep.sweep, shares.ctas, shared_bytes, (shares,), index_dtype(grid))
    return launch, shares.pieces


def dynamic(statistic: Step, grid: Grid, placed: Placements) -> Launch:
    """Takes the choosing job, then the main one. It may need more shared memory than there is."""
    shares, (_, itemsize) = plan(grid, _split(placed, 1)), placed[0]
    windows_each = -(-shares.windows >> shares.seating.size_bits)
    held_bytes = windows_each * THREADS * shares.vectors.width * itemsize
    shared_bytes = exchange_bytes(statistic, shares.vectors.blocks) + held_bytes
    operands = (shares, statistic)
    return Launch(_sweep.dynamic, shares.ctas, shared_bytes, operands, index_dtype(grid))


def tally(step: Tally, grid: Grid, placed: Placements) -> Launch:
    """Takes the job and the counts."""
    shares = plan(grid, Arrays(placed, ()), Cuts(_ENOUGH_CTAS, least_piece=4 * step.bins))
    kernel, shared_bytes = _sweep.tally_in_shared, step.bins * INT64.itemsize
    fills_cta = not shares.vectors.across and 1 << shares.seating.size_bits == THREADS
    if not fills_cta or shared_bytes > SHARED_BYTES:
        kernel, shared_bytes = _sweep.tally, 0
    return Launch(kernel, shares.ctas, shared_bytes, (shares,), index_dtype(grid))


def items(program: ItemProgram, count: int) -> Launch:
    """Takes the program's operands, and a verdict or None."""
    return Launch(_items.run_items, _ctas_for(count, 1), 0, (program, count))


def transcode(step: RowStep, rows: int, columns: int, width: int) -> Launch:
    """Takes the source and the destination."""
    pieces = _codec.pieces_of(step, columns, width)
    operands = (step, rows, columns, Divisor.of(pieces))
    return Launch(_codec.transcode, _ctas_for(rows * pieces, _ITEMS_PER_THREAD), 0, operands)


def encode(encoder: OnePass, blocks: int, length: int) -> Launch:
    """Takes the values, the bytes or None, and a verdict."""
    pieces = _codec.pieces_of(encoder.layout, length)
    # With fewer than four threads to a block, byte stores would split sectors.
    seating = Seating.of(team_size(pieces, _ITEMS_PER_THREAD, min(pieces, 4)))
    operands = (encoder, seating, blocks, length)
    return Launch(
        _codec.encode, seating.batches(blocks), exchange_bytes(encoder.statistic), operands
    )


def embedding_bag(layout: Layout, bags: int, length: int, blocks_per_row: int) -> Launch:
    """Takes the numbers of rows and indices, the table, the bags, the result, and a verdict."""
    pieces = _codec.pieces_of(layout, length)
    operands = (layout, bags, length, Divisor.of(blocks_per_row), Divisor.of(pieces))
    return Launch(_codec.embedding_bag, _ctas_for(bags * blocks_per_row * pieces, 1), 0, operands)


def hadamard(
    transform: Hadamard, size: int, dtype: np.dtype, wide: bool, most_shared_bytes: int
) -> Launch:
    """Takes the source, the destination, and a seed or None."""
    kept_bytes = _hadamard.kept_bytes(transform, dtype)
    keeps_in_y = kept_bytes > most_shared_bytes
    if keeps_in_y and dtype != COMPUTE_DTYPE[dtype]:
        raise ValueError(
            f"block must be smaller for {dtype} on this GPU, not {transform.block}: that needs "
            f"{kept_bytes:,} bytes of shared memory, and it has {most_shared_bytes:,}"
        )
    ctas = -(-size // _hadamard.values_per_cta(transform, dtype))
    operands = (transform, wide, keeps_in_y, size)
    return Launch(_hadamard.hadamard, ctas, 0 if keeps_in_y else kept_bytes, operands)


def copy(size: int, strides: tuple[_copy.Stride, ...]) -> Launch:
    """Takes the destination and the source."""
    return Launch(_copy.copy, _ctas_for(size, _ITEMS_PER_THREAD), 0, (size, strides))


def _ctas_for(items: int, per_thread: int) -> int:
    """A thread only takes several items once the GPU is full."""
    ctas = -(-items // THREADS)
    return min(ctas, max(ctas // per_thread, _ENOUGH_CTAS))
