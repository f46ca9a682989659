"""The traversal that adds up encoded rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbquant._backend.device import Bags
from nbquant._base.dtypes import FLOAT32, INT64
from nbquant._lanes import Buffer, Lanes, Static, clamp, constant, maximum, minimum, static
from nbquant._lanes.control import Variable, loop, when
from nbquant._layouts.bags import bag_span, table_row
from nbquant._layouts.layout import Layout, Places
from nbquant.cpu._caches import prefetch
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, WIDTH

#: How many indices ahead the rows are asked for.
#: For narrow tables, no other distance or hint gains.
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
    # Knowing a panel's size, LLVM would keep a pointer for each of its vectors, and spill them.
    share = (bags_per_task, len(data), length, blocks_per_row, vectors * WIDTH, int(bags.mean))
    faults = np.zeros(1, np.uint8)
    stage = bind(_kernel, panel, share, data, bags[:3], y, faults)
    launch(-(-len(y) // bags_per_task), work, stage)
    return not faults[0]


@traced_kernel
def _kernel(
    task: Lanes, panel: Panel, share: Any, data: Buffer, bags: Any, y: Buffer, faults: Buffer
) -> None:
    """Adds up each bag's rows in the order of its indices, a panel at a time."""
    bags_per_task, rows, length, blocks_per_row, panel_size, mean = share
    indices, offsets, weights = bags
    layout, length = panel.layout, panel.layout.length(length)
    for bag in loop(task * bags_per_task, minimum((task + 1) * bags_per_task, offsets.length)):
        start, stop, is_span = bag_span(offsets, bag, offsets.length, indices.length)
        valid = Variable(is_span)
        for part in loop(0, blocks_per_row):
            for at in loop(0, layout.positions(length), panel_size):
                runs = _runs(panel, length, at)
                sums = [Variable(constant([0] * WIDTH, FLOAT32)) for _ in runs]
                for i in loop(start, stop):
                    upcoming = indices.load(minimum(i + _LOOKAHEAD, indices.length - 1)).to(INT64)
                    _prefetch_panel(panel, data, upcoming * blocks_per_row + part, length, at)
                    row, exists = table_row(indices, i, rows)
                    valid.set(valid.get() & exists)
                    weight = (
                        constant(1, FLOAT32) if weights is None else weights.load(i).to(FLOAT32)
                    )
                    places = layout.places(data, row * blocks_per_row + part, length)
                    header, codes = layout.load_header(places), [*_codes(panel, places, length, at)]
                    for total, (index, _), code in zip(sums, runs, codes, strict=True):
                        total.set(layout.accumulate(total.get(), weight, code, header, index))
                first = (bag * blocks_per_row + part) * length
                factor = 1.0 / maximum(mean * (stop - start), 1).to(FLOAT32)
                for total, (index, count) in zip(sums, runs, strict=True):
                    y.store(first + index, total.get() * factor, count)
        with when(~valid.get()):
            faults.store(0, constant(1, faults.dtype))


def _pieces(panel: Panel, length: Lanes, at: Lanes) -> Iterator[tuple[Lanes, Lanes | None]]:
    for start in range(0, panel.vectors * WIDTH, WIDTH):
        yield at + start, clamp(length - at - start, 0, WIDTH) if panel.ragged else None


def _runs(panel: Panel, length: Lanes, at: Lanes) -> list[tuple[Lanes, Lanes | None]]:
    """Each vector of a panel: the index of its first value, and its count."""
    pieces = _pieces(panel, length, at)
    return [(index, count) for start, count in pieces for index in panel.layout.runs(start)]


def _codes(panel: Panel, places: Places, length: Lanes, at: Lanes) -> Iterator[Lanes]:
    for start, count in _pieces(panel, length, at):
        yield from panel.layout.load_codes(places, start, WIDTH, count)


def _prefetch_panel(panel: Panel, data: Buffer, block: Lanes, length: Lanes, at: Lanes) -> None:
    layout = panel.layout
    places, (codes, _) = layout.places(data, block, length), layout.codes[0]
    for name in list(layout.header)[-1:]:
        prefetch(places[name], 0)
    for byte in range(0, panel.vectors * WIDTH * layout.code_bits // 8 + 1, CACHE_LINE):
        prefetch(places[codes], (at >> 3) * layout.code_bits + byte)
