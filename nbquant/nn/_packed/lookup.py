"""Decodes chosen rows of a packed weight, and adds up bags of them.

Here the lanes run along a row. That is fastest where a panel has one row, but any panel will do.
"""

import functools
import itertools
from collections.abc import Iterator
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.device import Device
from nbquant._base.dtypes import FLOAT32, INT64
from nbquant._lanes import (
    Buffer,
    Lanes,
    Static,
    clamp,
    concatenate,
    constant,
    maximum,
    minimum,
    static,
    where,
)
from nbquant._lanes.control import Variable, either, loop, loop_while, pieces, when
from nbquant._lanes.values import multiply_add
from nbquant.cpu._caches import prefetch
from nbquant.cpu._compiler import Flat, bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, WIDTH
from nbquant.nn._packed.decoders import Decode, Matrix
from nbquant.nn._packed.fields import Row
from nbquant.nn._packed.planes import STEP, load_along_row, row_words
from nbquant.nn._packed.regions import with_buffers
from nbquant.nn._packed.weights import Arrangement

#: A bag's sums go through memory once for so many rows.
_ROWS_AT_ONCE = 4
_ROWS_AHEAD = 24
_BYTES_ASKED_FOR = 512


class Bags(NamedTuple):
    """Bag `i` has `indices[bounds[i]:bounds[i + 1]]`, less those that equal `padding`."""

    bounds: Any
    padding: Any
    #: A float32 factor for each index, or None.
    factors: Any


