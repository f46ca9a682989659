"""Codes of 1 to 8 bits as a stream of bytes, lowest bits first."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from nbquant._base.dtypes import INT8, INT32, UINT8
from nbquant._lanes import Buffer, Lanes, Static, iota, static, where

Number = TypeVar("Number", int, Lanes)


def packed_bytes(count: Number, bits: int) -> Number:
    return (count * bits + 7) >> 3


def _merges(bits: int) -> Iterator[tuple[np.dtype, int]]:
    """Neighbours are joined in ever wider words, until a word's used bits are whole bytes.

    Yields each word's dtype and the bits that either half of it uses.
    """
    size = 2
    while bits % 8:
        yield np.dtype(f"u{size}"), bits
        size, bits = 2 * size, 2 * bits


def _word(bits: int) -> tuple[int, int]:
    """How many codes the widest word joins, and how many bytes they fill."""
    codes = 1 << len(list(_merges(bits)))
    return codes, codes * bits // 8


def _byte_of(at: Lanes, bits: int) -> Lanes:
    codes, filled = _word(bits)
    return (at >> codes.bit_length() - 1) * filled


def store_bits(data: Buffer, at: Lanes, codes: Lanes, bits: int, count: Lanes | None) -> None:
    """Writes `codes` as those from `at` on. `at` and their width span whole bytes."""
    if count is not None and bits < 8:
        codes = where(iota(codes.width) < count.to(INT32), codes, 0)
    words = codes.to(UINT8) & (1 << bits) - 1
    for dtype, used in _merges(bits):
        words = words.view(dtype)
        words = words & (1 << used) - 1 | words >> 4 * dtype.itemsize << used
    size, filled = _word(bits)
    packed = words.view(UINT8)[[i for i in range(codes.width) if i % size < filled]]
    data.store(_byte_of(at, bits), packed, None if count is None else packed_bytes(count, bits))


def load_bits(data: Buffer, at: Lanes, width: int, bits: int, count: Lanes | None) -> Lanes:
    """The inverse of `store_bits`, as uint8."""
    available = None if count is None else packed_bytes(count, bits)
    packed = data.load(_byte_of(at, bits), width * bits // 8, available)
    size, filled = _word(bits)
    words = packed[[i // size * filled + min(i % size, filled - 1) for i in range(width)]]
    for dtype, used in reversed(list(_merges(bits))):
        words, mask = words.view(dtype), (1 << used) - 1
        words = words & mask | (words >> used & mask) << 4 * dtype.itemsize
    return words.view(UINT8)


class RowStep(Static):
    """Turns each row of one dense array into a row of another, a piece at a time.

    A device calls `apply` with any power of two from `narrowest` to `widest` as the `width`, at
    each multiple of it below `positions`. `count` is None, or what is left for the last piece.
    """

    widest = 64

    @property
    def narrowest(self) -> int:
        return 8

    def positions(self, columns: Lanes) -> Lanes:
        return columns

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        """What the pieces of a row share. `columns` is the number of values in it."""
        raise NotImplementedError

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        raise NotImplementedError


def row_of(array: Buffer, row: Lanes, length: Lanes) -> Buffer:
    return array.view(array.dtype, row * length)


@static
class Pack(RowStep):
    bits: int

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        size = packed_bytes(columns, self.bits)
        return row_of(source, row, columns), row_of(destination, row, size)

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        codes, data = row
        store_bits(data, at, codes.load(at, width, count), self.bits, count)


@static
class Unpack(RowStep):
    bits: int

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        size = packed_bytes(columns, self.bits)
        return row_of(source, row, size), row_of(destination, row, columns)

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        data, destination = row
        codes = load_bits(data, at, width, self.bits, count)
        if destination.dtype == INT8:
            sign = 1 << self.bits - 1
            codes = (codes ^ sign) - sign
        destination.store(at, codes, count)
