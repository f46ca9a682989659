"""The two traversals that run any `Step`: with vectors along the blocks, or across them.

Both read memory once, in order, a row of the grid at a time. Their operands are a `Plan`'s
geometry, a `Manner` and the distance to a later input to ask for, the fields of a `Job`, and the
arrays for its totals.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally, locate_row
from nbquant._dtypes import INT32, INT64, UINT64
from nbquant._lanes import (
    Buffer,
    Lanes,
    Static,
    clamp,
    constant,
    iota,
    minimum,
    static,
    traced,
    where,
)
from nbquant.cpu._caches import Stores, finish_stores, in_sequence, prefetch, through_memory
from nbquant.cpu._partials import (
    accumulate,
    active,
    fold_rows,
    fold_runs,
    folded_totals,
    identities,
    staging,
    store_all,
)
from nbquant.cpu._target import WIDTH

#: A load may have to wait for the addresses of all earlier stores, so a tally loads many at once.
_TALLY_WIDTH = 4 * WIDTH


@static
class Manner(Static):
    stores: Stores
    #: Positions cost far less as uint32, where that holds them.
    positions: np.dtype
    #: Whether a task comes back to a block, so that it must add to the totals in memory.
    revisits: bool


def along_blocks(
    task: int,
    geometry: Any,
    access: Any,
    step: Any,
    inputs: Any,
    outputs: Any,
    per_block: Any,
    uniform: Any,
    operands: Any,
    totals: Any,
) -> None:
    """For blocks that are long within a row: all the lanes of a vector share their params."""
    share, axes = geometry
    at, stop, totals, first, last = _claim(share, task, totals)
    for total in range(first, last, WIDTH):
        _reset(step, access[0], totals, total, min(last - total, WIDTH))
    columns, length, _, index_stride = axes[-1]
    memory = (inputs, outputs, totals, access)
    shared, staged, width = (_load_params(uniform, 0), operands), staging(step), _width_along(step)
    blocks_run_on, batch = len(axes) == 2 and axes[0][1] == 1, 0
    row, column = divmod(at, columns)
    block, index = locate_row(axes, row)
    while at < stop:
        origin = index - row * columns * index_stride
        row_stop = min(at - column + columns, stop)
        block_stop = at + length
        if column:
            block += column // length
            block_stop -= column % length
        while at < row_stop:
            end = min(block_stop, row_stop)
            place = (_load_params(per_block, block), shared, origin, index_stride, block)
            partial = identities(step)
            while at + width <= end:
                partial = _visit_along(step, memory, place, at, None, partial)
                at += width
            if at < end:
                partial = _visit_along(step, memory, place, at, end - at, partial)
            store_all(staged, batch * WIDTH, None, partial)
            at = end
            block_stop += length
            block += 1
            batch += 1
            # Totals are folded for a vector's worth of consecutive blocks at once.
            if batch == WIDTH or at == stop or (at == row_stop and not blocks_run_on):
                _fold_into(step, memory, block - batch, batch, staged)
                batch = 0
        row += 1
        column = 0
        block, index = (block, index + axes[0][3]) if blocks_run_on else locate_row(axes, row)
    _finish(access[0])


@static
class Short(Static):
    """A block length below two vectors. Knowing it lets fixed shuffles map lanes to blocks."""

    length: int
    #: How many rows of a block to take at once. A row may be repeated, which must do no harm.
    rows: int = 1


def across_blocks(
    task: int,
    geometry: Any,
    access: Any,
    step: Any,
    inputs: Any,
    outputs: Any,
    per_block: Any,
    uniform: Any,
    operands: Any,
    totals: Any,
    short: Any,
) -> None:
    """For blocks that are short within a row: takes a vector's worth of blocks at a time."""
    share, axes = geometry
    at, stop, totals, first, last = _claim(share, task, totals)
    for total in range(first, last, WIDTH):
        _reset(step, access[0], totals, total, min(last - total, WIDTH))
    columns, _, _, index_stride = axes[-1]
    memory = (inputs, outputs, totals, access)
    shared, length = (_load_params(uniform, 0), operands), _length_of(short)
    # A block that two tasks share goes to the second.
    at -= at % columns % length
    if stop < share[0]:
        stop -= stop % columns % length
    row, column = divmod(at, columns)
    while at < stop:
        block, index = locate_row(axes, row)
        block += column // length
        place = (per_block, shared, index - row * columns * index_stride, index_stride)
        row_stop = min(at - column + columns, stop)
        more = _more_rows(short, axes, row, column, (stop - at) // columns)
        while at + WIDTH * length <= row_stop:
            _visit_across(step, short, memory, place, block, (at, more, columns), None)
            at += WIDTH * length
            block += WIDTH
        if at < row_stop:
            _visit_across(step, short, memory, place, block, (at, more, columns), row_stop - at)
        at = row_stop + more * columns
        row += 1 + more
        column = 0
    _finish(access[0])


@traced
def _finish(manner: Manner) -> None:
    finish_stores.py_func(manner.stores)


@traced
def _claim(share: Any, task: Lanes, totals: Any) -> tuple[Any, ...]:
    """The task's elements, its own copy of the totals, and the range of them that it fills."""
    size, span, piece, pieces, total_size, total_span = share
    group, part = task // pieces, task % pieces
    start = minimum(group * span + part * piece, size)
    stop = minimum(minimum(start + piece, (group + 1) * span), size)
    own = tuple(total.view(total.dtype, part * total_size) for total in totals)
    return start, stop, own, group * total_span, minimum((group + 1) * total_span, total_size)


@traced
def _reset(step: Step, manner: Manner, totals: Any, at: Lanes, count: Lanes) -> None:
    for total, buffer in zip(step.totals, totals if manner.revisits else (), strict=False):
        buffer.store(at, constant([total.identity] * WIDTH, total.dtype), count)


@traced
def _load_params(params: Any, block: Lanes) -> tuple[Any, ...]:
    return tuple(param.load(block) if isinstance(param, Buffer) else param for param in params)


@traced
def _width_along(step: Step) -> Lanes:
    return constant(_TALLY_WIDTH if isinstance(step, Tally) and step.is_brief else WIDTH, INT64)


@traced
def _length_of(short: Short) -> Lanes:
    return constant(short.length, INT64)


@traced
def _more_rows(short: Short, axes: Any, row: Lanes, column: Lanes, whole_rows: Lanes) -> Lanes:
    """How many of the next rows have the same blocks as this one, and are to be taken with it."""
    if short.rows == 1:
        return constant(0, INT64)
    length, block, _, _ = axes[-2]
    place = row % length
    rows = minimum(minimum(block - place % block, length - place), whole_rows)
    return where(column == 0, clamp(rows, 1, short.rows) - 1, 0)


def _visit(step: Step, memory: Any, place: Any, at: Lanes, count: Any, width: int = WIDTH) -> Any:
    """Applies the step to one vector, or to its first `count` lanes, and returns the terms."""
    inputs, outputs, totals, (manner, lookahead) = memory
    params, (uniform, operands), origin, index_stride, block = place
    first, stride = (n.to(manner.positions) for n in (origin + at * index_stride, index_stride))
    index = (first + iota(width, manner.positions) * stride).to(UINT64)
    if lookahead is not None:
        prefetch.py_func(inputs[0], at + lookahead)
    with in_sequence():
        values = [buffer.load(at, width, count) for buffer in inputs]
    results = step.apply(Site((*params, *uniform), index, operands), *values)
    if isinstance(step, Tally):
        counts = totals[0].view(INT64, block[0] * step.bins)
        for bin, weight in results:
            # Idle lanes add nothing to the first lane's block, which is this task's to write.
            index = active((block - block[0]).to(INT32) * step.bins + bin, count, 0)
            _scatter_add(counts, index, active(weight, count, 0))
        return ()
    with in_sequence(manner.stores):
        store_all.py_func(outputs, at, count, results[: len(outputs)])
    return results[len(outputs) :]


def _scatter_add(counts: Buffer, index: Lanes, weight: Lanes) -> None:
    positions, amounts = through_memory(index), through_memory(weight)
    for _ in range(0, index.width, 8):
        # Several positions are read ahead, for the same reason as with `_TALLY_WIDTH`.
        for position in list(islice(positions, 8)):
            counts.store(position, counts.load(position) + next(amounts))


@traced
def _visit_along(step: Step, memory: Any, place: Any, at: Lanes, count: Any, partial: Any) -> Any:
    width = _width_along.py_func(step).value.constant
    return accumulate(step, partial, _visit(step, memory, place, at, count, width), count)


@traced
def _fold_into(step: Step, memory: Any, block: Lanes, count: Lanes, staged: Any) -> None:
    _add_totals(step, memory, block, count, map(fold_rows, folded_totals(step), staged))


def _add_totals(step: Step, memory: Any, block: Lanes, count: Any, folded: Iterable[Lanes]) -> None:
    _, _, buffers, (manner, _) = memory
    for total, buffer, lanes in zip(folded_totals(step), buffers, folded, strict=False):
        if manner.revisits:
            lanes = total.combine(buffer.load(block, WIDTH, count), lanes)
        with in_sequence():
            buffer.store(block, lanes, count)


@traced
def _visit_across(
    step: Step, short: Short, memory: Any, place: Any, block: Lanes, rows: Any, count: Any
) -> None:
    """Visits `WIDTH` blocks, or those that hold the first `count` elements, in each row."""
    (per_block, *common), (at, more, columns) = place, rows
    length = short.length
    blocks = None if count is None else (count + (length - 1)) // length
    with in_sequence():
        loaded = [param and param.load(block, WIDTH, blocks) for param in per_block]
    vectors = []
    for start in range(0, WIDTH * length, WIDTH):
        owners = [i // length for i in range(start, start + WIDTH)]
        params = [None if param is None else param[owners] for param in loaded]
        left = None if count is None else clamp(count - start, 0, WIDTH)
        site = (params, *common, block + constant(owners, INT64))
        partial = identities.py_func(step)
        for row in range(short.rows):
            first = at + start + minimum(more, row) * columns
            partial = accumulate(step, partial, _visit(step, memory, site, first, left), left)
        vectors.append(partial)
    by_total = map(list, zip(*vectors, strict=True))
    _add_totals(step, memory, block, blocks, map(fold_runs, folded_totals(step), by_total))
