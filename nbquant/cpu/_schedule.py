"""Cuts a grid into tasks. The cuts never depend on the number of threads, so neither do sums."""

import math
from typing import NamedTuple

from nbquant._base.blocks import Axis, Grid, grid_of, last_index
from nbquant._base.dtypes import UINT32, UINT64
from nbquant.cpu._target import WIDTH

#: The elements in a task: enough to hide its set-up, few enough to stay in cache between stages.
TASK_SIZE = 1 << 14
#: A private copy of the totals must serve this many elements per total to be worth merging.
_ELEMENTS_PER_TOTAL = 64
_SHORT_ROW = 256


class Share(NamedTuple):
    """Task `t` takes piece `t % pieces` of span `t // pieces`.

    A span holds whole blocks. Each piece of it adds into a copy of the totals of its own.
    """

    size: int
    span: int
    piece: int
    pieces: int
    #: The length of one copy of the totals, and how much of it belongs to each span.
    total_size: int = 0
    total_span: int = 0


class Schedule:
    """`repeats` of the grid's rows may be joined into one, whose blocks repeat that many times."""

    def __init__(self, share: Share, axes: tuple[Axis, ...], repeats: int = 1) -> None:
        self.share = share
        self.tasks = -(-share.size // share.span) * share.pieces
        self.repeats = repeats
        self.row = axes[-1]
        #: Whether a block comes in several runs, or has a copy of its totals that some task skips.
        self.revisits = share.pieces > 1 or repeats > 1 or any(a.block > 1 for a in axes[:-1])
        self.positions = UINT32 if last_index(axes) < 1 << 32 else UINT64
        # With at least two axes, most grids share their kernels.
        self.geometry = (share, axes if len(axes) > 1 else (Axis(1, 1, 0, 0), *axes))


def flat_schedule(size: int, span: int) -> Schedule:
    """For a job without blocks, whose tasks must line up with those of another."""
    return Schedule(Share(size, span, span, 1), grid_of((size,)).axes)


def schedule_of(grid: Grid, totals_per_block: int, whole_blocks: bool = False) -> Schedule:
    """`whole_blocks` keeps each block within one task, however large it is."""
    axes, blocks, repeats = grid.axes, grid.blocks, 1
    if totals_per_block <= 1 and not whole_blocks:
        axes, repeats = _join_short_rows(axes)
        blocks *= repeats
    share = Share(grid.size, TASK_SIZE, TASK_SIZE, 1)
    if totals_per_block:
        # A band is the smallest run of memory that holds only whole blocks.
        band = axes[0].block * math.prod(axis.length for axis in axes[1:])
        band_totals = axes[0].block_stride * totals_per_block
        piece = max(2 * TASK_SIZE, _ELEMENTS_PER_TOTAL * band_totals)
        bands = max(TASK_SIZE // band, 1)
        if bands > WIDTH:
            bands -= bands % WIDTH
        span = band * bands
        pieces = 1 if whole_blocks else max(span // piece, 1)
        piece = -(-span // (pieces * WIDTH)) * WIDTH
        share = Share(
            grid.size, span, piece, pieces, blocks * totals_per_block, band_totals * bands
        )
    return Schedule(share, axes, repeats)


def _join_short_rows(axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], int]:
    """Rows that all have the same blocks, such as RGB pixels, are joined to fill the vectors."""
    if len(axes) != 2:
        return axes, 1
    rows, row = axes
    repeats = WIDTH * -(-4 * _SHORT_ROW // (WIDTH * row.length))
    if (
        rows.block != rows.length
        or rows.length < 4 * repeats
        or row.length >= _SHORT_ROW
        or row.length % row.block
        or rows.index_stride != row.length * row.index_stride
    ):
        return axes, 1
    count = -(-rows.length // repeats)
    joined = Axis(count, count, rows.block_stride * repeats, rows.index_stride * repeats)
    return (joined, row._replace(length=row.length * repeats)), repeats
