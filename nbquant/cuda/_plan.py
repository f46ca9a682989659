"""Shares a grid out among threads. A plan never depends on the GPU, so neither do sums.

A block is a box of elements, so in memory it is a set of equal *runs*. Aligned *windows* of one
vector each cover a run, and a *team* of threads takes a block's windows in turn. The teams of
one CTA are a *batch*. A large block is cut into *pieces*, which go to different batches.

Where neighbouring elements belong to different blocks, a team works *across* a vector of blocks.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

from nbquant import _blocks
from nbquant._blocks import Grid
from nbquant._device import Job
from nbquant._lanes import Static, static
from nbquant.cuda._divisor import Divisor
from nbquant.cuda._target import THREADS, VECTOR_BYTES

#: Enough windows for one thread to hide its set-up.
_WINDOWS_PER_THREAD = 4
#: Neighbouring threads should take this many elements in a row, which is a sector even of bytes.
_LINE = 32
#: More lanes than this would cost registers and compile time for little gain.
_WIDEST = 8
#: Blocks are cut into pieces until there are this many batches, several times what a GPU holds.
_ENOUGH_BATCHES = 4096
#: A run with ragged ends needs this many vectors for wide accesses to pay.
_LONG_RUN = 16


@static
class Vectors(Static):
    """How a kernel accesses its inputs and outputs."""

    width: int
    #: Whether each lane belongs to a block of its own.
    across: bool
    #: For each input, then each output: whether windows are aligned in it, so one access will do.
    wide: tuple[bool, ...]

    @property
    def blocks(self) -> int:
        """How many blocks a team works on."""
        return self.width if self.across else 1


class Axis(NamedTuple):
    length: Any
    stride: Any
    index_stride: Any
    #: How many elements a team covers along this axis, and how many teams cover the axis.
    extent: Divisor
    teams: Divisor


class Seating(NamedTuple):
    """The teams of a CTA. Thread `t` has rank `t >> spacing_bits` modulo the size of a team."""

    size_bits: Any
    spacing_bits: Any

    @classmethod
    def of(cls, size: int, spacing: int = 1) -> "Seating":
        return cls(size.bit_length() - 1, spacing.bit_length() - 1)

    def batches(self, teams: int) -> int:
        return int(-(-(teams << self.size_bits) // THREADS))


class Plan(NamedTuple):
    axes: tuple[Axis, ...]
    #: Windows start this many elements before a multiple of the width.
    phase: Any
    windows_per_run: Divisor
    windows: Any
    seating: Seating
    #: For one piece of every block.
    teams: Any
    batches: Divisor
    pieces: Any

    @property
    def all_batches(self) -> Any:
        return self.batches.value * self.pieces


#: An array's address modulo `VECTOR_BYTES`, and its item size.
_Placement: TypeAlias = tuple[int, int]


def plan(grid: Grid, job: Job, least_piece: int | None) -> tuple[Vectors, Plan]:
    """Pieces have at least `least_piece` elements. None keeps blocks whole."""
    inputs, outputs = (
        tuple([(array.address % VECTOR_BYTES, array.dtype.itemsize) for array in arrays])
        for arrays in (job.inputs, job.outputs)
    )
    return _plan(grid, inputs, outputs, least_piece)


@functools.lru_cache(maxsize=4096)
def _plan(
    grid: Grid,
    inputs: tuple[_Placement, ...],
    outputs: tuple[_Placement, ...],
    least_piece: int | None,
) -> tuple[Vectors, Plan]:
    vectors, phase = _vectors(grid, inputs, outputs)
    row, width = grid.axes[-1], vectors.width
    run = width if vectors.across else row.block
    lead = phase if run == grid.size or _in_whole_vectors(row, width) else width - 1
    windows_per_run = -(-(lead + run) // width)
    extents = [*(axis.block for axis in grid.axes[:-1]), run]
    axes = tuple(
        Axis(
            axis.length,
            math.prod(inner.length for inner in grid.axes[i + 1 :]),
            axis.index_stride,
            Divisor.of(extent),
            Divisor.of(-(-axis.length // extent)),
        )
        for i, (axis, extent) in enumerate(zip(grid.axes, extents, strict=True))
    )
    windows, teams = windows_per_run * math.prod(extents[:-1]), grid.blocks // vectors.blocks

    if vectors.across:
        size = min(team_size(windows, _LINE), THREADS // _power_of_two(min(teams, _LINE // width)))
        seating = Seating.of(size, THREADS // size)
    else:
        size = team_size(windows, width)
        seating = Seating.of(size)
    batches, pieces = seating.batches(teams), 1
    if least_piece is not None:
        most = min(windows // (size * _WINDOWS_PER_THREAD), -(-_ENOUGH_BATCHES // batches))
        pieces = max(min(most, grid.size // grid.blocks // least_piece), 1)
    return vectors, Plan(
        axes,
        phase,
        Divisor.of(windows_per_run),
        windows,
        seating,
        teams,
        Divisor.of(batches),
        pieces,
    )


def team_size(windows: int, width: int) -> int:
    """Few enough threads to keep each busy, but enough to take a line of elements together."""
    wanted = max(-(-windows // _WINDOWS_PER_THREAD), min(windows, _LINE // width), 1)
    return min(_power_of_two(wanted), THREADS)


def _vectors(
    grid: Grid, inputs: tuple[_Placement, ...], outputs: tuple[_Placement, ...]
) -> tuple[Vectors, int]:
    """The widest accesses that suit the grid, and the phase of their windows."""
    row, arrays = grid.axes[-1], inputs + outputs
    across = row.block == 1 < row.length
    single = min(_WIDEST, *(VECTOR_BYTES // itemsize for _, itemsize in arrays))
    # Two loads for each window keep more bytes in flight. Two stores would split every sector.
    double = min(_WIDEST, 2 * single, *(VECTOR_BYTES // itemsize for _, itemsize in outputs))
    for width in (single, 1) if across else (double, single, 1):
        is_long = not across and (row.block == grid.size or row.block >= _LONG_RUN * width)
        if is_long or _in_whole_vectors(row, width):
            break
    # Windows follow the last array, an output if there is one: the cache repairs narrow loads.
    phase = 0 if across else arrays[-1][0] // arrays[-1][1] % width
    wide = [(at - phase * size) % min(width * size, VECTOR_BYTES) == 0 for at, size in arrays]
    return Vectors(width, across, tuple(wide)), phase


def _in_whole_vectors(row: _blocks.Axis, width: int) -> bool:
    return row.length % width == 0 and (row.block == 1 or row.block % width == 0)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
