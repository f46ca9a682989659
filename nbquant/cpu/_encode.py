"""The traversal that runs any `OnePass` encoder."""

from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step
from nbquant._base.dtypes import FLOAT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, minimum, scratch, where
from nbquant._lanes.control import Variable, either, loop, loop_while, pieces
from nbquant._layouts.bits import row_of
from nbquant._layouts.encoders import Choice, OnePass
from nbquant.cpu._caches import in_sequence
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._partials import Partials, Staging
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH

_ZERO = constant(0, INT64)


def encode(
    encoder: OnePass, x: np.ndarray, data: np.ndarray | None, blocks: int, length: int
) -> int | None:
    blocks_per_task = max(TASK_SIZE // max(length, 1), 1)
    # A batch is read twice, so it should stay in the first-level cache.
    batch_size = min(max(blocks_per_task // 4, 1), WIDTH)
    bad = np.full(-(-blocks // blocks_per_task), blocks)
    share = (blocks, length, blocks_per_task, batch_size)
    launch(bad.size, x.size, bind(_kernel, encoder, share, x, data, bad))
    first = int(bad.min(initial=blocks))
    return None if first == blocks else first


@traced_kernel
def _kernel(
    task: Lanes, encoder: OnePass, share: Any, x: Buffer, data: Buffer | None, bad: Buffer
) -> None:
    """Measures a batch of blocks, chooses their headers in one vector, then writes them.

    `bad[task]` gets the first block that is not valid, if there is one.
    """
    blocks, length, blocks_per_task, batch_size = share
    length, staging = encoder.layout.length(length), Staging(encoder.statistic)
    next_block, stop = (
        Variable(task * blocks_per_task),
        minimum((task + 1) * blocks_per_task, blocks),
    )
    for _ in loop_while(lambda: next_block.get() < stop):
        first = next_block.get()
        batch = minimum(batch_size, stop - first)
        for i in loop(0, batch):
            staging.put(i, _measure(encoder.statistic, row_of(x, first + i, length), length))
        choice = encoder.choose(*staging.folded())
        first_invalid = where(choice.valid, WIDTH, iota(WIDTH)).fold(minimum).to(INT64)
        with either(first_invalid < batch) as (refused, accepted):
            with refused:
                bad.store(task, first + first_invalid)
                next_block.set(stop)
            with accepted:
                if data is not None:
                    _write(encoder, choice, x, data, first, batch, length)
                next_block.set(first + batch)


def _measure(statistic: Step, block: Buffer, length: Lanes) -> Partials:
    partials = Partials(statistic)
    for at, count in pieces(_ZERO, length, WIDTH):
        with in_sequence():
            values = block.load(at, WIDTH, count).to(FLOAT32)
        partials.add(statistic.apply(Site(at.to(UINT64) + iota(WIDTH, UINT64)), values), count)
    return partials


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
        for at, count in pieces(_ZERO, layout.positions(length), WIDTH):
            with in_sequence():
                encoder.store_piece(places, values, own_params, at, WIDTH, count)


def _by_lane(vector: Lanes) -> Buffer:
    buffer = scratch(vector.dtype, WIDTH)
    buffer.store(0, vector.broadcast(WIDTH))
    return buffer
