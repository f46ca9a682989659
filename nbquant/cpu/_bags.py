"""The traversal that adds up encoded rows."""

from typing import Any

import numpy as np
from numba import float32

from nbquant._device import Bags
from nbquant._dtypes import FLOAT32, INT64
from nbquant._lanes import Buffer, Lanes, constant, traced
from nbquant._layouts.layout import Layout, block_geometry
from nbquant.cpu._caches import (
    CACHE_LINE,
    prefetch,
)
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._plan import TASK_SIZE
from nbquant.cpu._target import WIDTH

#: How many indices ahead the rows are asked for.
_LOOKAHEAD = 16


def embedding_bag(
    layout: Layout,
    data: np.ndarray,
    bags: Bags,
    y: np.ndarray,
    length: int,
    blocks_per_row: int,
) -> None:
    work = y.size + bags.indices.size * y.shape[1]
    bags_per_task = max(len(y) * TASK_SIZE // work, 1)
    share = (bags_per_task, length, blocks_per_row, data.shape[1], int(bags.mean))
    stage = bind(_kernel, layout, share, data, bags[:3], y)
    launch(-(-len(y) // bags_per_task), work, stage)


def _kernel(task: int, layout: Any, share: Any, data: Any, bags: Any, y: Any) -> None:
    """Adds up each bag's rows in its row of `y`, in the order of its indices."""
    bags_per_task, length, blocks_per_row, row_bytes, mean = share
    indices, offsets, weights = bags
    length, positions = block_geometry(layout, length)
    columns = length * blocks_per_row
    for bag in range(task * bags_per_task, min((task + 1) * bags_per_task, offsets.size)):
        start = _item(offsets, bag)
        stop = _item(offsets, bag + 1) if bag + 1 < offsets.size else indices.size
        total = y[bag * columns : (bag + 1) * columns]
        total[:] = 0
        for i in range(start, stop):
            upcoming = _item(indices, min(i + _LOOKAHEAD, indices.size - 1)) * row_bytes
            for byte in range(upcoming & -CACHE_LINE, upcoming + row_bytes, CACHE_LINE):
                prefetch(data, byte)
            for part in range(blocks_per_row):
                block = _item(indices, i) * blocks_per_row + part
                term = _open_term(layout, data, block, length, weights, i)
                at = 0
                while at + WIDTH <= positions:
                    _add_term(layout, term, total, part * length, at, None)
                    at += WIDTH
                if at < positions:
                    _add_term(layout, term, total, part * length, at, positions - at)
        if mean and stop > start:
            share_of_each = float32(1) / float32(stop - start)
            for column in range(columns):
                total[column] *= share_of_each


@traced
def _item(integers: Buffer, i: Lanes) -> Lanes:
    return integers.load(i).to(INT64)


@traced
def _open_term(
    layout: Layout, data: Buffer, block: Lanes, length: Lanes, weights: Any, i: Lanes
) -> Any:
    weight = constant(1, FLOAT32) if weights is None else weights.load(i).to(FLOAT32)
    return *layout.open(data, block, length), weight


@traced
def _add_term(
    layout: Layout, term: Any, total: Buffer, start: Lanes, at: Lanes, count: Any
) -> None:
    fields, codes, weight = term
    for index, code in layout.load_codes(codes, at, WIDTH, count):
        before = total.load(start + index, WIDTH, count)
        total.store(start + index, layout.accumulate(before, weight, code, *fields), count)
