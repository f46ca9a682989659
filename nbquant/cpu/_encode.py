"""The traversal that writes any `Layout`."""

from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site
from nbquant._dtypes import FLOAT32, UINT64
from nbquant._lanes import Buffer, Lanes, iota, minimum, scratch, traced, where
from nbquant._layouts.bits import row_of
from nbquant._layouts.layout import Layout, block_geometry
from nbquant.cpu._caches import in_sequence
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._partials import accumulate, fold_rows, identities, staging, store_all
from nbquant.cpu._plan import TASK_SIZE
from nbquant.cpu._target import WIDTH


def encode(
    layout: Layout, x: np.ndarray, data: np.ndarray | None, blocks: int, length: int
) -> int | None:
    blocks_per_task = max(TASK_SIZE // max(length, 1), 1)
    # A batch is read twice, so it should stay in the first-level cache.
    batch_size = min(max(blocks_per_task // 4, 1), WIDTH)
    bad = np.full(-(-blocks // blocks_per_task), blocks)
    share = (blocks, length, blocks_per_task, batch_size)
    launch(bad.size, x.size, bind(_kernel, layout, layout.statistic, share, x, data, bad))
    first = int(bad.min(initial=blocks))
    return None if first == blocks else first


def _kernel(
    task: int, layout: Any, statistic: Any, share: Any, x: Any, data: Any, bad: Any
) -> None:
    """Measures a batch of blocks, chooses their headers in one vector, then writes them.

    `bad[task]` gets the first block that is not valid, if there is one. `data` may be None.
    """
    blocks, length, blocks_per_task, batch_size = share
    length, positions = block_geometry(layout, length)
    staged, choices = staging(statistic), _choice_staging(layout)
    stop = min((task + 1) * blocks_per_task, blocks)
    for first in range(task * blocks_per_task, stop, batch_size):
        batch = min(batch_size, stop - first)
        for i in range(batch):
            partial = identities(statistic)
            at = 0
            while at + WIDTH <= length:
                partial = _measure(layout, x, (first + i) * length, at, None, partial)
                at += WIDTH
            if at < length:
                partial = _measure(layout, x, (first + i) * length, at, length - at, partial)
            store_all(staged, i * WIDTH, None, partial)
        first_invalid = _choose(layout, staged, choices)
        if first_invalid < batch:
            bad[task] = first + first_invalid
            return
        if data is None:
            continue
        for i in range(batch):
            block = _write_header(layout, x, data, first + i, length, choices, i)
            at = 0
            while at + WIDTH <= positions:
                _write_codes(layout, block, at, None)
                at += WIDTH
            if at < positions:
                _write_codes(layout, block, at, positions - at)


@traced
def _measure(layout: Layout, x: Buffer, start: Lanes, at: Lanes, count: Any, partial: Any) -> Any:
    with in_sequence():
        values = x.load(start + at, WIDTH, count).to(FLOAT32)
    site = Site((), at.to(UINT64) + iota(WIDTH, UINT64))
    terms = layout.statistic.apply(site, values)
    return accumulate(layout.statistic, partial, terms, count)


@traced
def _choice_staging(layout: Layout) -> Any:
    fields, params, _ = layout.choose(*identities.py_func(layout.statistic))
    return tuple(tuple(scratch(lanes.dtype, WIDTH) for lanes in part) for part in (fields, params))


@traced
def _choose(layout: Layout, staged: Any, choices: Any) -> Lanes:
    """Returns the first lane that is not valid, or `WIDTH`."""
    rows = zip(layout.statistic.totals, staged, strict=True)
    *choice, valid = layout.choose(*(fold_rows(total, buffer) for total, buffer in rows))
    for buffers, values in zip(choices, choice, strict=True):
        store_all.py_func(buffers, 0, None, values)
    return where(valid, WIDTH, iota(WIDTH)).fold(minimum)


@traced
def _write_header(
    layout: Layout, x: Buffer, data: Any, block: Lanes, length: Lanes, choices: Any, lane: Lanes
) -> Any:
    if data is None:
        return None
    header, codes = layout.split(data, block, length)
    for field, chosen in zip(header, choices[0], strict=True):
        field.store(0, chosen.load(lane))
    return row_of(x, block, length), codes, tuple(param.load(lane) for param in choices[1])


@traced
def _write_codes(layout: Layout, block: Any, at: Lanes, count: Lanes | None) -> None:
    if block is not None:
        x, codes, params = block
        with in_sequence():
            layout.encode_piece(x, codes, params, at, WIDTH, count)
