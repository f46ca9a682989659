"""The traversal that runs any `OnePass` encoder."""

import operator
from collections.abc import Sequence
from typing import Any

from nbquant._arithmetic.step import Site, Step
from nbquant._backend.planner import Planner, Slot
from nbquant._base.dtypes import FLOAT32, INT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, minimum, scratch, where
from nbquant._lanes.control import Variable, either, loop, loop_while, narrowing_pieces, when
from nbquant._layouts.bits import row_of
from nbquant._layouts.encoders import Choice, OnePass
from nbquant.cpu._caches import in_sequence, prefetch
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._partials import Partials, Staging
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, STRIDE, WIDTH
from nbquant.cpu._verdicts import first_refused, new_verdict, refuse

_ZERO = constant(0, INT64)


def encode(
    planner: Planner, encoder: OnePass, x: Slot, data: Slot | None, blocks: int, length: int
) -> Slot:
    blocks_per_task = max(TASK_SIZE // max(length, 1), 1)
    # A batch is read twice, so it should stay in the first-level cache.
    batch_size = min(max(blocks_per_task // 4, 1), WIDTH)
    share, verdict = (blocks, length, blocks_per_task, batch_size), new_verdict(planner)
    stage = bind(_kernel, encoder, share, x, data, verdict)
    plan_launch(planner, -(-blocks // blocks_per_task), x.size, stage)
    return first_refused(planner, verdict)


@traced_kernel
def _kernel(
    task: Lanes, encoder: OnePass, share: Any, x: Buffer, data: Buffer | None, verdict: Buffer
) -> None:
    """Measures a batch of blocks, chooses their headers in one vector, then writes them.

    It stops at the first block that is not valid.
    """
    blocks, length, blocks_per_task, batch_size = share
    length = encoder.layout.length(length)
    next_block, stop = (
        Variable(task * blocks_per_task),
        minimum((task + 1) * blocks_per_task, blocks),
    )
    for _ in loop_while(lambda: next_block.get() < stop):
        first = next_block.get()
        batch = minimum(batch_size, stop - first)
        choice = encoder.choose(*_totals(encoder, row_of(x, first, length), batch, length))
        first_invalid = where(choice.valid, WIDTH, iota(WIDTH)).fold(minimum).to(INT64)
        with either(first_invalid < batch) as (refused, accepted):
            with refused:
                refuse(verdict, first + first_invalid)
                next_block.set(stop)
            with accepted:
                if data is not None:
                    _write(encoder, choice, x, data, first, batch, length)
                next_block.set(first + batch)


def _totals(encoder: OnePass, x: Buffer, batch: Lanes, length: Lanes) -> Sequence[Lanes]:
    """Those of the encoder's statistic, with a lane for each block."""
    blocks = (encoder.layout.block, x, batch, length)
    if encoder.guess is None:
        return _measure(encoder.statistic.sketch, *blocks)
    *guessed, is_right = _measure(encoder.guess, *blocks)
    totals = [Variable(total) for total in guessed]
    with when((~is_right & (iota(WIDTH) < batch.to(INT32))).fold(operator.or_)):
        for total, exact in zip(totals, _measure(encoder.statistic, *blocks), strict=True):
            total.set(exact)
    return [total.get() for total in totals]


def _measure(
    step: Step, block: int | None, x: Buffer, batch: Lanes, length: Lanes
) -> Sequence[Lanes]:
    staging = Staging(step)
    widths = _widths(block)
    for i in loop(0, batch):
        partials = Partials(step)
        for at, width, count in narrowing_pieces(_ZERO, length, widths):
            with in_sequence():
                values = row_of(x, i, length).load(at, width, count).to(FLOAT32)
            site = Site(at.to(UINT64) + iota(width, UINT64))
            partials.add(step.apply(site, values), count, width)
        staging.put(i, partials)
    return step.resolve(*staging.folded())


def _widths(run: int | None) -> tuple[int, ...]:
    """For runs of that many values, or of any number."""
    return (STRIDE, WIDTH) if run is None else (max(min(run, STRIDE), WIDTH), WIDTH)


def _write(
    encoder: OnePass,
    choice: Choice,
    x: Buffer,
    data: Buffer,
    first: Lanes,
    batch: Lanes,
    length: Lanes,
) -> None:
    """Writes the blocks from `first` on, each with its lane of `choice`."""
    layout, params = encoder.layout, [_by_lane(param) for param in choice.params]
    header = {name: _by_lane(field) for name, field in choice.header.items()}
    for i in loop(0, batch):
        places = layout.places(data, first + i, length)
        encoder.store_header(places, {name: field.load(i) for name, field in header.items()})
        values, own_params = row_of(x, first + i, length), [param.load(i) for param in params]
        run = layout.codes[0][1].run
        widths = _widths(layout.block if run == 1 else run)
        for at, width, count in narrowing_pieces(_ZERO, layout.positions(length), widths):
            if layout.block is None:
                # The next batch comes in meanwhile. Behind short blocks it does so unasked.
                for line in range(0, width, CACHE_LINE // x.dtype.itemsize):
                    prefetch(values, batch * length + at + line)
            with in_sequence():
                encoder.store_piece(places, values, own_params, at, width, count)


def _by_lane(vector: Lanes) -> Buffer:
    buffer = scratch(vector.dtype, WIDTH)
    buffer.store(0, vector.broadcast(WIDTH))
    return buffer
