"""Small tables, in which each lane looks up an entry of its own."""

from __future__ import annotations

import hashlib

import numpy as np
from llvmlite import ir

from nbquant._base.dtypes import INT32, INT64
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.memory import Buffer
from nbquant._lanes.numba_internals import global_constant
from nbquant._lanes.values import Lanes, concatenate, constant, where

#: Beyond this many permutes, loading each lane's entry is faster.
_MOST_PERMUTES = 4


class Table:
    """`length` entries that never change: an array that is compiled in, or else an operand.

    It is indexed by an int, or by int32 lanes that are all within it.
    """

    def __init__(self, entries: np.ndarray | Buffer, length: int | None = None) -> None:
        self._entries = entries
        self._length = len(entries) if isinstance(entries, np.ndarray) else length or 0
        self.dtype = entries.dtype

    def __len__(self) -> int:
        return self._length

    def part(self, start: int, length: int) -> Table:
        if isinstance(self._entries, np.ndarray):
            return Table(self._entries[start : start + length])
        return Table(self._entries.view(self.dtype, start), length)

    def __getitem__(self, index: Lanes | int) -> Lanes:
        if isinstance(index, int):
            if isinstance(self._entries, np.ndarray):
                return constant(self._entries[index].item(), self.dtype)
            return self._load(constant(index, INT64))
        if len(self) <= 2:
            return self[0] if len(self) == 1 else where(index == 0, self[0], self[1])
        lanes = current_emitter().table_lanes(index.width) if self.dtype.itemsize == 4 else 0
        if len(self) <= _MOST_PERMUTES * lanes:
            return self._permuted(index, min(lanes, 1 << (len(self) - 1).bit_length()))
        if index.width > 1:
            half = index.width // 2
            return concatenate(self[index[:half]], self[index[half:]])
        return self._load(index)

    def _permuted(self, index: Lanes, lanes: int) -> Lanes:
        def among_those_from(start: int) -> Lanes:
            entries = self._vector(start, lanes).view(INT32)
            return Lanes(current_emitter().permute(entries.value, index.value), INT32)

        result = among_those_from(0).view(self.dtype)
        for start in range(lanes, len(self), lanes):
            result = where(index >= start, among_those_from(start).view(self.dtype), result)
        return result

    def _vector(self, start: int, lanes: int) -> Lanes:
        """Lanes past the end of the table repeat its last entry."""
        count = min(lanes, len(self) - start)
        if isinstance(self._entries, np.ndarray):
            entries = constant(self._entries[start : start + count].tolist(), self.dtype)
        else:
            entries = self._entries.load(start, count)
        return entries[[min(lane, count - 1) for lane in range(lanes)]]

    def _load(self, index: Lanes) -> Lanes:
        entries, emitter = self._entries, current_emitter()
        buffer = constant_buffer(entries) if isinstance(entries, np.ndarray) else entries
        index = index.to(INT64)
        emitter.check_bounds(index.value, *(constant(n, INT64).value for n in (1, len(self))))
        # Unlike a buffer's items, entries are aligned, which spares a GPU the test.
        return Lanes(emitter.builder.load(buffer.address(index)), self.dtype)


def constant_buffer(entries: np.ndarray) -> Buffer:
    module = current_emitter().builder.module
    name = f"table_{entries.dtype}_{hashlib.sha256(entries.tobytes()).hexdigest()[:16]}"
    if name not in module.globals:
        items = [constant(item, entries.dtype).value for item in entries.tolist()]
        global_constant(module, name, ir.Constant.literal_array(items))
    return Buffer(module.globals[name], entries.dtype, None)