def rows_of(
    device: Device, arrangement: Arrangement, data: np.ndarray, indices: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """`dequantize(weight, dtype)[indices]`. The arrays are dense."""
    y = device.allocate((*indices.shape, arrangement.shape[1]), dtype)
    _run("rows", arrangement, data, indices, None, y)
    return y


def pooled(
    device: Device,
    arrangement: Arrangement,
    data: np.ndarray,
    indices: np.ndarray,
    bags: Bags,
    mode: str,
) -> np.ndarray:
    """The float32 `"sum"`, `"mean"` or `"max"` of each bag. An empty one gives zeros."""
    bounds = bags.bounds
    if bounds[0] or bounds[-1] > indices.size or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(
            f"offsets must start at 0, and neither fall nor pass the {indices.size} indices, "
            f"not be {np.array2string(bounds, threshold=8)}"
        )
    y = device.allocate((bounds.size - 1, arrangement.shape[1]), FLOAT32)
    _run(mode, arrangement, data, indices, bags, y)
    return y


def _run(
    mode: str,
    arrangement: Arrangement,
    data: np.ndarray,
    indices: np.ndarray,
    bags: Bags | None,
    y: np.ndarray,
) -> None:
    rows, columns = arrangement.shape
    if indices.size and (highest := indices.view(f"u{indices.itemsize}").max()) >= rows:
        raise IndexError(f"indices must be from 0 to {rows - 1}, not {highest.view(indices.dtype)}")
    if y.size:
        count, work = y.size // columns, y.size + indices.size * columns
        per_task = max(count * TASK_SIZE // work, 1)
        operands = _table(arrangement, mode), per_task, count, data, indices, bags, y
        launch(-(-count // per_task), work, bind(_look_up, *operands))


@static
class Lookup(Static):
    mode: str
    panel: int


@functools.lru_cache(maxsize=1024)
def _table(arrangement: Arrangement, mode: str) -> Flat:
    return Flat((Lookup(mode, arrangement.panel), arrangement.matrix))


@traced_kernel
def _look_up(task: Lanes, table: Any, per_task: Lanes, count: Lanes, *arrays: Any) -> None:
    (lookup, matrix), (data, indices, bags, y) = table, arrays
    rows = _Rows(with_buffers(matrix, data), lookup.panel, indices)
    for item in loop(task * per_task, minimum((task + 1) * per_task, count)):
        out = y.view(y.dtype, item * matrix.columns)
        if bags is not None:
            _pool(lookup.mode, rows, bags, item, out)
            continue
        for at, left, (values,) in rows.decoded(item, 1):
            out.store(at, values, left)


def _pool(mode: str, rows: "_Rows", bags: Bags, bag: Lanes, out: Buffer) -> None:
    zero, columns = constant(0, INT64), rows.matrix.columns
    for at, left in pieces(zero, columns, STEP):
        out.store(at, constant([-np.inf if mode == "max" else 0] * STEP, FLOAT32), left)
    members = Variable(zero)

    def add(first: Lanes, count: int) -> None:
        members.set(members.get() + count)
        factors = [bags.factors and bags.factors.load(first + i) for i in range(count)]
        for at, left, decoded in rows.decoded(first, count):
            total = out.load(at, STEP, left)
            for values, factor in zip(decoded, factors, strict=True):
                if mode == "max":
                    total = maximum(total, values)
                else:
                    total = (
                        total + values if factor is None else multiply_add(values, factor, total)
                    )
            out.store(at, total, left)

    def is_member(i: Lanes) -> Lanes:
        return (i < stop) & (rows.indices.load(minimum(i, stop - 1)).to(INT64) != bags.padding)

    start, stop = (clamp(bags.bounds.load(bag + end), 0, rows.indices.length) for end in (0, 1))
    position = Variable(start)
    for _ in loop_while(lambda: position.get() < stop):
        i = position.get()
        are_members = functools.reduce(and_, (is_member(i + n) for n in range(_ROWS_AT_ONCE)))
        with either(are_members) as (together, alone):
            with together:
                add(i, _ROWS_AT_ONCE)
            with alone, when(is_member(i)):
                add(i, 1)
        position.set(where(are_members, i + _ROWS_AT_ONCE, i + 1))
    if mode != "sum":
        count = members.get()
        for at, left in pieces(zero, columns, STEP):
            total = out.load(at, STEP, left)
            total = total / count.to(FLOAT32) if mode == "mean" else total
            out.store(at, where(count > 0, total, 0.0), left)


class _Rows(NamedTuple):
    matrix: Matrix
    panel: int
    indices: Any

    def _row(self, i: Lanes) -> Row:
        # Indices were checked, but another thread could have changed them since.
        index = clamp(self.indices.load(i).to(INT64), 0, self.matrix.rows - 1)
        return Row.at(index, self.matrix.rows, self.panel)

    def _ask_for(self, rows: list[Row]) -> None:
        matrix = self.matrix
        for plane, words in row_words(matrix.planes, matrix.bits, matrix.held):
            for at in loop(0, minimum(words, _BYTES_ASKED_FOR // 4), CACHE_LINE // 4):
                for row in rows:
                    prefetch(plane, row.row * words + at)
            for row in rows:
                prefetch(plane, (row.row + 1) * words - 1)
        if matrix.decoder.band is None:
            for numbers, row in itertools.product(filter(None, matrix.numbers[:2]), rows):
                prefetch(numbers, row.row * matrix.numbers.per_row)

    def decoded(
        self, i: Lanes, count: int
    ) -> Iterator[tuple[Lanes, Lanes | None, Iterator[Lanes]]]:
        """Each step's first column, its length if it is short, and its values for some indices."""
        matrix, rows = self.matrix, [self._row(i + n) for n in range(count)]
        if self.panel == 1:
            ahead = minimum(i + _ROWS_AHEAD, self.indices.length - count)
            self._ask_for([self._row(ahead + n) for n in range(count)])
        part = matrix.decoder.coding.part
        span, width = max(part, STEP), min(part, WIDTH)

        def values(row: Row, decoders: list[Decode], at: Lanes) -> Lanes:
            codes = load_along_row(matrix.planes, matrix.bits, matrix.held, row, at, width)
            parts = [decoders[n * width // part](each) for n, each in enumerate(codes)]
            while len(parts) > 1:
                parts = list(map(concatenate, parts[::2], parts[1::2]))
            return parts[0]

        for first in loop(0, matrix.columns, span):
            starts = [first + at for at in range(0, STEP, part)]
            decoders = [
                [matrix.decoder.values(matrix.numbers, row, at, True) for at in starts]
                for row in rows
            ]
            for at, left in pieces(first, minimum(first + span, matrix.columns), STEP):
                yield at, left, map(values, rows, decoders, itertools.repeat(at))
