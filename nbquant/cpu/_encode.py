"""The traversal that writes any `Layout`."""

from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step
from nbquant._base.dtypes import FLOAT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, minimum, scratch, where
from nbquant._lanes.control import Variable, either, loop, loop_while, pieces
from nbquant._layouts.bits import row_of
from nbquant._layouts.layout import Choice, Layout
from nbquant.cpu._caches import in_sequence
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._partials import Partials, Staging, store_all
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH

_ZERO = constant(0, INT64)


def encode(
    layout: Layout, x: np.ndarray, data: np.ndarray | None, blocks: int, length: int
) -> int | None:
    blocks_per_task = max(TASK_SIZE // max(length, 1), 1)
    # A batch is read twice, so it should stay in the first-level cache.
    batch_size = min(max(blocks_per_task // 4, 1), WIDTH)
    bad = np.full(-(-blocks // blocks_per_task), blocks)
    share = (blocks, length, blocks_per_task, batch_size)
    launch(bad.size, x.size, bind(_kernel, layout, share, x, data, bad))
    first = int(bad.min(initial=blocks))
    return None if first == blocks else first


@traced_kernel
def _kernel(
    task: Lanes, layout: Layout, share: Any, x: Buffer, data: Buffer | None, bad: Buffer
) -> None:
    """Measures a batch of blocks, chooses their headers in one vector, then writes them.

    `bad[task]` gets the first block that is not valid, if there is one.
    """
    blocks, length, blocks_per_task, batch_size = share
    length, staging = layout.length(length), Staging(layout.statistic)
    next_block, stop = (
        Variable(task * blocks_per_task),
        minimum((task + 1) * blocks_per_task, blocks),
    )
    for _ in loop_while(lambda: next_block.get() < stop):
        first = next_block.get()
        batch = minimum(batch_size, stop - first)
        for i in loop(_ZERO, batch):
            staging.put(i, _measure(layout.statistic, row_of(x, first + i, length), length))
        choice = layout.choose(*staging.folded())
        first_invalid = where(choice.valid, WIDTH, iota(WIDTH)).fold(minimum).to(INT64)
        with either(first_invalid < batch) as (refused, accepted):
            with refused:
                bad.store(task, first + first_invalid)
                next_block.set(stop)
            with accepted:
                if data is not None:
                    _write(layout, choice, x, data, first, batch, length)
                next_block.set(first + batch)


def _measure(statistic: Step, block: Buffer, length: Lanes) -> Partials:
    partials = Partials(statistic)
    for at, count in pieces(_ZERO, length, WIDTH):
        with in_sequence():
            values = block.load(at, WIDTH, count).to(FLOAT32)
        partials.add(statistic.apply(Site(at.to(UINT64) + iota(WIDTH, UINT64)), values), count)
    return partials


def _write(
    layout: Layout,
    choice: Choice,
    x: Buffer,
    data: Buffer,
    first: Lanes,
    batch: Lanes,
    length: Lanes,
) -> None:
    """Writes the blocks from `first` on, each with its lane of `choice`."""
    fields, params = _by_lane(choice.fields), _by_lane(choice.params)
    for i in loop(_ZERO, batch):
        header, codes = layout.split(data, first + i, length)
        for place, field in zip(header, fields, strict=True):
            place.store(0, field.load(i))
        values, own_params = row_of(x, first + i, length), [param.load(i) for param in params]
        for at, count in pieces(_ZERO, layout.positions(length), WIDTH):
            with in_sequence():
                layout.encode_piece(values, codes, own_params, at, WIDTH, count)


def _by_lane(vectors: tuple[Lanes, ...]) -> list[Buffer]:
    buffers = [scratch(vector.dtype, WIDTH) for vector in vectors]
    store_all(buffers, 0, None, vectors)
    return buffers
