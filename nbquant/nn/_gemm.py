"""The matrix product under every layer with weights.

Each output pixel is a row of activations, gathered a cache-sized block at a time. The weights are
packed once, into panels as wide as a register tile. A tile runs over the whole reduction, so a
block's sums reach the output stage without leaving the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.job import Array
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import INT8, INT16, INT32
from nbquant._lanes import Buffer, Lanes, scratch, traced
from nbquant.cpu._caches import aligned_empty
from nbquant.cpu._compiler import Flat, bind, never_inline, subroutine
from nbquant.cpu._launch import thread_limit
from nbquant.cpu._target import CACHE_LINE
from nbquant.nn import _depthwise, _excess, _sums, _tiles
from nbquant.nn._dots import in_pairs
from nbquant.nn._output import OutputStage
from nbquant.nn._patches import CHUNK, gather, sum_rows
from nbquant.nn._runners import AT_ONCE, Runner
from nbquant.nn._tiles import DenseTile, DepthwiseTile, Tile
from nbquant.nn._window import Window

#: The size of a block of gathered rows, which every panel reuses from the second-level cache.
_BLOCK_BYTES = 1 << 17


class Panels:
    """Weights of shape `(groups, columns, length)`, in the order that a tile reads them.

    They are int8, or floats if they are `depthwise`: one group, whose columns each have their own
    input. A tile widens them if its instruction needs that. Any inputs give exact sums, but
    a layer that `has_small_inputs` is faster, unless many neighbouring codes add up to over 256.
    """

    def __init__(
        self, matrices: np.ndarray, depthwise: bool = False, has_small_inputs: bool = False
    ) -> None:
        self.shape = groups, columns, length = matrices.shape
        self.depthwise = depthwise
        path = _tiles.fastest_path()
        path = in_pairs(path) if has_small_inputs else path
        if depthwise:
            self.tile: Tile = DepthwiseTile(path, 2)
        else:
            wide, narrow = DenseTile(path, path.vectors), DenseTile(path, 2)
            wasteful = _sums.round_up(columns, narrow.columns) < 0.8 * _sums.round_up(
                columns, wide.columns
            )
            self.tile = narrow if wasteful else wide
            self.patch_dtype = path.operands[0]
        self.steps, depth = self.tile.counts(columns, length)[1], self.tile.depth
        padded = np.zeros((groups, columns, self.steps * depth), matrices.dtype)
        padded[..., :length] = matrices
        # A tile's loads may reach past the last panel.
        self.data = aligned_empty((padded.size + self.tile.columns * depth,), padded.dtype, 0)
        self.data[padded.size :] = 0
        for part, panels in self._panels_in(self.data):
            panels[...] = padded.view(panels.dtype)[:, part].reshape(panels.shape)

    @property
    def takes_signed_bytes(self) -> bool:
        """Whether the activations are multiplied as int8. Otherwise they are unsigned."""
        return not self.depthwise and self.patch_dtype == INT8

    def _panels_in(self, data: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Each group's `panels_of`, whose items are the weights that share a lane."""
        (groups, columns, _), steps = self.shape, self.steps
        lanes = data.view(f"i{self.tile.depth * data.itemsize}")[: groups * columns * steps]
        by_group = lanes.reshape(groups, columns * steps)
        return _tiles.panels_of(by_group, columns, steps, self.tile.columns)

    def unpacked(self) -> np.ndarray:
        """The matrices that these were made from."""
        groups, columns, length = self.shape
        padded = np.empty((groups, columns, self.steps * self.tile.depth), self.data.dtype)
        for part, panels in self._panels_in(self.data):
            lanes = padded.view(panels.dtype)[:, part]
            lanes[...] = panels.reshape(lanes.shape)
        return padded[..., :length]

    def _centered(self, zero: np.ndarray) -> np.ndarray:
        """A depthwise layer has so few weights that this is the quickest way with zero points."""
        weights = self.data.astype(INT16)
        for part, panels in self._panels_in(weights):
            panels -= zero[part].reshape(*panels.shape[:3], 1)
        return weights

    def multiply(
        self,
        image: tuple[Array, int, int],
        window: Window,
        weight_zero: np.ndarray | None,
        stage: OutputStage,
        out: Array,
        runner: Runner = AT_ONCE,
    ) -> None:
        """Fills the dense, interleaved `out`. For `image`, see `gather`.

        `weight_zero` is taken from each column's weights.
        """
        if not out.size:
            return
        if self.depthwise:
            weights = self.data if weight_zero is None else self._centered(weight_zero)
            operands = (self.tile, weights, self.shape[1], image, window, stage, out)
            return _depthwise.convolve(*operands, runner)
        plan = _plan(self.tile, self.shape, self.patch_dtype, window, out.size, thread_limit())
        patches = runner.workspace("patches", plan.patch_size, self.patch_dtype)
        excess = None
        if self.tile.path.saturates:
            excess = runner.workspace("excess", plan.patch_size // 4 * _excess.ENTRY_WORDS, INT32)
        arrays = (image, self.data, patches, excess, weight_zero, stage, out)
        runner.launch(plan.tasks, plan.work, bind(_multiply, plan.operands, *arrays))


class _Tasks(NamedTuple):
    tasks: int
    work: int
    patch_size: int
    operands: Flat


@functools.lru_cache(maxsize=1024)
def _plan(
    tile: Tile, shape: Shape, patch_dtype: np.dtype, window: Window, outputs: int, threads: int
) -> _Tasks:
    """How the work is shared. Each output is computed by one task, so no result depends on it."""
    groups, columns, length = shape
    per_group, steps = tile.counts(columns, length)
    pixels, taps = outputs // (groups * columns), window.rows.taps * window.columns.taps
    tiles = math.ceil(pixels / tile.rows)
    row_parts, panel_parts = _sums.split(tiles, groups * per_group, threads)
    # The number of channels that a row holds for each tap.
    depth = length // taps
    row_bytes = _sums.round_up(taps * depth * patch_dtype.itemsize + CHUNK, CACHE_LINE)
    own_tiles = math.ceil(tiles / row_parts)
    most_rows = min(_BLOCK_BYTES / row_bytes, _sums.MOST_ROWS)
    blocks = math.ceil(own_tiles * tile.rows / most_rows)
    block, pitch = math.ceil(own_tiles / blocks) * tile.rows, row_bytes // patch_dtype.itemsize
    # There is room to align the block.
    share, tasks = block * pitch + CACHE_LINE, row_parts * panel_parts
    split = (pixels, row_parts, panel_parts, block, share, pitch)
    operands = Flat((tile, window, split, (groups, columns, depth, per_group, steps, tile.depth)))
    work = outputs * (1 + length // 64)
    return _Tasks(tasks, work, tasks * share, operands)


def _multiply(
    task: int,
    plan: Any,
    image: Any,
    panels: Any,
    memory: Any,
    excess: Any,
    weight_zero: Any,
    stage: Any,
    out: Any,
) -> None:
    tile, window, split, sizes = plan
    pixels, row_parts, panel_parts, block, share, pitch = split
    groups, columns, depth, per_group, steps, step_move = sizes
    patches = memory[task * share + _sums.first_aligned(memory) : (task + 1) * share]
    tile_rows, tile_columns = _sums.sizes(tile)
    first_tile, last_tile = _sums.part(-(-pixels // tile_rows), task // panel_parts, row_parts)
    first_panel, last_panel = _sums.part(groups * per_group, task % panel_parts, panel_parts)
    stop = min(last_tile * tile_rows, pixels)
    length = window[0][1] * window[1][1] * depth
    sums, row_sums, listed = _sums.staging(tile, panels), _row_sums(), 0
    if excess is not None:
        entries = excess[task * share // 4 * _excess.ENTRY_WORDS :]
    for start in range(first_tile * tile_rows, stop, block):
        count = min(block, stop - start)
        for panel in range(first_panel, last_panel):
            group, column = panel // per_group, panel % per_group * tile_columns
            if panel == first_panel or column == 0:
                channels = (group * depth, depth, groups * depth)
                gather(image, window, channels, start, count, patches, pitch)
                if weight_zero is not None:
                    sum_rows(patches, pitch, length, count, row_sums)
                if excess is not None:
                    listed = _excess.set_aside(patches, pitch, count, steps, entries)
            reads = (step_move, pitch, count)
            channel, width = group * columns + column, min(tile_columns, columns - column)
            _sum_tiles(tile, patches, reads, panels, (channel * steps, width, steps), sums)
            if excess is not None:
                _excess.add_back(tile, entries, listed, panels, channel * steps, width, sums)
            if weight_zero is not None:
                for row in range(count):
                    _subtract(tile, sums, row, weight_zero, channel, row_sums[row])
            _sums.finish(tile, sums, (count, width), stage, channel, out, start, groups * columns)


@subroutine
def _sum_tiles(tile: Any, patches: Any, reads: Any, panels: Any, panel: Any, sums: Any) -> None:
    """Multiplies a block of rows by one panel."""
    never_inline()
    (step_move, pitch, count), (first_lane, width, steps) = reads, panel
    tile_rows, tile_columns = _sums.sizes(tile)
    for row in range(0, count, tile_rows):
        totals, read, lane = _sums.zeros(tile, panels), row * pitch, first_lane
        for _ in range(steps):
            totals = _sums.advance(tile, totals, patches, read, pitch, panels, lane)
            read += step_move
            lane += width
        _sums.spill(totals, sums, row * tile_columns)


@traced
def _subtract(
    tile: Tile, sums: Buffer, row: Lanes, weight_zero: Buffer, channel: Lanes, row_sum: Lanes
) -> None:
    at, lanes = row * tile.columns, tile.columns
    sums.store(at, sums.load(at, lanes) - weight_zero.load(channel, lanes) * row_sum)


@traced
def _row_sums() -> Buffer:
    return scratch(INT32, _sums.MOST_ROWS)
