"""The sums of a block of output pixels: from a tile's registers through the output stage."""

import math
from typing import Any

import numpy as np

from nbquant._base.dtypes import INT32, INT64
from nbquant._lanes import Buffer, Lanes, constant, scratch, traced
from nbquant.cpu._compiler import helper, never_inline, subroutine
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn._tiles import TALLEST, Tile

#: The most pixels in a block, whose sums stay in the first-level cache.
MOST_ROWS = 16 * TALLEST


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def split(tiles: int, panels: int, threads: int, gathering: float = 0.2) -> tuple[int, int]:
    """Into how many parts to cut the rows and the panels. `gathering` is a row's cost in panels."""

    def cost(parts: tuple[int, int]) -> float:
        # Fetching a panel costs about one tile more.
        return (math.ceil(tiles / parts[0]) + 1) * (math.ceil(panels / parts[1]) + gathering)

    choices = range(1, min(threads, tiles) + 1)
    return min(((parts, min(threads // parts, panels)) for parts in choices), key=cost)


@helper
def part(total: int, number: int, parts: int) -> tuple[int, int]:
    return total * number // parts, total * (number + 1) // parts


@helper
def first_aligned(memory: Any) -> int:
    """The index at which the first cache line starts. NumPy is slower to tell the address."""
    return int(-np.int64(memory.ctypes.data) % CACHE_LINE // memory.itemsize)


@subroutine
def finish(
    tile: Any, sums: Any, size: Any, stage: Any, channel: int, out: Any, pixel: int, pitch: int
) -> None:
    """Takes a block of sums through the output stage."""
    never_inline()
    count, width = size
    params = _load_params(tile, stage[1], channel)
    for row in range(count):
        result, at = _apply(tile, stage, params, sums, row), (pixel + row) * pitch + channel
        if width == sizes(tile)[1]:
            _store(out, at, result, None)
        else:
            _store(out, at, result, width)


def _sum_dtype(panels: Buffer) -> np.dtype:
    return panels.dtype if panels.dtype.kind == "f" else INT32


@traced
def sizes(tile: Tile) -> tuple[Lanes, Lanes]:
    return constant(tile.rows, INT64), constant(tile.columns, INT64)


@traced
def staging(tile: Tile, panels: Buffer) -> Buffer:
    return scratch(_sum_dtype(panels), MOST_ROWS * tile.columns)


@traced
def zeros(tile: Tile, panels: Buffer) -> tuple[Lanes, ...]:
    return (constant([0] * tile.path.width, _sum_dtype(panels)),) * (tile.rows * tile.vectors)


@traced
def advance(
    tile: Tile, sums: Any, patches: Buffer, read: Lanes, pitch: Lanes, panels: Buffer, lane: Lanes
) -> tuple[Lanes, ...]:
    reads = [read + row * pitch for row in range(tile.rows)]
    return tile.advance(sums, patches, reads, panels, lane)


@traced
def spill(totals: Any, sums: Buffer, at: Lanes) -> None:
    for position, vector in enumerate(totals):
        sums.store(at + position * vector.width, vector)


@traced
def _load_params(tile: Tile, arrays: Any, channel: Lanes) -> tuple[Lanes, ...]:
    return tuple(array.load(channel, tile.columns) for array in arrays)


@traced
def _apply(tile: Tile, stage: Any, params: Any, sums: Buffer, row: Lanes) -> Lanes:
    formula, _, limits = stage
    return formula.apply(sums.load(row * tile.columns, tile.columns), *params, *limits)


@traced
def _store(out: Buffer, at: Lanes, result: Lanes, count: Any) -> None:
    out.store(at, result, count)
