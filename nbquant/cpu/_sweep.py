"""The two traversals that run any `Step`: with vectors along the blocks, or across them.

Both read memory once, in order, a row of the grid at a time. Their operands are a `Schedule`'s
geometry, a `Manner`, the distance to a later input to ask for, a `Job`, and the arrays for its
totals.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step, Tally, like
from nbquant._backend.job import Job
from nbquant._base.dtypes import BOOL, INT32, INT64, UINT64
from nbquant._lanes import (
    Buffer,
    Lanes,
    Static,
    clamp,
    constant,
    iota,
    minimum,
    static,
    where,
)
from nbquant._lanes.control import (
    Variable,
    either,
    loop,
    loop_while,
    narrowing_pieces,
    pieces,
    when,
)
from nbquant.cpu._caches import Stores, finish_stores, in_sequence, prefetch, through_memory
from nbquant.cpu._compiler import traced_kernel
from nbquant.cpu._partials import Partials, Staging, active, fold_runs, folded_totals, store_all
from nbquant.cpu._target import CACHE_LINE, WIDTH


@static
class Manner(Static):
    stores: Stores
    #: Positions cost far less as uint32, where that holds them.
    positions: np.dtype
    #: Whether a task comes back to a block, so that it must add to the totals in memory.
    revisits: bool
    #: How many values `along_blocks` takes at a time, as long as they last, and then after that.
    widths: tuple[int, ...]


@static
class Short(Static):
    """A block length below two vectors. Knowing it lets fixed shuffles map lanes to blocks."""

    length: int
    #: How many rows of a block to take at once. A row may be repeated, which must do no harm.
    rows: int = 1


@traced_kernel
def along_blocks(task: Lanes, *operands: Any) -> None:
    """For blocks that are long within a row: all the lanes of a vector share their params."""
    sweep = _Sweep(task, *operands)
    step, axes, start, stop = sweep.job.step, sweep.axes, sweep.start, sweep.stop
    columns, length, _, index_stride = axes[-1]
    step, widths = step.sketch, sweep.manner.widths
    blocks_run_on = axes[0].block == 1 if len(axes) == 2 else constant(False, BOOL)
    staging, batch = Staging(step), Variable(constant(0, INT64))
    row, first_column = Variable(start // columns), start % columns
    block, index = map(Variable, _locate_row(axes, row.get()))
    block.set(block.get() + first_column // length)
    at, block_stop = Variable(start), Variable(start - first_column % length + length)
    for row_start in loop(start - first_column, stop, columns):
        row_stop = minimum(row_start + columns, stop)
        origin = index.get() - row_start * index_stride
        for _ in loop_while(lambda: at.get() < row_stop):  # noqa: B023
            end, partials = minimum(block_stop.get(), row_stop), Partials(step)
            params = [param and param.load(block.get()) for param in sweep.job.per_block]
            for first, width, count in narrowing_pieces(at.get(), end, widths):
                terms = sweep.visit(step, params, origin, block.get(), first, count, width)
                partials.add(terms, count, width)
            at.set(end)
            block_stop.set(block_stop.get() + length)
            staging.put(batch.get(), partials)
            block.set(block.get() + 1)
            batch.set(batch.get() + 1)
            # Totals are folded for a vector's worth of consecutive blocks at once.
            with when((batch.get() == WIDTH) | (end == stop) | (end == row_stop) & ~blocks_run_on):
                totals = step.resolve(*staging.folded())
                sweep.add_totals(block.get() - batch.get(), batch.get(), totals)
                batch.set(0)
        block_stop.set(row_stop + length)
        row.set(row.get() + 1)
        with either(blocks_run_on) as (running_on, otherwise):
            with running_on:
                index.set(index.get() + axes[0].index_stride)
            with otherwise:
                for variable, value in zip(
                    (block, index), _locate_row(axes, row.get()), strict=True
                ):
                    variable.set(value)
    finish_stores(sweep.manner.stores)


@traced_kernel
def across_blocks(task: Lanes, short: Short, *operands: Any) -> None:
    """For blocks that are short within a row: takes a vector's worth of blocks at a time."""
    sweep = _Sweep(task, *operands)
    axes, (columns, _, _, index_stride) = sweep.axes, sweep.axes[-1]
    # A block that two tasks share goes to the second.
    start, stop = (end - end % columns % short.length for end in (sweep.start, sweep.stop))
    row, next_start = Variable(start // columns), Variable(start)
    for _ in loop_while(lambda: next_start.get() < stop):
        start, row_start = next_start.get(), row.get() * columns
        first_block, index = _locate_row(axes, row.get())
        block = Variable(first_block + (start - row_start) // short.length)
        more = where(start == row_start, _more_rows(short, axes, row.get(), stop - start), 0)
        for at, count in pieces(start, minimum(row_start + columns, stop), WIDTH * short.length):
            starts = [at + minimum(more, each) * columns for each in range(short.rows)]
            _visit_across(
                sweep, short, index - row_start * index_stride, block.get(), starts, count
            )
            block.set(block.get() + WIDTH)
        row.set(row.get() + 1 + more)
        next_start.set(row.get() * columns)
    finish_stores(sweep.manner.stores)


class _Sweep:
    """A task's elements, from `start` to `stop`, and its own copy of the totals."""

    def __init__(
        self, task: Lanes, geometry: Any, manner: Manner, lookahead: Any, job: Job, totals: Any
    ) -> None:
        (size, span, piece, piece_count, total_size, total_span), axes = geometry
        self.axes = axes
        self.manner, self.job, self._lookahead = manner, job, lookahead
        group, part = task // piece_count, task % piece_count
        self.start = minimum(group * span + part * piece, size)
        self.stop = minimum(minimum(self.start + piece, (group + 1) * span), size)
        self._totals = [total.view(total.dtype, part * total_size) for total in totals]
        self._uniform = like(
            job.uniform, (p.load(0) if isinstance(p, Buffer) else p for p in job.uniform)
        )
        if manner.revisits:
            self._reset(group * total_span, minimum((group + 1) * total_span, total_size))

    def _reset(self, first: Lanes, last: Lanes) -> None:
        for at in loop(first, last, WIDTH):
            for total, buffer in zip(self.job.step.totals, self._totals, strict=True):
                identities = constant([total.identity] * WIDTH, total.dtype)
                buffer.store(at, identities, minimum(last - at, WIDTH))

    def visit(
        self,
        step: Step,
        params: Any,
        origin: Lanes,
        block: Lanes,
        at: Lanes,
        count: Any,
        width: int,
    ) -> Sequence[Lanes]:
        """Applies the step to `width` values, or to their first `count`, and returns the terms.

        `origin` is the C-order index that element 0 would have, were the row to reach back to it.
        """
        _, inputs, outputs, per_block, _, operands = self.job
        stride, dtype = self.axes[-1].index_stride, self.manner.positions
        position = (origin + at * stride).to(dtype) + iota(width, dtype) * stride.to(dtype)
        if self._lookahead is not None:
            for line in range(0, width, CACHE_LINE // inputs[0].dtype.itemsize):
                prefetch(inputs[0], at + self._lookahead + line)
        with in_sequence():
            values = [buffer.load(at, width, count) for buffer in inputs]
        site = Site(position.to(UINT64), like(per_block, params), self._uniform, operands)
        results = step.apply(site, *values)
        if isinstance(step, Tally):
            counts = self._totals[0].view(INT64, block[0] * step.bins)
            for bin, weight in results:
                # Idle lanes add nothing to the first lane's block, which is this task's to write.
                index = active((block - block[0]).to(INT32) * step.bins + bin, count, 0)
                _scatter_add(counts, index, active(weight, count, 0))
            return ()
        with in_sequence(self.manner.stores):
            store_all(outputs, at, count, results[: len(outputs)], width)
        return results[len(outputs) :]

    def add_totals(self, block: Lanes, count: Lanes | None, folded: Iterable[Lanes]) -> None:
        """`folded` has a lane for each block from `block` on."""
        totals = folded_totals(self.job.step)
        for total, buffer, lanes in zip(totals, self._totals, folded, strict=False):
            if self.manner.revisits:
                lanes = total.combine(buffer.load(block, WIDTH, count), lanes)
            with in_sequence():
                buffer.store(block, lanes, count)


def _locate_row(axes: Any, row: Lanes) -> tuple[Lanes, Lanes]:
    """The first block, and the C-order index of the first element, of a row along the last axis."""
    row = row.to(UINT64)
    block = index = constant(0, UINT64)
    for position in reversed(range(len(axes) - 1)):
        length, size, block_stride, index_stride = (n.to(UINT64) for n in axes[position])
        row, coordinate = (row // length, row % length) if position else (row, row)
        block += coordinate // size * block_stride
        index += coordinate * index_stride
    return block.to(INT64), index.to(INT64)


def _more_rows(short: Short, axes: Any, row: Lanes, elements_left: Lanes) -> Lanes:
    """How many of the next rows have the same blocks as this one, and are to be taken with it."""
    if short.rows == 1:
        return constant(0, INT64)
    length, block, _, _ = axes[-2]
    place = row % length
    rows = minimum(minimum(block - place % block, length - place), elements_left // axes[-1].length)
    return clamp(rows, 1, short.rows) - 1


def _visit_across(
    sweep: _Sweep, short: Short, origin: Lanes, block: Lanes, starts: list[Lanes], count: Any
) -> None:
    """Visits `WIDTH` blocks, or those that hold the first `count` elements, from each start."""
    step, length = sweep.job.step, short.length
    blocks = None if count is None else (count + (length - 1)) // length
    with in_sequence():
        loaded = [param and param.load(block, WIDTH, blocks) for param in sweep.job.per_block]
    vectors = []
    for offset in range(0, WIDTH * length, WIDTH):
        owners = [i // length for i in range(offset, offset + WIDTH)]
        params = [None if param is None else param[owners] for param in loaded]
        left = None if count is None else clamp(count - offset, 0, WIDTH)
        owner, partials = block + constant(owners, INT64), Partials(step)
        for start in starts:
            partials.add(
                sweep.visit(step, params, origin, owner, start + offset, left, WIDTH), left
            )
        vectors.append(partials.get())
    by_total = map(list, zip(*vectors, strict=True))
    sweep.add_totals(block, blocks, map(fold_runs, folded_totals(step), by_total))


def _scatter_add(counts: Buffer, index: Lanes, weight: Lanes) -> None:
    positions, amounts = through_memory(index), through_memory(weight)
    for _ in range(0, index.width, 8):
        # Several positions are read ahead, since a load may wait for all earlier stores.
        for position in list(islice(positions, 8)):
            counts.store(position, counts.load(position) + next(amounts))
