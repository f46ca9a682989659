"""The traversal that adds up encoded rows."""

from typing import Any

import numpy as np

from nbquant._device import Bags
from nbquant._dtypes import FLOAT32, INT64
from nbquant._lanes import Buffer, Lanes, Static, clamp, constant, maximum, static, traced
from nbquant._layouts.bags import bag_span, table_row
from nbquant._layouts.layout import Layout, block_geometry
from nbquant.cpu._caches import prefetch
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._plan import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, WIDTH

#: How many indices ahead the rows are asked for.
_LOOKAHEAD = 16


@static
class Panel(Static):
    """The part of a block whose sums stay in registers while a bag's rows go by."""

    layout: Layout
    vectors: int
    #: Whether a block's last panel is cut short.
    ragged: bool


def embedding_bag(
    layout: Layout, data: np.ndarray, bags: Bags, y: np.ndarray, length: int, blocks_per_row: int
) -> bool:
    # A power of two, up to half of the registers, keeps the number of kernels small.
    vectors = 1 if layout.block else min(1 << ((length - 1) // WIDTH).bit_length(), WIDTH)
    panel = Panel(layout, vectors, length % (vectors * WIDTH) != 0)
    work = y.size + bags.indices.size * y.shape[1]
    bags_per_task = max(len(y) * TASK_SIZE // work, 1)
    share = (bags_per_task, len(data), length, blocks_per_row, vectors * WIDTH, int(bags.mean))
    faults = np.zeros(1, np.uint8)
    stage = bind(_kernel, panel, layout, share, data, bags[:3], y, faults)
    launch(-(-len(y) // bags_per_task), work, stage)
    return not faults[0]


def _kernel(
    task: int, panel: Any, layout: Any, share: Any, data: Any, bags: Any, y: Any, faults: Any
) -> None:
    """Adds up each bag's rows in the order of its indices, a panel at a time."""
    bags_per_task, rows, length, blocks_per_row, panel_size, mean = share
    indices, offsets, weights = bags
    length, positions = block_geometry(layout, length)
    for bag in range(task * bags_per_task, min((task + 1) * bags_per_task, offsets.size)):
        start, stop, valid = bag_span(offsets, bag, offsets.size, indices.size)
        for part in range(blocks_per_row):
            for at in range(0, positions, panel_size):
                sums = _zeros(panel, data)
                for i in range(start, stop):
                    upcoming = _item(indices, min(i + _LOOKAHEAD, indices.size - 1))
                    _prefetch_panel(panel, data, upcoming * blocks_per_row + part, length, at)
                    row, exists = table_row(indices, i, rows)
                    valid &= exists
                    block = row * blocks_per_row + part
                    sums = _add_panel(panel, data, block, length, at, weights, i, sums)
                first = (bag * blocks_per_row + part) * length
                _store_panel(panel, data, y, first, length, at, sums, mean * (stop - start))
        if not valid:
            faults[0] = 1


@traced
def _item(integers: Buffer, i: Lanes) -> Lanes:
    return integers.load(i).to(INT64)


def _runs(panel: Panel, codes: Buffer, length: Lanes, at: Lanes) -> list[tuple[Lanes, Any, Lanes]]:
    """Each vector of a panel: the index of its first value, its count, and its codes."""
    runs = []
    for start in range(0, panel.vectors * WIDTH, WIDTH):
        count = clamp(length - at - start, 0, WIDTH) if panel.ragged else None
        pieces = panel.layout.load_codes(codes, at + start, WIDTH, count)
        runs += [(index, count, code) for index, code in pieces]
    return runs


@traced
def _zeros(panel: Panel, data: Buffer) -> tuple[Lanes, ...]:
    origin = constant(0, INT64)
    return tuple(
        constant([0] * WIDTH, FLOAT32) for _ in _runs(panel, _unchecked(data), origin, origin)
    )


def _unchecked(data: Buffer) -> Buffer:
    """For calls of `_runs` that use no codes, whose loads the compiler drops."""
    return Buffer(data.pointer, data.dtype, None)


@traced
def _prefetch_panel(panel: Panel, data: Buffer, block: Lanes, length: Lanes, at: Lanes) -> None:
    layout = panel.layout
    header, codes = layout.split(data, block, length)
    prefetch.py_func(header[-1], 0)
    for byte in range(0, panel.vectors * WIDTH * layout.bits // 8 + 1, CACHE_LINE):
        prefetch.py_func(codes, (at >> 3) * layout.bits + byte)


@traced
def _add_panel(
    panel: Panel,
    data: Buffer,
    block: Lanes,
    length: Lanes,
    at: Lanes,
    weights: Any,
    i: Lanes,
    sums: Any,
) -> tuple[Lanes, ...]:
    weight = constant(1, FLOAT32) if weights is None else weights.load(i).to(FLOAT32)
    fields, codes = panel.layout.open(data, block, length)
    runs = zip(sums, _runs(panel, codes, length, at), strict=True)
    return tuple(
        panel.layout.accumulate(total, weight, code, *fields) for total, (*_, code) in runs
    )


@traced
def _store_panel(
    panel: Panel,
    data: Buffer,
    y: Buffer,
    first: Lanes,
    length: Lanes,
    at: Lanes,
    sums: Any,
    divisor: Lanes,
) -> None:
    """A `divisor` of 0 counts as 1."""
    factor = 1.0 / maximum(divisor, 1).to(FLOAT32)
    for total, (index, count, _) in zip(
        sums, _runs(panel, _unchecked(data), length, at), strict=True
    ):
        y.store(first + index, total * factor, count)
