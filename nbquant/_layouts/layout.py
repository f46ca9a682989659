"""A layout says where a block's bytes are and what they mean. It does not choose them."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, Static, constant, static
from nbquant._layouts.bits import Number, RowStep, packed_bytes, row_of
from nbquant._layouts.record import WIDEST_PIECE, Codes, Numbers, Record, as_numbers, check_codes

#: The fields that are not codes, by name: `Lanes` for a number, and a `Buffer` for `Numbers`.
Header: TypeAlias = SimpleNamespace
#: Where each field of one block starts.
Places: TypeAlias = dict[str, Buffer]


class Layout(Static):
    """A subclass declares its `block` and `record`, and decodes in `value`.

    A device visits a block in pieces, as it does a row of a `RowStep`. A piece is one load of the
    codes' lowest bits, so it has a vector of values for each run that shares those bytes.
    """

    #: The values in a block. None makes each row one block.
    block: ClassVar[int | None] = None

    @property
    def record(self) -> Record:
        raise NotImplementedError

    def value(self, code: Lanes, header: Header, index: Lanes) -> Lanes:
        """The float32 values of uint8 codes. `index` is the place of the first in its block.

        They never cross a multiple of 16.
        """
        raise NotImplementedError

    def accumulate(
        self, total: Lanes, weight: Lanes, code: Lanes, header: Header, index: Lanes
    ) -> Lanes:
        """One more term of an embedding bag."""
        return total + weight * self.value(code, header, index)

    @cached_property
    def codes(self) -> list[tuple[str, Codes]]:
        """The fields that hold codes, lowest bits first."""
        found = [(name, field) for name, field in self.record.items() if isinstance(field, Codes)]
        found.sort(key=lambda item: item[1].shift)
        check_codes([field for _, field in found], self.block)
        return found

    @cached_property
    def header(self) -> dict[str, Numbers]:
        """The other fields."""
        return {
            name: as_numbers(field)
            for name, field in self.record.items()
            if not isinstance(field, Codes)
        }

    @cached_property
    def code_bits(self) -> int:
        return sum(field.bits for _, field in self.codes)

    @cached_property
    def header_bytes(self) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.header.values())

    def block_bytes(self, length: Number) -> Number:
        return packed_bytes(length, self.code_bits) + self.header_bytes

    def length(self, length: Lanes) -> Lanes:
        """A block's length, as a constant if the layout fixes it."""
        return length if self.block is None else constant(self.block, INT64)

    def positions(self, length: Lanes) -> Lanes:
        """Pieces start below this."""
        _, lowest = self.codes[0]
        if self.block is None or lowest.run == 1:
            return self.length(length)
        return constant(self.block // lowest.per_byte, INT64)

    def runs(self, at: Lanes) -> list[Lanes]:
        """The index of the first value of each vector in a piece."""
        _, lowest = self.codes[0]
        if lowest.run == 1:
            return [at]
        if self.block == lowest.run * lowest.per_byte:
            return [at + i * lowest.run for i in range(lowest.per_byte)]
        return lowest.values_in(at)

    def places(self, data: Buffer, block: Lanes, length: Lanes) -> Places:
        length = self.length(length)
        data, at, places = row_of(data, block, self.block_bytes(length)), constant(0, INT64), {}
        for name, field in self.record.items():
            if isinstance(field, Codes):
                places[name] = data.view(data.dtype, at)
                at += packed_bytes(length, field.bits)
            else:
                dtype, count = self.header[name]
                places[name] = data.view(dtype, at)
                at += dtype.itemsize * count
        return places

    def load_header(self, places: Places, width: int = 1) -> Header:
        """Each number fills `width` lanes."""
        fields: dict[str, Any] = {name: places[name] for name in self.header}
        for name, field in self.record.items():
            if isinstance(field, np.dtype):
                fields[name] = places[name].load(0).broadcast(width)
        return Header(**fields)

    def header_of_rows(self, places: Places, width: int) -> Header:
        """For a block in each lane: each item that `places` load is a vector."""
        return self.load_header(places, width)

    def load_codes(self, places: Places, at: Lanes, width: int, count: Lanes | None) -> list[Lanes]:
        """A piece's uint8 codes: a vector for each of its `runs`."""
        (name, lowest), *higher = self.codes
        if lowest.run == 1:
            vectors = [lowest.load(places[name], at, width, count)]
        else:
            shared = places[name].load(at, width, count)
            vectors = [shared >> shift & lowest.mask for shift in range(0, 8, lowest.bits)]
        for name, field in higher:
            pairs = zip(vectors, self.runs(at), strict=True)
            vectors = [low | field.load(places[name], i, width, count) for low, i in pairs]
        return vectors


@static
class Decode(RowStep):
    """Its rows are the layout's blocks."""

    layout: Layout
    widest = WIDEST_PIECE

    @property
    def narrowest(self) -> int:
        return 8 if any(field.bits == 1 for _, field in self.layout.codes) else 4

    def positions(self, columns: Lanes) -> Lanes:
        return self.layout.positions(columns)

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        places = self.layout.places(source, row, columns)
        values = row_of(destination, row, self.layout.length(columns))
        return self.layout.load_header(places), places, values

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        header, places, values = row
        codes = self.layout.load_codes(places, at, width, count)
        for index, code in zip(self.layout.runs(at), codes, strict=True):
            values.store(index, self.layout.value(code, header, index), count)
