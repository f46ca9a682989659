"""Depthwise convolution of interleaved images.

A channel has too few products to pay for gathering patches. So a task walks down a *strip* of
output columns, and keeps a padded copy of the *lines* of input that the window is on.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.job import Array
from nbquant.cpu._compiler import Flat, bind, never_inline, subroutine
from nbquant.cpu._launch import thread_limit
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn import _sums
from nbquant.nn._output import OutputStage
from nbquant.nn._patches import CHUNK, copy_line
from nbquant.nn._runners import Runner
from nbquant.nn._tiles import Tile
from nbquant.nn._window import Span, Window

#: The lines of a strip should stay in the first-level cache.
_STRIP_BYTES = 1 << 15


class _Line(NamedTuple):
    """A line is `stretches` runs of `pixels` input pixels, which are `step` columns apart."""

    stretches: int
    pixels: int
    step: int
    #: How many pixels a read moves with each output column, and with each tap.
    column_move: int
    tap_move: int

    @classmethod
    def of(cls, span: Span, strip: int) -> "_Line":
        """A plain copy, unless the taps would skip so much that one run for each is smaller."""
        pixels = (strip - 1) * span.stride + (span.taps - 1) * span.dilation + 1
        if pixels <= span.taps * strip:
            return cls(1, pixels, 1, span.stride, span.dilation)
        return cls(span.taps, strip, span.stride, 1, strip)


def convolve(
    tile: Tile,
    panels: np.ndarray,
    channels: int,
    image: tuple[Array, int, int],
    window: Window,
    stage: OutputStage,
    out: Array,
    runner: Runner,
) -> None:
    dtype = image[0].dtype
    tasks, size, operands = _plan(tile, channels, dtype.itemsize, window, out.size, thread_limit())
    work = out.size * (1 + window.rows.taps * window.columns.taps // 4)
    lines = runner.workspace("patches", size, dtype)
    runner.launch(tasks, work, bind(_convolve, operands, image, panels, lines, stage, out))


@functools.lru_cache(maxsize=1024)
def _plan(
    tile: Tile, channels: int, itemsize: int, window: Window, outputs: int, threads: int
) -> tuple[int, int, Flat]:
    """The number of tasks, the memory for their lines, and the kernel's first operand."""
    rows, columns = window
    column_bytes = rows.taps * min(columns.stride, columns.taps) * channels * itemsize
    widest = min(max(_STRIP_BYTES // column_bytes, 3 * tile.rows), _sums.MOST_ROWS)
    strips = math.ceil(columns.positions / widest)
    strip = _sums.round_up(math.ceil(columns.positions / strips), tile.rows)
    strips, line = math.ceil(columns.positions / strip), _Line.of(columns, strip)
    # There is room for a copy's last chunk, and for a tile to read past the last channel.
    line_bytes = line.stretches * line.pixels * channels * itemsize + 2 * CHUNK
    pitch = _sums.round_up(line_bytes, CACHE_LINE) // itemsize
    steps = outputs // (channels * columns.positions) * strips
    tasks, share = min(steps, threads), rows.taps * pitch + CACHE_LINE
    operands = (tile, window, line, (steps, tasks, strips, strip), (channels, share, pitch))
    return tasks, tasks * share, Flat(operands)


def _convolve(
    task: int, plan: Any, image: Any, panels: Any, memory: Any, stage: Any, out: Any
) -> None:
    """Each step is one output row of one strip."""
    tile, window, line, (steps, tasks, strips, strip), (channels, share, pitch) = plan
    height, taps_y, stride_y, dilation_y, top, rows = window[0]
    width, taps_x, stride_x, dilation_x, left, columns = window[1]
    stretches, pixels, column_step, column_move, tap_move = line
    lines = memory[task * share + _sums.first_aligned(memory) : (task + 1) * share]
    sums = _sums.staging(tile, panels)
    moves = (column_move * channels, tap_move * channels, pitch)
    # The lines form a ring, which turns by `fresh` from one output row to the next.
    fresh = min(stride_y // dilation_y, taps_y) if stride_y % dilation_y == 0 else taps_y
    first, stop = _sums.part(steps, task, tasks)
    tile_columns = _sums.sizes(tile)[1]
    for step in range(first, stop):
        index, row = divmod(step, rows)
        batch, column = index // strips, index % strips * strip
        turn = row * fresh % taps_y
        for tap in range(0 if step == first or row == 0 else taps_y - fresh, taps_y):
            y = row * stride_y + tap * dilation_y - top
            source = ((batch * height + y) * width, width if 0 <= y < height else 0, channels)
            for stretch in range(stretches):
                taken = (column * stride_x + stretch * dilation_x - left, pixels, column_step)
                write = (turn + tap) % taps_y * pitch + stretch * pixels * channels
                copy_line(image, source, taken, lines, write)
        count, pixel = min(strip, columns - column), (batch * rows + row) * columns + column
        for channel in range(0, channels, tile_columns):
            size = (count, min(tile_columns, channels - channel))
            _sum_tiles(tile, lines, (channel, turn, size), moves, (taps_y, taps_x), panels, sums)
            _sums.finish(tile, sums, size, stage, channel, out, pixel, channels)


@subroutine
def _sum_tiles(
    tile: Any, lines: Any, place: Any, moves: Any, taps: Any, panels: Any, sums: Any
) -> None:
    """Multiplies one output row of a strip by one panel."""
    never_inline()
    channel, turn, (count, width) = place
    column_move, tap_move, pitch = moves
    tile_rows, tile_columns = _sums.sizes(tile)
    for column in range(0, count, tile_rows):
        totals, lane, line = _sums.zeros(tile, panels), channel * taps[0] * taps[1], turn
        for _ in range(taps[0]):
            read = line * pitch + column * column_move + channel
            for _ in range(taps[1]):
                totals = _sums.advance(tile, totals, lines, read, column_move, panels, lane)
                read += tap_move
                lane += width
            line = line + 1 if line + 1 < taps[0] else 0
        _sums.spill(totals, sums, column * tile_columns)
