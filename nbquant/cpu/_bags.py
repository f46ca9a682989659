"""The traversal that adds up encoded rows."""

import functools
from typing import Any

from nbquant._backend.job import Bags
from nbquant._backend.planner import Planner, Slot
from nbquant._base.dtypes import FLOAT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, maximum, minimum, where
from nbquant._lanes.control import Variable, either, loop, narrowing_pieces, pieces, when
from nbquant._layouts.bags import bag_span
from nbquant._layouts.bits import row_of
from nbquant._layouts.layout import Layout
from nbquant._layouts.record import Codes
from nbquant.cpu._caches import prefetch
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, STRIDE, WIDTH
from nbquant.cpu._verdicts import first_refused, new_verdict, refuse

#: Their scales and biases fill half of AVX2's registers, and a sum goes through memory once.
_ROWS_AT_ONCE = 4
#: Rows are asked for this far ahead, in whichever is less.
_BYTES_AHEAD, _MOST_ROWS_AHEAD = 4096, 24
_BYTES_ASKED_FOR = 512
_ZERO, _ZEROS = constant(0, INT64), constant([0] * WIDTH, FLOAT32)


def embedding_bag(
    planner: Planner,
    layout: Layout,
    data: Slot,
    bags: Bags,
    y: Slot,
    length: int,
    blocks_per_row: int,
) -> Slot:
    (rows, row_bytes), (count, width) = data.shape, y.shape
    work = y.size + bags.indices.size * width
    bags_per_task = max(count * TASK_SIZE // work, 1)
    ahead = min(max(_BYTES_AHEAD // row_bytes, _ROWS_AT_ONCE), _MOST_ROWS_AHEAD)
    share, verdict = (rows, length, blocks_per_row, ahead), new_verdict(planner)
    stage = bind(_kernel, bags_per_task, int(bags.mean), y, verdict, layout, share, data, bags[:3])
    plan_launch(planner, -(-count // bags_per_task), work, stage)
    return first_refused(planner, verdict)


@traced_kernel
def _kernel(
    task: Lanes, bags_per_task: Lanes, mean: Lanes, y: Buffer, verdict: Buffer, *operands: Any
) -> None:
    """Adds up each bag's rows in the order of its indices."""
    table = _Table(*operands)
    indices, offsets = table.indices, table.offsets
    for bag in loop(task * bags_per_task, minimum((task + 1) * bags_per_task, offsets.length)):
        start, stop, is_span = bag_span(offsets, bag, offsets.length, indices.length)
        with when(~is_span):
            refuse(verdict, bag)
        sums = _Sums(row_of(y, bag, table.width), table.width, table.layout.block)
        rest = stop - ((stop - start) & _ROWS_AT_ONCE - 1)
        for first, last, count in (start, rest, _ROWS_AT_ONCE), (rest, stop, 1):
            for i in loop(first, last, count):
                table.ask_for(minimum(i + table.ahead, indices.length - count), count)
                rows = [indices.load(i + each).to(INT64) for each in range(count)]
                highest = functools.reduce(maximum, (row.view(UINT64) for row in rows))
                with either(highest < table.rows.view(UINT64)) as (valid, otherwise):
                    with valid:
                        table.add(sums, i, rows)
                    with otherwise:
                        refuse(verdict, bag)
        sums.finish(maximum(mean * (stop - start), 1))


class _Sums:
    """A bag's sums, in its row of the result. Masked stores are slow, so a ragged end waits."""

    def __init__(self, row: Buffer, width: Lanes, block: int | None) -> None:
        self._row, self._width = row, width
        self._end = Variable(_ZEROS) if block is None else None
        for at, count in pieces(_ZERO, width, WIDTH):
            self.set(at, count, _ZEROS)

    def get(self, at: Lanes, count: Lanes | None) -> Lanes:
        if count is None or self._end is None:
            return self._row.load(at, WIDTH, count)
        return self._end.get()

    def set(self, at: Lanes, count: Lanes | None, sums: Lanes) -> None:
        if count is None or self._end is None:
            return self._row.store(at, sums, count)
        return self._end.set(sums)

    def finish(self, divisor: Lanes) -> None:
        first = where(divisor > 1, 0, self._width & -WIDTH)
        for at, count in pieces(first, self._width, WIDTH):
            self._row.store(at, self.get(at, count) * (1.0 / divisor.to(FLOAT32)), count)


class _Table:
    def __init__(self, layout: Layout, share: Any, data: Buffer, bags: Any) -> None:
        self.layout, self._data = layout, data
        self.rows, length, blocks_per_row, self.ahead = share
        self.indices, self.offsets, self._weights = bags
        self._length = layout.length(length)
        self._blocks = constant(1, INT64) if layout.block is None else blocks_per_row
        self.width = self._length * self._blocks

    def ask_for(self, first: Lanes, count: int) -> None:
        """Prefetches the start and the end of some indices' rows. The hardware does the rest."""
        size = self.layout.block_bytes(self._length) * self._blocks
        starts = [self.indices.load(first + each).to(INT64) * size for each in range(count)]
        for start in starts:
            prefetch(self._data, start + size - 1)
        for at in loop(0, minimum(size, _BYTES_ASKED_FOR), CACHE_LINE):
            for start in starts:
                prefetch(self._data, start + at)

    def add(self, sums: _Sums, first: Lanes, rows: list[Lanes]) -> None:
        """Adds the rows, which the indices from `first` on name."""
        layout, length = self.layout, self._length
        weights = [self._weight(first + each) for each in range(len(rows))]
        # Masked loads of bytes are slow without AVX-512. A header behind the codes may spare them.
        has_room = isinstance(next(iter(layout.record.values())), Codes) and (
            WIDTH * layout.code_bits <= 8 * layout.header_bytes
        )
        for part in loop(0, self._blocks):
            blocks = [layout.places(self._data, row * self._blocks + part, length) for row in rows]
            headers = [layout.load_header(block, WIDTH) for block in blocks]
            widths = (STRIDE, WIDTH) if layout.block is None else (WIDTH,)
            for start, width, count in narrowing_pieces(_ZERO, layout.positions(length), widths):
                for at in (start + offset for offset in range(0, width, WIDTH)):
                    loaded = None if has_room and layout.block is None else count
                    codes = [layout.load_codes(block, at, WIDTH, loaded) for block in blocks]
                    for index, *run in zip(layout.runs(at), *codes, strict=True):
                        total = sums.get(part * length + index, count)
                        for weight, code, header in zip(weights, run, headers, strict=True):
                            total = layout.accumulate(total, weight, code, header, index)
                        sums.set(part * length + index, count, total)

    def _weight(self, i: Lanes) -> Lanes:
        return constant(1, FLOAT32) if self._weights is None else self._weights.load(i).to(FLOAT32)
