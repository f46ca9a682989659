"""The loops of a packed product.

A task prepares a block of input rows, and multiplies it by some panels, a chunk at a time. A few
rows meet each operand as it is decoded. For more, a chunk's operands are decoded once and kept.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbquant._backend.device import Device
from nbquant._backend.planner import Planner, Slot
from nbquant._base.dtypes import FLOAT32
from nbquant._lanes import Buffer, Lanes, Static, constant, minimum, scratch, static, where
from nbquant._lanes.control import Variable, either, loop, pieces
from nbquant.cpu._caches import prefetch
from nbquant.cpu._capabilities import DotProduct
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch, thread_limit
from nbquant.cpu._target import CACHE_LINE, WIDTH
from nbquant.nn import _sums, _tiles
from nbquant.nn._operands import check_features
from nbquant.nn._packed.decoders import Line, Matrix
from nbquant.nn._packed.fields import PANEL, Place
from nbquant.nn._packed.multipliers import InputRounding, Multiplier, multiplier_for
from nbquant.nn._packed.planes import STEP, ask_for_step
from nbquant.nn._packed.regions import with_buffers
from nbquant.nn._packed.weights import Arrangement
from nbquant.nn._runners import Planned

#: The most rows that stream the weights, and the most in a block.
_FEW_ROWS, _MOST_ROWS = 4, 144
#: The most that a block of prepared rows takes, unless one tile is larger.
_BLOCK_BYTES = 5 << 19
#: Up to this, a few rows are prepared on the stack.
_STACKED_WORDS = 1 << 13
#: The operands in each turn of the loop over those that are kept.
_KEPT_PIECE = 8


@static
class PackedTile(Static):
    """Sums for `rows` inputs and `width` outputs, all in registers."""

    multiplier: Multiplier
    rows: int
    width: int
    #: Whether a block has many tiles, which share their operands.
    keeps: bool

    @classmethod
    def for_rows(cls, rows: int, multiplier: Multiplier, path: DotProduct) -> "PackedTile":
        if rows <= _FEW_ROWS:
            # One row needs four vectors of sums, or each addition would wait for the last.
            return cls(multiplier, rows, path.width * (4 if rows == 1 else path.vectors), False)
        most = _tiles.TALLEST
        is_wasteful = _sums.round_up(rows, _FEW_ROWS) < 0.9 * _sums.round_up(rows, most)
        return cls(multiplier, _FEW_ROWS if is_wasteful else most, path.width * path.vectors, True)


class Product:
    """`x @ weight.T + bias`, for any weight of an arrangement. Get one from `product_for`."""

    def __init__(
        self, arrangement: Arrangement, rounding: InputRounding | None, path: DotProduct
    ) -> None:
        self.arrangement, self._path = arrangement, path
        self.multiplier = multiplier_for(arrangement.matrix.decoder.coding, rounding, path)

    def run(
        self, device: Device, x: np.ndarray, data: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        """`data` and `bias` are dense."""
        return device.perform(_plan, (self, None if bias is None else bias.dtype), x, data, bias)

    def plan(self, planner: Planner, x: Slot, data: Slot, bias: Slot | None, y: Slot) -> None:
        """Fills `y`. All are dense."""
        if not y.size:
            return
        matrix, multiplier = self.arrangement.matrix, self.multiplier
        rows, columns = y.size // matrix.rows, matrix.columns
        tile = PackedTile.for_rows(rows, multiplier, self._path)
        tiles, panels = math.ceil(rows / tile.rows), math.ceil(matrix.rows / PANEL)
        row_parts, panel_parts = _sums.split(tiles, panels, thread_limit(), multiplier.preparing)
        row_words = math.ceil(columns / multiplier.chunk) * multiplier.record
        most_tiles = max(min(_BLOCK_BYTES // (4 * row_words + 1), _MOST_ROWS) // tile.rows, 1)
        own_tiles = math.ceil(tiles / row_parts)
        block = math.ceil(own_tiles / math.ceil(own_tiles / most_tiles)) * tile.rows
        tasks, share = row_parts * panel_parts, block * row_words
        memory = None
        if tile.keeps or share > _STACKED_WORDS:
            memory = Planned(planner).workspace("records", tasks * share, FLOAT32)
        split = tile, rows, row_parts, panel_parts, block, share
        stage = bind(_multiply, split, (matrix, data, bias), x, y, memory)
        plan_launch(planner, tasks, y.size * (1 + columns // 4), stage)


_shared_product = functools.lru_cache(maxsize=1024)(Product)


def product_for(arrangement: Arrangement, rounding: InputRounding | None) -> Product:
    """The layers of a model that have one shape share their routines."""
    return _shared_product(arrangement, rounding, _tiles.fastest_path())


def _plan(planner: Planner, product: Product, _: Any, x: Slot, data: Slot, bias: Slot) -> Slot:
    check_features(x.shape, product.arrangement.shape)
    (x, order), outputs = planner.source(x), product.arrangement.shape[0]
    y = planner.empty((*x.shape[:-1], outputs), x.dtype)
    product.plan(planner, x if order is None else planner.dense(x), data, bias, y)
    return y


@traced_kernel
def _multiply(task: Lanes, split: Any, weight: Any, x: Buffer, out: Buffer, memory: Any) -> None:
    (tile, rows, row_parts, panel_parts, block, share), bias = split, weight[2]
    matrix = with_buffers(*weight[:2])
    multiplier, stack = tile.multiplier, scratch(FLOAT32, _STACKED_WORDS)
    records = stack if memory is None else memory.view(FLOAT32, task * share)
    first, stop = _share(rows, tile.rows, task // panel_parts, row_parts)
    totals = scratch(FLOAT32, (_MOST_ROWS if tile.keeps else tile.rows) * PANEL)
    for start in loop(first, stop, block):
        count = minimum(block, stop - start)
        _prepare(multiplier, x.view(x.dtype, start * matrix.columns), count, matrix, block, records)
        for output in loop(*_share(matrix.rows, PANEL, task % panel_parts, panel_parts), PANEL):
            lanes = minimum(matrix.rows - output, PANEL)
            for row in loop(0, block):
                totals.store(row * PANEL, constant([0] * PANEL, FLOAT32))
            for column in loop(0, matrix.padded, multiplier.chunk):
                own = records.view(FLOAT32, column // multiplier.chunk * block * multiplier.record)
                for lane in loop(0, lanes, tile.width):
                    chunk = _Chunk(
                        multiplier, matrix, Place(output, lanes, lane, tile.width), column
                    )
                    _add_chunk(tile, chunk, own, count, totals.view(FLOAT32, lane))
            for row in loop(0, count):
                for at, left in pieces(output, output + lanes, WIDTH):
                    y = totals.load(row * PANEL + at - output, WIDTH)
                    y = y if bias is None else y + bias.load(at, WIDTH, left)
                    out.store((start + row) * matrix.rows + at, y, left)


def _share(length: Lanes, unit: int, number: Lanes, parts: Lanes) -> tuple[Lanes, Lanes]:
    """Where one of so many parts starts and stops, each being whole units."""
    part = _sums.part.py_func  # type: ignore[attr-defined]
    first, stop = part((length + (unit - 1)) // unit, number, parts)
    return first * unit, minimum(stop * unit, length)


def _prepare(
    multiplier: Multiplier, x: Buffer, count: Lanes, matrix: Matrix, block: Lanes, records: Buffer
) -> None:
    """Writes the first chunk of each row in the block, then the second. Zeros pad both."""
    chunk, staged = multiplier.chunk, scratch(FLOAT32, multiplier.chunk)
    for row in loop(0, block):
        for column in loop(0, matrix.padded, chunk):
            source = x.view(x.dtype, row * matrix.columns + column)
            length = where(row < count, minimum(matrix.columns - column, chunk), 0)
            record = records.view(FLOAT32, (column // chunk * block + row) * multiplier.record)
            with either(length == chunk) as (whole, partial):
                with whole:
                    multiplier.prepare(source, record)
                with partial:
                    staged.store(0, constant([0] * chunk, FLOAT32))
                    for at, left in pieces(constant(0, length.dtype), length, WIDTH):
                        staged.store(at, source.load(at, WIDTH, left))
                    multiplier.prepare(staged, record)


class _Chunk:
    """The operands and lines of a chunk of some rows of the weight, decoded when asked for."""

    def __init__(self, multiplier: Multiplier, matrix: Matrix, place: Place, column: Lanes) -> None:
        self._multiplier, self._matrix, self._place, self._first = multiplier, matrix, place, column
        self.columns = minimum(matrix.padded - column, multiplier.chunk)
        #: The columns that `operands` gives at a time.
        self.piece = min(multiplier.span, STEP)

    def operands(self, at: Lanes) -> Iterator[Lanes]:
        return self._multiplier.operands(self._matrix, self._place, self._first + at, self.piece)

    def ask_for_next(self, at: Lanes, turn: Lanes) -> None:
        """Spreads the wait for the next chunk over the work on this one."""
        matrix, column = self._matrix, self._first + self._multiplier.chunk + at
        ask_for_step(matrix.planes, matrix.bits, matrix.held, self._place, column, turn)

    def line(self, at: Lanes) -> Line:
        return self._multiplier.line(self._matrix, self._place, self._first + at)


class _KeptChunk:
    """The same, decoded once into the first-level cache."""

    def __init__(self, chunk: _Chunk, multiplier: Multiplier, width: int) -> None:
        self._width, self._depth, self._span = width, multiplier.depth, multiplier.span
        self.columns, self.piece = chunk.columns, min(self._span, _KEPT_PIECE * self._depth)
        self._operands = scratch(multiplier.dtype, multiplier.chunk // self._depth * width)
        for at in loop(0, chunk.columns, chunk.piece):
            for i, operand in enumerate(chunk.operands(at)):
                self._operands.store((at // self._depth + i) * width, operand)
        for at in loop(0, chunk.columns, self._span):
            line, size = chunk.line(at), multiplier.chunk // self._span * width
            # The body is traced once, and only then shows which parts a line has.
            self._lines = [None if numbers is None else scratch(FLOAT32, size) for numbers in line]
            for kept, numbers in zip(self._lines, line, strict=True):
                if kept is not None:
                    kept.store(at // self._span * width, numbers)

    def operands(self, at: Lanes) -> Iterator[Lanes]:
        first = self._operands.view(self._operands.dtype, at // self._depth * self._width)
        return (first.load(i * self._width, self._width) for i in range(self.piece // self._depth))

    def line(self, at: Lanes) -> Line:
        first = at // self._span * self._width
        return Line(*(None if n is None else n.load(first, self._width) for n in self._lines))


def _add_chunk(
    tile: PackedTile, chunk: _Chunk, records: Buffer, rows: Lanes, totals: Buffer
) -> None:
    if not tile.keeps:
        return _add_tile(tile, chunk, records, totals)
    kept, pitch = _KeptChunk(chunk, tile.multiplier, tile.width), tile.multiplier.record
    for row in loop(0, rows, tile.rows):
        own = records.view(FLOAT32, row * pitch), totals.view(FLOAT32, row * PANEL)
        _add_tile(tile, kept, *own, functools.partial(chunk.ask_for_next, turn=row // tile.rows))


def _add_tile(
    tile: PackedTile,
    chunk: _Chunk | _KeptChunk,
    records: Buffer,
    totals: Buffer,
    ask_for: Callable[[Lanes], None] | None = None,
) -> None:
    multiplier, span, depth = tile.multiplier, tile.multiplier.span, tile.multiplier.depth
    own = [records.view(FLOAT32, row * multiplier.record) for row in range(tile.rows)]
    for first in loop(0, chunk.columns, span):
        sums = [Variable(multiplier.start(r, first // span).broadcast(tile.width)) for r in own]
        stop = minimum(first + span, chunk.columns)
        for at in loop(first, stop, chunk.piece) if span > chunk.piece else (first,):
            # Each piece asks for its share of the next tile's records.
            for word in range(0, tile.keeps * tile.rows * chunk.piece // depth, CACHE_LINE // 4):
                prefetch(records, (multiplier.record + at // depth) * tile.rows + word)
            if ask_for and chunk.piece == STEP:
                ask_for(at)
            words = [record.view(FLOAT32, at // depth) for record in own]
            added = multiplier.add([each.get() for each in sums], words, chunk.operands(at))
            for variable, value in zip(sums, added, strict=True):
                variable.set(value)
        line = chunk.line(first)
        for row, (variable, record) in enumerate(zip(sums, own, strict=True)):
            total = totals.load(row * PANEL, tile.width)
            total = multiplier.total(total, variable.get(), line, record, first // span)
            totals.store(row * PANEL, total)
