"""The two traversals that run any `Step`: with vectors along the blocks, or across them.

Both read memory once, in order, a row of the grid at a time. Their operands are a `Plan`'s
geometry, the fields of a `Job`, and the arrays for its totals.
"""

from typing import Any

from nbquant._arithmetic.step import Site, Step, Tally, locate_row
from nbquant._dtypes import INT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, minimum, traced, where
from nbquant.cpu._partials import (
    accumulate,
    active,
    fold_rows,
    folded_totals,
    identities,
    staging,
    store_all,
)
from nbquant.cpu._target import WIDTH


def along_blocks(
    task: int,
    geometry: Any,
    step: Any,
    inputs: Any,
    outputs: Any,
    per_block: Any,
    uniform: Any,
    totals: Any,
) -> None:
    """For blocks that are long within a row: all the lanes of a vector share their params."""
    share, axes = geometry
    memory = (inputs, outputs)
    at, stop, totals, first, last = _claim(share, task, totals)
    for total in range(first, last, WIDTH):
        _reset(step, totals, total, min(last - total, WIDTH))
    columns, length, _, index_stride = axes[-1]
    shared, staged = _load_params(uniform, 0), staging(step)
    row, column = divmod(at, columns)
    while at < stop:
        block, index = locate_row(axes, row)
        origin = index - row * columns * index_stride
        row_stop = min(at - column + columns, stop)
        block_stop = at + length
        if column:
            block += column // length
            block_stop -= column % length
        while at < row_stop:
            # Totals are folded for a vector's worth of blocks at once.
            batch = 0
            while batch < WIDTH and at < row_stop:
                end = min(block_stop, row_stop)
                params = _load_params(per_block, block + batch)
                place = (params, shared, origin, index_stride, block + batch)
                partial = identities(step)
                while at + WIDTH <= end:
                    partial = _visit(step, memory, totals, place, at, None, partial)
                    at += WIDTH
                if at < end:
                    partial = _visit(step, memory, totals, place, at, end - at, partial)
                store_all(staged, batch * WIDTH, None, partial)
                at = end
                block_stop += length
                batch += 1
            _fold_into(step, totals, block, batch, staged)
            block += batch
        row += 1
        column = 0


def across_blocks(
    task: int,
    geometry: Any,
    step: Any,
    inputs: Any,
    outputs: Any,
    per_block: Any,
    uniform: Any,
    totals: Any,
    short: Any,
) -> None:
    """For blocks that are short within a row: each lane has its own params.

    `short` is None if blocks are one element long. Otherwise it is their length, and the step must
    have no totals.
    """
    share, axes = geometry
    memory = (inputs, outputs)
    at, stop, totals, first, last = _claim(share, task, totals)
    for total in range(first, last, WIDTH):
        _reset(step, totals, total, min(last - total, WIDTH))
    columns, length, _, index_stride = axes[-1]
    shared, reciprocal = _load_params(uniform, 0), _reciprocal(short)
    row, column = divmod(at, columns)
    while at < stop:
        block, index = locate_row(axes, row)
        origin = index - row * columns * index_stride
        row_stop = min(at - column + columns, stop)
        block_start = at
        if column:
            block += column // length
            block_start -= column % length
        place = (per_block, shared, origin, index_stride, block, block_start, short, reciprocal)
        while at + WIDTH <= row_stop:
            _visit_across(step, memory, totals, place, at, None)
            at += WIDTH
        if at < row_stop:
            _visit_across(step, memory, totals, place, at, row_stop - at)
        at = row_stop
        row += 1
        column = 0


@traced
def _claim(share: Any, task: Lanes, totals: Any) -> tuple[Any, ...]:
    """The task's elements, its own copy of the totals, and the range of them that it fills."""
    size, span, piece, pieces, total_size, total_span = share
    group, part = task // pieces, task % pieces
    start = group * span + part * piece
    stop = minimum(minimum(start + piece, (group + 1) * span), size)
    own = tuple(total.view(total.dtype, part * total_size) for total in totals)
    return start, stop, own, group * total_span, minimum((group + 1) * total_span, total_size)


@traced
def _reset(step: Step, totals: Any, at: Lanes, count: Lanes) -> None:
    for total, buffer in zip(step.totals, totals, strict=True):
        buffer.store(at, constant([total.identity] * WIDTH, total.dtype), count)


@traced
def _load_params(params: Any, block: Lanes) -> tuple[Any, ...]:
    return tuple(param.load(block) if isinstance(param, Buffer) else param for param in params)


@traced
def _visit(
    step: Step, memory: Any, totals: Any, place: Any, at: Lanes, count: Lanes | None, partial: Any
) -> tuple[Lanes, ...]:
    """Applies the step to one vector, or to its first `count` lanes, and adds to `partial`."""
    inputs, outputs = memory
    params, shared, origin, index_stride, block = place
    index = (origin + at * index_stride).to(UINT64) + iota(WIDTH, UINT64) * index_stride.to(UINT64)
    values = (buffer.load(at, WIDTH, count) for buffer in inputs)
    results = step.apply(Site((*params, *shared), index), *values)

    if isinstance(step, Tally):
        for bin, weight in results:
            _scatter_add(totals[0], block * step.bins + bin.to(INT64), active(weight, count, 0))
        return ()
    store_all.py_func(outputs, at, count, results[: len(outputs)])
    return accumulate(step, partial, results[len(outputs) :], count)


def _scatter_add(counts: Buffer, index: Lanes, weight: Lanes) -> None:
    for lane in range(WIDTH):
        counts.store(index[lane], counts.load(index[lane]) + weight[lane])


@traced
def _reciprocal(length: Lanes | None) -> Lanes | None:
    """`n * reciprocal >> 32` is `n // length`, as long as `n * length` is below 2**32."""
    return None if length is None else constant(1 << 32, INT64) // length + 1


@traced
def _visit_across(step: Step, memory: Any, totals: Any, place: Any, at: Lanes, count: Any) -> None:
    per_block, shared, origin, index_stride, block, block_start, length, reciprocal = place
    offset = at - block_start
    if length is None:
        block, lanes, available = block + offset, iota(WIDTH), count
    else:
        passed = offset * reciprocal >> 32
        phase = (offset - passed * length).to(INT32)
        lanes = (phase + iota(WIDTH)) * ((reciprocal >> 16) + 1).to(INT32) >> 16
        block += passed
    if count is not None:
        # Lanes beyond the row must not name blocks beyond it.
        lanes = where(iota(WIDTH) < count.to(INT32), lanes, 0)

    def load(param: Buffer) -> Lanes:
        if length is None:
            return param.load(block, WIDTH, available)
        return param.load(block, WIDTH, minimum(param.length - block, WIDTH)).take(lanes)

    params = tuple(None if param is None else load(param) for param in per_block)
    folded = totals if folded_totals(step) else ()
    partial = tuple(total.load(block, WIDTH, count) for total in folded)
    place = (params, shared, origin, index_stride, block + lanes.to(INT64))
    partial = _visit.py_func(step, memory, totals, place, at, count, partial)
    store_all.py_func(folded, block, count, partial)


@traced
def _fold_into(step: Step, totals: Any, block: Lanes, count: Lanes, staged: Any) -> None:
    for total, buffer, rows in zip(folded_totals(step), totals, staged, strict=False):
        folded = fold_rows(total, rows)
        buffer.store(block, total.combine(buffer.load(block, WIDTH, count), folded), count)
