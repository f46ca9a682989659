"""What the codes of a packed weight mean. The formats and the layouts say so themselves."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbquant._arithmetic.outlines import Outline
from nbquant._arithmetic.scales import read_scale
from nbquant._base.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32
from nbquant._lanes import (
    Buffer,
    Lanes,
    Static,
    Table,
    concatenate,
    constant,
    iota,
    minimum,
    scratch,
    static,
)
from nbquant._lanes.values import multiply_add
from nbquant._layouts.layout import Header, Layout
from nbquant._layouts.levels import Graded, Integers, Signed
from nbquant._layouts.recoding import SHORTEST_PART
from nbquant.cpu._target import WIDTH
from nbquant.nn._packed.fields import Place
from nbquant.nn._packed.planes import load_quads

#: From int32 codes to float32.
Decode: TypeAlias = Callable[[Lanes], Lanes]
#: The most codes whose levels are looked up, and not worked out.
_TABLE = 16


class Line(NamedTuple):
    """A value is `(level - zero) * scale + minimum`. Only `zero` may be an integer."""

    scale: Any
    zero: Any = None
    minimum: Any = None


class Coding(NamedTuple):
    bits: int
    #: Runs of this many columns share their line.
    part: int
    #: The level of code 0 if the levels are consecutive integers, else None.
    lowest: int | None
    #: Whether a sum of levels can be scaled afterwards: they are small, and there is no minimum.
    is_proportional: bool


class Decoder(Static):
    """Its methods take the `numbers` of a `Matrix`, and give a lane for each row of `place`."""

    coding: Coding

    def line(self, numbers: Any, place: Place, column: Lanes) -> Line:
        raise NotImplementedError

    def level(self, numbers: Any, code: Lanes) -> Lanes:
        """For a decoder without a `lowest`."""
        raise NotImplementedError

    def values(self, numbers: Any, place: Place, column: Lanes, scaled: bool) -> Decode:
        """For the part that begins at `column`. Proportional values need not be `scaled`."""
        scale, zero, least = self.line(numbers, place, column)
        bits, _, lowest, _ = self.coding
        # Converting an integer is quicker than a look-up that takes two vectors.
        if 1 << bits <= _TABLE and (lowest is None or WIDTH >= _TABLE):
            level = self._looked_up(numbers)
        elif lowest is None:
            level = partial(self.level, numbers)
        else:
            shift: Any = lowest
            if zero is not None and zero.dtype.kind != "f":
                shift, zero = lowest - zero.to(INT32), None
            level = partial(_shifted, shift)

        def value(code: Lanes) -> Lanes:
            centered = level(code) if zero is None else level(code) - zero.to(FLOAT32)
            if not scaled:
                return centered
            return centered * scale if least is None else multiply_add(centered, scale, least)

        return value

    def _looked_up(self, numbers: Any) -> Decode:
        bits, _, lowest, _ = self.coding
        codes, levels = iota(_TABLE) & (1 << bits) - 1, scratch(FLOAT32, _TABLE)
        levels.store(0, self.level(numbers, codes) if lowest is None else codes + lowest)
        return Table(levels, 1 << bits).__getitem__


def _shifted(shift: Lanes | int, code: Lanes) -> Lanes:
    return (code + shift).to(FLOAT32)


class Scales(NamedTuple):
    """The numbers of `ByQParams`."""

    block: Any
    zero: Any
    tensor: Any
    #: The scales along a row, and the columns and the rows that share each.
    per_row: Any
    columns: Any
    rows: Any
    #: Those of the format's outline.
    operands: Any


@static
class ByQParams(Decoder):
    outline: Outline
    coding: Coding
    scale_format: np.dtype
    #: None if each row has scales of its own, in a field. Otherwise they are a plain matrix, and
    #: runs of this many lanes share theirs.
    band: int | None

    def line(self, numbers: Scales, place: Place, column: Lanes) -> Line:
        group = (column.to(UINT32) // numbers.columns.to(UINT32)).to(INT64)
        group = minimum(group, numbers.per_row - 1)

        def load(data: Buffer) -> Lanes:
            if self.band is None:
                return place.load(data, numbers.per_row, group)
            return shared(data, place.lane, place.width)

        def shared(data: Buffer, lane: Lanes, width: int) -> Lanes:
            if width > (self.band or 1):
                half = width // 2
                return concatenate(shared(data, lane, half), shared(data, lane + half, half))
            row = place.row + minimum(lane, place.rows - 1)
            return data.load(row // numbers.rows * numbers.per_row + group).broadcast(width)

        scale = read_scale(self.scale_format, load(numbers.block))
        if numbers.tensor is not None:
            scale = numbers.tensor.load(0) * scale
        return Line(scale, None if numbers.zero is None else load(numbers.zero))

    def level(self, numbers: Scales, code: Lanes) -> Lanes:
        return self.outline.codes(numbers.operands, True).decode(code, FLOAT32)


class Headers(NamedTuple):
    """The numbers of `ByLayout`: the blocks in a row, and a field for each of the header's."""

    blocks: Any
    fields: Any


