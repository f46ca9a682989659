"""What every byte layout has in common: blocks made of a header and packed codes."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbquant._arithmetic.statistics import Extremes
from nbquant._arithmetic.step import Step
from nbquant._base.dtypes import FLOAT32, INT64
from nbquant._lanes import Buffer, Lanes, Static, constant, static
from nbquant._layouts.bits import Number, RowStep, load_bits, packed_bytes, row_of, store_bits


class Choice(NamedTuple):
    """What a layout makes of a block's statistics."""

    #: The values of its `header`.
    fields: tuple[Lanes, ...]
    #: What `code` needs.
    params: tuple[Lanes, ...]
    #: False if the block has a value that is not finite, or a field overflows.
    valid: Lanes


@static
class Layout(Static):
    """A subclass describes its bytes and supplies three formulas, all in float32:

    - `choose(*statistics)` makes a `Choice` from the totals of `statistic`;
    - `code(x, *params)` is a value's code;
    - `value(code, *fields)` is a code's value.

    Pieces of a block are read and written as those of a `RowStep` are.
    """

    bits: int

    #: The values in a block. None makes each row one block, with the header after the codes.
    block: ClassVar[int | None] = None
    header: ClassVar[tuple[np.dtype, ...]]
    #: Its `Site.position` counts from the start of the block.
    statistic: ClassVar[Step] = Extremes(FLOAT32, False)
    choose: ClassVar[Callable[..., Choice]]
    code: ClassVar[Callable[..., Lanes]]
    value: ClassVar[Callable[..., Lanes]]

    def accumulate(self, total: Lanes, weight: Lanes, code: Lanes, *fields: Lanes) -> Lanes:
        """One more term of an embedding bag."""
        return total + weight * self.value(code, *fields)

    @property
    def header_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.header)

    def block_bytes(self, length: Number) -> Number:
        return packed_bytes(length, self.bits) + self.header_bytes

    def length(self, length: Lanes) -> Lanes:
        """A block's length, as a constant if the layout fixes it."""
        return length if self.block is None else constant(self.block, INT64)

    def positions(self, length: Lanes) -> Lanes:
        return self.length(length)

    def split(self, data: Buffer, block: Lanes, length: Lanes) -> tuple[list[Buffer], Buffer]:
        """Where a block's header fields and its codes are."""
        length = self.length(length)
        data = row_of(data, block, self.block_bytes(length))
        at = packed_bytes(length, self.bits) if self.block is None else constant(0, INT64)
        fields = []
        for dtype in self.header:
            fields.append(data.view(dtype, at))
            at += dtype.itemsize
        return fields, data if self.block is None else data.view(data.dtype, at)

    def store_codes(
        self, codes: Buffer, at: Lanes, code_at: Callable[[Lanes], Lanes], count: Lanes | None
    ) -> None:
        """Writes one piece. `code_at` gives the codes of the values from an index on."""
        store_bits(codes, at, code_at(at), self.bits, count)

    def load_codes(
        self, codes: Buffer, at: Lanes, width: int, count: Lanes | None
    ) -> list[tuple[Lanes, Lanes]]:
        """Reads one piece: each run of uint8 codes in it, after the index of its first value."""
        return [(at, load_bits(codes, at, width, self.bits, count))]

    def encode_piece(
        self, x: Buffer, codes: Buffer, params: Any, at: Lanes, width: int, count: Lanes | None
    ) -> None:
        def code_at(index: Lanes) -> Lanes:
            return self.code(x.load(index, width, count).to(FLOAT32), *params)

        self.store_codes(codes, at, code_at, count)

    def open(self, data: Buffer, block: Lanes, length: Lanes) -> tuple[tuple[Lanes, ...], Buffer]:
        """A block's header, and where its codes are."""
        fields, codes = self.split(data, block, length)
        return tuple(field.load(0) for field in fields), codes


@static
class Decode(RowStep):
    """Its rows are the layout's blocks."""

    layout: Layout
    widest = 16

    @property
    def narrowest(self) -> int:
        return 8 if self.layout.bits % 2 else 4

    def positions(self, columns: Lanes) -> Lanes:
        return self.layout.positions(columns)

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        values = row_of(destination, row, self.layout.length(columns))
        return *self.layout.open(source, row, columns), values

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        fields, codes, values = row
        for index, code in self.layout.load_codes(codes, at, width, count):
            values.store(index, self.layout.value(code, *fields), count)
