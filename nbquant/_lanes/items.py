"""Programs that have loops, state and scratch memory, and run on each of many independent items."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from nbquant._base.dtypes import INT32, INT64
from nbquant._lanes.control import Variable, either, loop
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.halves import WIDEN
from nbquant._lanes.memory import Buffer, as_index
from nbquant._lanes.numba_internals import alloca_once
from nbquant._lanes.tracing import Static
from nbquant._lanes.values import (
    Lanes,
    clamp,
    concatenate,
    constant,
    iota,
    llvm_type,
    minimum,
    where,
)

#: For one item. A CPU thread's stack holds this for up to 16 of them.
MOST_SCRATCH_BYTES = 16 << 10


class ItemProgram(Static):
    """The work on one item, such as a block to search or a row to sweep. A device runs it on all.

    Each lane of a value belongs to another item, so a program reads like scalar code, and its sums
    have one order on every device. The lanes share their loops and branches: a choice that depends
    on an item's values is a `where`. An item's own data is reached only through `Items`; an array's
    `load` is for what all items share.
    """

    #: Whether `run` returns a bool that is False for an item that it refuses.
    can_refuse: ClassVar[bool] = False
    #: `run(items, *operands)`. Arrays reach it as `Buffer`s, and ints as scalar `Lanes`.
    run: ClassVar[Callable[..., Lanes | None]]

    def verdict(self, items: "Items", operands: tuple[object, ...]) -> Lanes | None:
        """How a device calls `run`, so that no refusal is lost."""
        valid = self.run(items, *operands)
        if self.can_refuse != isinstance(valid, Lanes) or isinstance(valid, bool):
            raise TypeError(f"{self} must return bool lanes if it can_refuse, and otherwise None")
        return valid


class Cells:
    """Scratch memory: an array for each item. The items share the index, an int or scalar."""

    def __init__(self, dtype: np.dtype, length: int, width: int) -> None:
        self.dtype, self.length, self._width = dtype, length, width
        self._memory = alloca_once(current_emitter().builder, llvm_type(dtype, width), size=length)

    def __getitem__(self, index: Lanes | int) -> Lanes:
        return Lanes(current_emitter().builder.load(self._address(index)), self.dtype)

    def __setitem__(self, index: Lanes | int, value: Lanes | float) -> None:
        lanes = value.to(self.dtype) if isinstance(value, Lanes) else constant(value, self.dtype)
        current_emitter().builder.store(lanes.broadcast(self._width).value, self._address(index))

    def _address(self, index: Lanes | int) -> object:
        if not isinstance(index, Lanes) and not 0 <= index < self.length:
            raise IndexError(f"no cell {index} among {self.length}")
        emitter, at = current_emitter(), as_index(index).value
        emitter.check_bounds(at, as_index(1).value, as_index(self.length).value)
        return emitter.builder.gep(self._memory, [at])


class Items:
    """The items that run together: a vector of them on a CPU, and one in each thread of a GPU."""

    def __init__(self, first: Lanes, count: Lanes, width: int) -> None:
        #: Each item's number, as int64. Spare lanes repeat the last item, and so need no mask.
        self.index = minimum(first + iota(width, INT64), count - 1)
        self._first, self._own = first.to(INT64), minimum(count - first, width).to(INT64)
        self._width = width
        self._scratch_bytes = 0

    def variable(self, initial: Lanes | float, dtype: np.dtype) -> Variable:
        """A number for each item, which a loop may change."""
        lanes = initial.to(dtype) if isinstance(initial, Lanes) else constant(initial, dtype)
        return Variable(lanes.broadcast(self._width))

    def scratch(self, dtype: np.dtype, length: int) -> Cells:
        """Uninitialized."""
        if dtype in WIDEN:
            raise TypeError(f"{dtype} is computed as float32, and rounded when it is written")
        self._scratch_bytes += length * dtype.itemsize
        if self._scratch_bytes > MOST_SCRATCH_BYTES:
            raise ValueError(f"an item may have {MOST_SCRATCH_BYTES} bytes of scratch memory")
        return Cells(dtype, length, self._width)

    def any(self, condition: Lanes) -> Lanes:
        """For `when` and `loop_while`. An item that does not meet it must be left as it was."""
        return condition.fold(lambda a, b: a | b)

    def read(
        self,
        array: Buffer,
        length: int,
        dtype: np.dtype,
        *,
        stride: Lanes | None = None,
        start: Lanes | int = 0,
        period: Lanes | None = None,
    ) -> Cells:
        """`length` values of each item's row, from `start` on, as `dtype`.

        A row has `stride` values, or else `length`. What lies past its end reads as 0.
        With a `period`, the array has only that many rows, which the items take in turn.
        """
        cells = self.scratch(dtype, length)
        rows, whole = self._rows(length, stride, start, period), length - length % self._width

        def read_square(at: Lanes, columns: int) -> None:
            count = self._count(columns, stride, at + start)
            square = _transposed([array.load(row + at, self._width, count) for row in rows])
            for i in range(columns):
                cells[at + i] = square[i]

        for at in loop(0, whole, self._width):
            read_square(at, self._width)
        if whole < length:
            read_square(as_index(whole), length - whole)
        return cells

    def write(
        self, array: Buffer, cells: Cells, *, stride: Lanes | None = None, start: Lanes | int = 0
    ) -> None:
        """The inverse of `read`. What lies past the end of a row is not written."""
        length = cells.length
        rows, whole = self._rows(length, stride, start), length - length % self._width

        def write_square(at: Lanes, columns: int) -> None:
            count = self._count(columns, stride, at + start)
            square = _transposed([cells[at + min(i, columns - 1)] for i in range(self._width)])
            for row, values in zip(rows, square, strict=True):
                array.store(row + at, values, count)

        for at in loop(0, whole, self._width):
            write_square(at, self._width)
        if whole < length:
            write_square(as_index(whole), length - whole)

    def put(self, array: Buffer, value: Lanes, start: Lanes | int = 0) -> None:
        """Stores one number for each item, at `start` plus its index."""
        at, value = self._first + start, value.broadcast(self._width)
        if self._width == 1:
            return array.store(at, value)
        with either(self._own == self._width) as (whole, short):
            with whole:
                array.store(at, value)
            with short:
                array.store(at, value, self._own)

    def get(self, array: Buffer, start: Lanes | int = 0) -> Lanes:
        """The inverse of `put`."""
        at = self._first + start
        last = array.load(at + self._own - 1)
        if self._width == 1:
            return last
        is_own = iota(self._width) < self._own.to(INT32)
        return where(is_own, array.load(at, self._width, self._own), last)

    def gather(self, array: Buffer, index: Lanes) -> Lanes:
        """A number for each item, from anywhere in an array that none of them writes."""
        parts = [array.load(index[lane]) for lane in range(self._width)]
        while parts[1:]:
            parts = [concatenate(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _count(self, columns: int, stride: Lanes | None, at: Lanes) -> Lanes | None:
        if stride is not None:
            return clamp(as_index(stride) - at, 0, columns)
        return None if columns == self._width else as_index(columns)

    def _rows(
        self, length: int, stride: Lanes | None, start: Lanes | int, period: Lanes | None = None
    ) -> list[Lanes]:
        if stride is None and not (isinstance(start, int) and start == 0):
            raise TypeError("a start needs a stride")
        step = length if stride is None else stride
        index = self.index if period is None else self.index % period.to(INT64)
        return [index[lane] * step + start for lane in range(self._width)]


def _transposed(rows: list[Lanes]) -> list[Lanes]:
    """Of a square whose side is a power of two."""
    for _ in range(len(rows).bit_length() - 1):
        pairs = [concatenate(a, b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        rows = [pair[0::2] for pair in pairs] + [pair[1::2] for pair in pairs]
    return rows