class _OfBlock(NamedTuple):
    """One block's items of a field. To a layout it is a `Buffer`, whose items are vectors."""

    place: Place
    data: Buffer
    per_row: Lanes
    first: Lanes

    def load(self, index: Lanes | int) -> Lanes:
        at = self.first + (index.to(INT64) if isinstance(index, Lanes) else index)
        return self.place.load(self.data, self.per_row, at)


@static
class ByLayout(Decoder):
    """For any layout. One that is not `Graded` has no line, and gives whole values."""

    layout: Layout
    coding: Coding

    @classmethod
    def of(cls, layout: Layout) -> "ByLayout":
        bits = layout.code_bits
        if not isinstance(layout, Graded):
            return cls(
                layout, Coding(bits, math.gcd(layout.block or 0, SHORTEST_PART), None, False)
            )
        levels = layout.levels
        lowest = levels.lowest if isinstance(levels, Integers) else None
        lowest = -128 if isinstance(levels, Signed) else lowest
        return cls(layout, Coding(bits, layout.part, lowest, not layout.has_minimum))

    @property
    def flipped(self) -> int:
        """The bits of the layout's codes that are stored inverted, to put the lowest at 0."""
        return 128 * (isinstance(self.layout, Graded) and isinstance(self.layout.levels, Signed))

    def line(self, numbers: Headers, place: Place, column: Lanes) -> Line:
        assert isinstance(self.layout, Graded)
        scale, least = self.layout.line(*self._header(numbers, place, column))
        return Line(scale, None, least if self.layout.has_minimum else None)

    def level(self, numbers: Headers, code: Lanes) -> Lanes:
        assert isinstance(self.layout, Graded)
        return self.layout.levels.of(code.to(UINT8))

    def values(self, numbers: Headers, place: Place, column: Lanes, scaled: bool) -> Decode:
        if isinstance(self.layout, Graded):
            return super().values(numbers, place, column, scaled)
        header, index = self._header(numbers, place, column)
        return lambda code: self.layout.value(code.to(UINT8), header, index)

    def _header(self, numbers: Headers, place: Place, column: Lanes) -> tuple[Header, Lanes]:
        """That of the column's block, and the column's index there."""
        layout, block, index = self.layout, constant(0, INT64), column
        if layout.block:
            block, index = (
                minimum(column // layout.block, numbers.blocks - 1),
                column % layout.block,
            )
        places: dict[str, Any] = {
            name: _OfBlock(place, data, numbers.blocks * field.length, block * field.length)
            for (name, field), data in zip(layout.header.items(), numbers.fields, strict=True)
        }
        return layout.header_of_rows(places, place.width), index


class Matrix(NamedTuple):
    """A packed weight, as a kernel's operand. There, `with_buffers` finds its regions."""

    decoder: Any
    rows: Any
    columns: Any
    #: The columns, rounded up to whole steps. Inputs are zero there.
    padded: Any
    #: `Planes.held` and `Planes.regions`.
    held: Any
    planes: Any
    numbers: Any

    @property
    def bits(self) -> int:
        return self.decoder.coding.bits

    def quads(self, place: Place, column: Lanes, columns: int) -> Iterator[Lanes]:
        return load_quads(self.planes, self.bits, self.held, place, column, columns // 4)

    def values(self, place: Place, column: Lanes, columns: int, scaled: bool) -> Iterator[Lanes]:
        """Those of `dequantize` or `decode`, for one column after another."""
        quads = self.quads(place, column, columns)
        codes = ((quad >> shift & 255).view(INT32) for quad in quads for shift in range(0, 32, 8))
        for i, code in enumerate(codes):
            if i % self.decoder.coding.part == 0:
                decode = self.decoder.values(self.numbers, place, column + i, scaled)
            yield decode(code)
