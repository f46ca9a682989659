"""Codes of 1 to 8 bits as *planes* of 1, 2, 4 or 8 bits, each a field of 32-bit words.

A *quad* is the codes of four neighbouring columns, one in each byte of a word, as the instructions
that multiply bytes take them. A plane's word holds its bits of as many quads as fit.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbquant._base.dtypes import INT32, UINT8, UINT32
from nbquant._lanes import Buffer, Lanes, constant, minimum
from nbquant._layouts.bits import Number
from nbquant.nn._packed.fields import Field, Place, Row
from nbquant.nn._sums import round_up

#: Kernels take this many columns at a time, which fill whole words of any plane.
STEP = 32
EACH_BYTE = 0x01010101


class _Plane(NamedTuple):
    bits: int
    #: Where its bits go in a code.
    shift: int

    @property
    def quads(self) -> int:
        """How many a word holds."""
        return 8 // self.bits

    @property
    def mask(self) -> int:
        return ((1 << self.bits) - 1) * EACH_BYTE

    def per_row(self, columns: Number) -> Number:
        return (columns * self.bits + 31) >> 5

    def words(self, quads: np.ndarray) -> np.ndarray:
        own = quads >> self.shift & self.mask
        parts = (own[:, place :: self.quads] << place * self.bits for place in range(self.quads))
        return functools.reduce(operator.or_, parts)

    def quad(self, words: Any, place: Any) -> Any:
        """This plane's bits of a quad, for arrays and for lanes."""
        return (words >> place * self.bits & self.mask) << self.shift


def _planes(bits: int) -> list[_Plane]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [_Plane(width, sum(widths[:i])) for i, width in enumerate(widths)]


class Planes:
    """The codes of a matrix, which are written and read as uint8, some panels at a time."""

    def __init__(
        self, field: Callable[[int, np.dtype], Field], columns: int, bits: int, is_integer: bool
    ) -> None:
        self._columns, self._padded = columns, round_up(columns, STEP)
        #: The columns that a row holds. Past them, planes may join into a code that means NaN.
        self.held = columns if is_integer or len(_planes(bits)) == 1 else self._padded
        self._fields = {p: field(p.per_row(self.held), UINT32) for p in _planes(bits)}
        self.regions = tuple(each.region for each in self._fields.values())

    def write(self, data: np.ndarray, start: int, codes: np.ndarray) -> None:
        padded = np.empty((len(codes), self._padded), UINT8)
        padded[:, : self._columns], padded[:, self._columns :] = codes, codes[:, -1:]
        for plane, field in self._fields.items():
            field.write(data, start, plane.words(padded.view(UINT32))[:, : field.count])

    def read(self, data: np.ndarray, start: int, rows: int) -> np.ndarray:
        quads = np.zeros((rows, self._padded // 4), UINT32)
        for plane, field in self._fields.items():
            words = field.read(data, start, rows)
            for place in range(plane.quads):
                quads[:, place :: plane.quads][:, : field.count] |= plane.quad(words, place)
        return quads.view(UINT8)[:, : self._columns]


def load_quads(
    arrays: Sequence[Buffer], bits: int, held: Lanes, place: Place, column: Lanes, count: int
) -> Iterator[Lanes]:
    """`count` quads, from a multiple of `count` on, out of `Planes.regions`.

    Past its end, a row repeats words of its own, so that another row's NaN cannot reach it.
    """

    def of_plane(plane: _Plane, data: Buffer) -> Iterator[Lanes]:
        first, per_row = column >> 2, plane.per_row(held)
        word = first >> plane.quads.bit_length() - 1
        skipped = (first & plane.quads - 1).to(UINT32) if plane.quads > count else 0
        for start in range(0, count, plane.quads):
            words = place.load(data, per_row, minimum(word + start // plane.quads, per_row - 1))
            yield from (plane.quad(words, skipped + i) for i in range(min(plane.quads, count)))

    planes = zip(*map(of_plane, _planes(bits), arrays), strict=True)
    return (functools.reduce(operator.or_, parts) for parts in planes)


def ask_for_step(
    arrays: Sequence[Buffer], bits: int, held: Lanes, place: Place, column: Lanes, turn: Lanes
) -> None:
    """Prefetches a quarter of a step's words. Any four turns in a row ask for all of them."""
    for plane, data in zip(_planes(bits), arrays, strict=True):
        first = (column >> 5) * plane.bits + (turn & min(plane.bits, 4) - 1)
        for word in range(0, plane.bits, 4):
            place.ask_for(data, plane.per_row(held), first + word)


def load_along_row(
    arrays: Sequence[Buffer], bits: int, held: Lanes, row: Row, column: Lanes, width: int
) -> Iterator[Lanes]:
    """One row's int32 codes for a step, `width` columns at a time."""

    def of_plane(plane: _Plane, data: Buffer) -> Iterator[Lanes]:
        first = (column >> 5) * plane.bits
        held_bytes = row.load_run(data, plane.per_row(held), first, plane.bits).view(UINT8)
        for start in range(0, STEP, width):
            quads, places = np.divmod(np.arange(start, start + width), 4)
            own = held_bytes[(quads // plane.quads * 4 + places).tolist()].to(INT32)
            shifts = constant((quads % plane.quads * plane.bits).tolist(), INT32)
            yield (own >> shifts & (1 << plane.bits) - 1) << plane.shift

    planes = zip(*map(of_plane, _planes(bits), arrays), strict=True)
    return (functools.reduce(operator.or_, parts) for parts in planes)


def row_words(arrays: Sequence[Buffer], bits: int, held: Lanes) -> Iterator[tuple[Buffer, Lanes]]:
    """Each plane, with the number of words that it has for a row."""
    for plane, data in zip(_planes(bits), arrays, strict=True):
        yield data, plane.per_row(held)
