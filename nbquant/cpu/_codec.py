"""The traversals for packed bytes: row by row, encoding, and embedding bags."""

from typing import Any

from numba import float32

from nbquant._arithmetic.step import Site
from nbquant._dtypes import FLOAT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, minimum, scratch, traced, where
from nbquant._layouts.bits import RowStep, row_of
from nbquant._layouts.layout import Layout
from nbquant.cpu._caches import CACHE_LINE, Stores, finish_stores, prefetch, storing
from nbquant.cpu._partials import accumulate, fold_rows, identities, staging, store_all
from nbquant.cpu._target import WIDTH

#: How many indices ahead an embedding bag asks for its rows.
_LOOKAHEAD = 16
_ENCODE_LOOKAHEAD = 512


def transcode(task: int, step: Any, stores: Any, share: Any, source: Any, destination: Any) -> None:
    """Task `t` takes piece `t % pieces` of each row in group `t // pieces`."""
    rows, columns, rows_per_task, piece, pieces = share
    group, part = divmod(task, pieces)
    width, positions = _row_geometry(step, columns)
    stop = min((part + 1) * piece, positions)
    for row in range(group * rows_per_task, min((group + 1) * rows_per_task, rows)):
        opened = _open_row(step, source, destination, row, columns)
        at = part * piece
        while at + width <= stop:
            _apply_row(step, stores, opened, at, None)
            at += width
        if at < stop:
            _apply_row(step, stores, opened, at, stop - at)
    finish_stores(stores)


def _row_width(step: RowStep) -> int:
    return WIDTH * step.widest // 16


@traced
def _row_geometry(step: RowStep, columns: Lanes) -> tuple[Lanes, Lanes]:
    return constant(_row_width(step), INT64), step.positions(columns)


@traced
def _open_row(
    step: RowStep, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes
) -> Any:
    return step.open(source, destination, row, columns)


@traced
def _apply_row(step: RowStep, stores: Stores, opened: Any, at: Lanes, count: Lanes | None) -> None:
    with storing(stores):
        step.apply(opened, at, _row_width(step), count)


def encode(task: int, layout: Any, statistic: Any, share: Any, x: Any, data: Any, bad: Any) -> None:
    """Measures a batch of blocks, chooses their headers in one vector, then writes them.

    `bad[task]` gets the first block that is not valid, if there is one. `data` may be None.
    """
    blocks, length, blocks_per_task, batch_size = share
    length, positions = _block_geometry(layout, length)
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
def _block_geometry(layout: Layout, length: Lanes) -> tuple[Lanes, Lanes]:
    return layout.length(length), layout.positions(length)


@traced
def _measure(layout: Layout, x: Buffer, start: Lanes, at: Lanes, count: Any, partial: Any) -> Any:
    prefetch.py_func(x, start + at + _ENCODE_LOOKAHEAD)
    site = Site((), at.to(UINT64) + iota(WIDTH, UINT64))
    terms = layout.statistic.apply(site, x.load(start + at, WIDTH, count).to(FLOAT32))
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
        layout.encode_piece(x, codes, params, at, WIDTH, count)


def embedding_bag(task: int, layout: Any, share: Any, data: Any, bags: Any, y: Any) -> None:
    """Adds up each bag's rows in its row of `y`, in the order of its indices."""
    bags_per_task, length, blocks_per_row, row_bytes, mean = share
    indices, offsets, weights = bags
    length, positions = _block_geometry(layout, length)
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
