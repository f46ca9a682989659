"""GGUF's blocks of 256 values, whose parts each have a small multiple of the block's scale."""

import functools
import operator
from typing import ClassVar, NamedTuple

import numpy as np

from nbquant._base.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from nbquant._lanes import Buffer, Lanes, Table, constant, scratch, static
from nbquant._lanes.items import Cells
from nbquant._layouts.layout import Header, Places
from nbquant._layouts.levels import Graded, Integers, Levels, Uneven, centered, from_zero
from nbquant._layouts.record import Codes, Numbers, Record


class Bits(NamedTuple):
    """Some bits of a number for each part: how many, and where each part's begin in the field."""

    width: int
    starts: list[int]


class Multiples(NamedTuple):
    """A small integer for each part, scattered over the field `parts`."""

    levels: Integers
    #: Lowest first. None crosses a byte.
    bits: list[Bits]
    #: The bits that are stored inverted.
    flipped: int = 0

    def unpack(self, data: Lanes) -> Lanes:
        """From a lane for each byte, as int32, to one for each part, as float32."""
        codes, place = constant(self.flipped, INT32), 0
        for width, starts in self.bits:
            shifts = constant([start % 8 for start in starts], INT32)
            codes ^= (data[[start // 8 for start in starts]] >> shifts & (1 << width) - 1) << place
            place += width
        return self.levels.of(codes)

    def of_part(self, data: Buffer, part: Lanes) -> Lanes:
        """The same for one part, of as many blocks as `data` loads at once."""
        codes, place = constant(self.flipped, INT32), 0
        for width, starts in self.bits:
            start = Table(np.array(starts, INT32))[part]
            codes ^= (data.load(start >> 3).to(INT32) >> (start & 7) & (1 << width) - 1) << place
            place += width
        return self.levels.of(codes)

    def pack(self, codes: Cells) -> list[tuple[int, Lanes]]:
        """The number of a byte, and bits that go there."""
        packed, place = [], 0
        for width, starts in self.bits:
            for part, start in enumerate(starts):
                bits = (codes[part] ^ self.flipped) >> place & (1 << width) - 1
                packed.append((start // 8, bits << start % 8))
            place += width
        return packed


class _WhenLoaded(NamedTuple):
    """Stands for the array of the parts' scales or minima."""

    unit: Lanes
    multiples: Multiples
    data: Buffer

    def load(self, part: Lanes) -> Lanes:
        return self.unit * self.multiples.of_part(self.data, part)


class Parted(Graded):
    """A part's scale is a multiple of `scale`, and its minimum is minus a multiple of `minimum`."""

    block = 256
    part: ClassVar[int]
    #: Those of the scale, and then any of the minimum.
    multiples: ClassVar[tuple[Multiples, ...]]

    def load_header(self, places: Places, width: int = 1) -> Header:
        """Each number becomes an array, with its multiple for each part."""
        data = places["parts"].load(0, self.header["parts"].length).to(INT32)
        fields = {}
        for name, multiples in zip(("scale", "minimum"), self.multiples, strict=False):
            fields[name] = scratch(FLOAT32, self.block // self.part)
            fields[name].store(0, places[name].load(0) * multiples.unpack(data))
        return Header(**fields)

    def header_of_rows(self, places: Places, width: int) -> Header:
        named = zip(("scale", "minimum"), self.multiples, strict=False)
        return Header(**{n: _WhenLoaded(places[n].load(0), m, places["parts"]) for n, m in named})

    def line(self, header: Header, index: Lanes) -> tuple[Lanes, Lanes]:
        def own(numbers: Buffer) -> Lanes:
            return numbers.load(index >> self.part.bit_length() - 1)

        return own(header.scale), -own(header.minimum) if self.has_minimum else constant(0, FLOAT32)

    def packed_parts(self, codes: list[Cells]) -> list[Lanes]:
        """The bytes of `parts`, from each part's code for each of `multiples`."""
        pieces = [p for m, each in zip(self.multiples, codes, strict=True) for p in m.pack(each)]
        return [
            functools.reduce(operator.or_, (bits for at, bits in pieces if at == byte))
            for byte in range(self.header["parts"].length)
        ]


def _bytes(first: int, count: int, shift: int = 0) -> list[int]:
    """The same bit of consecutive bytes."""
    return [8 * byte + shift for byte in range(first, first + count)]


@static
class Q2K(Parted):
    part, levels, has_minimum = 16, from_zero(2), True
    multiples = (
        Multiples(from_zero(4), [Bits(4, _bytes(0, 16))]),
        Multiples(from_zero(4), [Bits(4, _bytes(0, 16, 4))]),
    )

    @property
    def record(self) -> Record:
        codes = Codes(2, run=32)
        return {"parts": Numbers(UINT8, 16), "codes": codes, "scale": FLOAT16, "minimum": FLOAT16}


@static
class Q3K(Parted):
    part, levels = 16, centered(3)
    multiples = (
        Multiples(
            centered(6),
            [
                Bits(4, _bytes(0, 8) + _bytes(0, 8, 4)),
                Bits(2, [start for shift in (0, 2, 4, 6) for start in _bytes(8, 4, shift)]),
            ],
        ),
    )

    @property
    def record(self) -> Record:
        codes = {"high": Codes(1, run=32, shift=2), "low": Codes(2, run=32)}
        return {**codes, "parts": Numbers(UINT8, 12), "scale": FLOAT16}


def _six_bits(first: int, shift: int) -> Multiples:
    """Four lie in the bytes from `first` on, whose top bits complete four nibbles at `shift`."""
    low = Bits(4, _bytes(first, 4) + _bytes(8, 4, shift))
    return Multiples(from_zero(6), [low, Bits(2, _bytes(first, 4, 4) + _bytes(first, 4, 6))])


@static
class OffsetK(Parted):
    """`q4_k` and `q5_k`."""

    bits: int
    part, has_minimum = 32, True
    multiples = (_six_bits(0, 0), _six_bits(4, 4))

    @property
    def levels(self) -> Levels:
        return from_zero(self.bits)

    @property
    def record(self) -> Record:
        header: Record = {"scale": FLOAT16, "minimum": FLOAT16, "parts": Numbers(UINT8, 12)}
        high = {"high": Codes(1, run=32, shift=4)} if self.bits == 5 else {}
        return {**header, **high, "low": Codes(4, run=32)}


@static
class Q6K(Parted):
    part, levels = 16, centered(6)
    multiples = (Multiples(centered(8), [Bits(8, _bytes(0, 16))], flipped=0x80),)

    @property
    def record(self) -> Record:
        codes = {"low": Codes(4, run=64), "high": Codes(2, run=32, shift=4)}
        return {**codes, "parts": Numbers(UINT8, 16), "scale": FLOAT16}


@static
class Iq4Xs(Parted):
    part, levels = 32, Uneven()
    multiples = (
        Multiples(centered(6), [Bits(4, [*range(16, 48, 4)]), Bits(2, [*range(0, 16, 2)])]),
    )

    @property
    def record(self) -> Record:
        return {"scale": FLOAT16, "parts": Numbers(UINT8, 6), "codes": Codes(4, run=16)}
