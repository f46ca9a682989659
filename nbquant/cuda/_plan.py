"""Shares a grid out among threads. A plan never depends on the GPU, so neither do sums.

A block is a box of elements, so in memory it is a set of equal *runs*. Aligned *windows* of one
vector each cover a run, but for its ragged ends. A *team* of threads takes a block's windows, and
each thread loads several of them in one *turn*. The teams of one CTA are a *batch*. A large block
is cut into *pieces*, which go to different batches.

Where neighbouring elements belong to different blocks, a team works *across* a vector of blocks.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbquant._base import blocks
from nbquant._base.blocks import Grid
from nbquant._base.dtypes import INT32, INT64
from nbquant._lanes import Static, static
from nbquant.cuda._divisor import Divisor
from nbquant.cuda._emitter import VECTOR_BYTES
from nbquant.cuda._target import THREADS

#: What a thread should be loading at any time, to hide the latency of memory.
_TURN_BYTES = 64
#: More values in a turn, or more lanes in a window, cost registers and compile time.
_TURN_VALUES = 32
_WIDEST = 8
_DEEPEST = 8
#: Neighbouring threads should fill this many bytes together, which memory moves as one.
_SECTOR = 32
#: A team fills the sectors of byte outputs up to this size of block with fewer, wider windows.
_SHORT_BLOCK = 64
#: Across blocks the rows are far apart, and memory is fastest with this many elements from each.
_ACROSS_LINE = 128
#: There a thread also has a param or a total for each lane, which takes this many turns to pay off.
_ACROSS_TURNS = 4
#: A run with ragged ends needs this many vectors for wide accesses to pay.
_LONG_RUN = 16


@static
class Vectors(Static):
    """How a kernel accesses its inputs and outputs."""

    width: int
    #: The windows in a turn.
    depth: int
    #: Whether each lane belongs to a block of its own.
    across: bool
    #: Whether a run may have elements outside its windows.
    ragged: bool
    #: For each input, then each output: whether windows are aligned in it, so one access will do.
    wide: tuple[bool, ...]

    @property
    def blocks(self) -> int:
        """How many blocks a team works on."""
        return self.width if self.across else 1


class TeamAxis(NamedTuple):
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
    vectors: Vectors
    axes: tuple[TeamAxis, ...]
    #: The first element of the array at which a window could start.
    origin: Any
    runs: Any
    windows_per_run: Divisor
    seating: Seating
    #: For one piece of every block.
    teams: Any
    batches: Divisor
    pieces: Any

    @property
    def ctas(self) -> Any:
        return self.batches.value * self.pieces

    @property
    def windows(self) -> Any:
        return self.runs * self.windows_per_run.value


#: An array's address modulo `VECTOR_BYTES`, and its item size.
Placement: TypeAlias = tuple[int, int]


class Arrays(NamedTuple):
    """All that a plan needs to know of a job's inputs and outputs."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]


class Cuts(NamedTuple):
    """Blocks are cut into pieces until there are this many CTAs, within the other two limits."""

    ctas: int
    #: A block stays whole if one team can take it in this many turns.
    whole_turns: int = 1
    least_piece: int = 1


WHOLE = Cuts(1)


def index_dtype(grid: Grid) -> np.dtype:
    """32-bit indices take half the registers. Those of idle threads go beyond the grid's size."""
    padded = math.prod(-(-axis.length // axis.block) * axis.block for axis in grid.axes)
    return INT32 if max(padded, blocks.last_index(grid.axes)) < 1 << 29 else INT64


def plan(grid: Grid, arrays: Arrays, cuts: Cuts = WHOLE, deepest: int = _DEEPEST) -> Plan:
    row = grid.axes[-1]
    across, (width, origin) = row.block == 1 < row.length, windows_for(grid, arrays)
    run = width if across else row.block
    extents = [*(axis.block for axis in grid.axes[:-1]), run]
    axes = tuple(
        TeamAxis(
            axis.length,
            math.prod(inner.length for inner in grid.axes[i + 1 :]),
            axis.index_stride,
            Divisor.of(extent),
            Divisor.of(-(-axis.length // extent)),
        )
        for i, (axis, extent) in enumerate(zip(grid.axes, extents, strict=True))
    )
    runs, teams = math.prod(extents[:-1]), grid.blocks // (width if across else 1)
    windows = runs * (run // width)

    loaded = width * max(sum(itemsize for _, itemsize in arrays.inputs), 1)
    depth = _power_of_two(min(_TURN_BYTES // loaded or 1, _TURN_VALUES // width, deepest))
    # Narrow values leave less time for each, so a thread's set-up is spread over more of them.
    turns = _ACROSS_TURNS if across else 2 if loaded <= 2 * width else 1
    per_thread = depth * turns
    if across:
        side_by_side = _power_of_two(min(teams, _ACROSS_LINE // width))
        size = min(team_size(windows, per_thread), THREADS // side_by_side)
        seating = Seating.of(size, THREADS // size)
    else:
        narrowest = min(itemsize for _, itemsize in arrays.inputs + arrays.outputs)
        size = team_size(windows, per_thread, max(_SECTOR // (width * narrowest), 2))
        seating = Seating.of(size)
    batches, pieces = seating.batches(teams), 1
    if windows > size * depth * cuts.whole_turns:
        most = min(-(-windows // (size * per_thread)), -(-cuts.ctas // batches))
        pieces = max(min(most, grid.size // grid.blocks // cuts.least_piece), 1)

    depth = min(depth, _power_of_two(-(-windows // size)))
    ragged = origin > 0 or not _in_whole_vectors(row, width)
    wide = tuple(
        (at + origin * itemsize) % min(width * itemsize, VECTOR_BYTES) == 0
        for at, itemsize in arrays.inputs + arrays.outputs
    )
    vectors, per_run = Vectors(width, depth, across, ragged, wide), Divisor.of(run // width)
    return Plan(vectors, axes, origin, runs, per_run, seating, teams, Divisor.of(batches), pieces)


def team_size(windows: int, per_thread: int, line: int = 1) -> int:
    """Few enough threads to keep each busy, but a whole `line` of them if there is work for it."""
    wanted = max(-(-windows // per_thread), line if windows >= line else 1, 1)
    return min(_power_of_two(wanted), THREADS)


def windows_for(grid: Grid, arrays: Arrays) -> tuple[int, int]:
    """The widest windows that suit the grid, and their origin. The array holds at least one."""
    row, (inputs, outputs) = grid.axes[-1], arrays
    across = row.block == 1 < row.length
    single = min(_WIDEST, *(VECTOR_BYTES // itemsize for _, itemsize in inputs + outputs))
    # A window may take two loads. Two stores would split every sector.
    double = min(_WIDEST, 2 * single, *(VECTOR_BYTES // itemsize for _, itemsize in outputs))
    widths = [single] if across else [double, single]
    of_bytes = all(itemsize == 1 for _, itemsize in outputs or inputs)
    if of_bytes and not across and (row.block <= _SHORT_BLOCK or not outputs):
        widths.insert(0, VECTOR_BYTES)
    for width in widths:
        # Windows follow the last array, an output if there is one: the cache repairs narrow loads.
        at, itemsize = (inputs + outputs)[-1]
        origin = 0 if across else -(at // itemsize) % width
        is_long = not across and row.block >= _LONG_RUN * width
        if is_long or _in_whole_vectors(row, width):
            return width, origin if is_long else 0
    return 1, 0


def _in_whole_vectors(row: blocks.Axis, width: int) -> bool:
    return row.length % width == 0 and (row.block == 1 or row.block % width == 0)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
