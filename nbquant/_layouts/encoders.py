"""The two ways to choose a layout's bytes: from a block's statistics, or by a search."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbquant._arithmetic.statistics import Extremes
from nbquant._arithmetic.step import Step
from nbquant._base.dtypes import FLOAT32, INT32, UINT8
from nbquant._lanes import Buffer, Lanes, Static, shrink, static
from nbquant._lanes.control import loop
from nbquant._lanes.halves import NARROW
from nbquant._lanes.items import Cells, ItemProgram, Items
from nbquant._layouts.bits import store_bits
from nbquant._layouts.layout import Layout, Places
from nbquant._layouts.record import Codes


@static
class Encoder(Static):
    layout: Layout


class Choice(NamedTuple):
    """What a `OnePass` makes of a block's statistics."""

    #: A number for each field of the layout's header.
    header: Mapping[str, Lanes]
    #: What `code` needs.
    params: tuple[Lanes, ...]
    #: False if the block has a value that is not finite, or a field overflows: nothing else checks.
    valid: Lanes


class OnePass(Encoder):
    """Measures a block, then codes each value on its own, at the speed of memory. In float32:

    - `choose(*totals)` makes a `Choice` from the totals of `statistic`;
    - `code(x, *params)` is a value's code, an unsigned number that fits the layout's bits,
      as int32 or as a byte.
    """

    #: Its `Site.position` counts from the start of the block.
    statistic: ClassVar[Step] = Extremes(FLOAT32, False)
    #: A cheaper step, whose `resolve` gives the totals of `statistic`, and whether they are right.
    guess: ClassVar[Step | None] = None
    choose: ClassVar[Callable[..., Choice]]
    code: ClassVar[Callable[..., Lanes]]

    def store_header(self, places: Places, header: Mapping[str, Lanes]) -> None:
        for name, field in self.layout.header.items():
            if field.length > 1:
                raise TypeError(f"only a Search can write the array {name}")
            places[name].store(0, header[name])

    def store_piece(
        self, places: Places, x: Buffer, params: Any, at: Lanes, width: int, count: Lanes | None
    ) -> None:
        (name, lowest), *higher = self.layout.codes
        runs = self.layout.runs(at)
        codes = [self.code(x.load(index, width, count).to(FLOAT32), *params) for index in runs]
        low = [code & lowest.mask for code in codes] if higher else codes
        if lowest.run == 1:
            store_bits(places[name], at, _as_bytes(low[0]), lowest.bits, count)
        else:
            places[name].store(at, _as_bytes(_joined(low, lowest)), count)
        for name, field in higher:
            if field.run > 1:
                raise TypeError(f"only a Search can write {name}, whose bytes span several pieces")
            for index, code in zip(runs, codes, strict=True):
                store_bits(places[name], index, _as_bytes(code) >> field.shift, field.bits, count)


class Fit(NamedTuple):
    """What a `Search` makes of a block."""

    #: For each field of the layout's header, a number or those of an array.
    header: Mapping[str, Lanes | list[Lanes]]
    #: An integer for each value.
    codes: Cells
    #: False if the block has a value that is not finite, or a field overflows: nothing else checks.
    valid: Lanes


class Search(Encoder, ItemProgram):
    """Has a whole block in scratch memory, to go over many times. Blocks are its items."""

    can_refuse = True

    def fit(self, items: Items, x: Cells, importance: Cells | None) -> Fit:
        """`x` is the block. Both are float32, and may be overwritten."""
        raise NotImplementedError

    def run(
        self,
        items: Items,
        x: Buffer,
        data: Buffer | None,
        importance: Buffer | None,
        per_row: Lanes,
    ) -> Lanes:
        """`importance` is for one row, of `per_row` blocks."""
        if (block := self.layout.block) is None:
            raise TypeError("a Search needs a layout whose block has a fixed length")
        own = None if importance is None else items.read(importance, block, FLOAT32, period=per_row)
        fit = self.fit(items, items.read(x, block, FLOAT32), own)
        if data is not None:
            items.write(data, self._bytes(items, fit, block))
        return fit.valid

    def _bytes(self, items: Items, fit: Fit, block: int) -> Cells:
        if fit.codes.length != block:
            raise ValueError(f"a fit must have {block} codes, not {fit.codes.length}")
        data, starts = items.scratch(UINT8, self.layout.block_bytes(block)), _starts(self.layout)
        store_codes(self.layout, fit.codes, data)
        for name, (dtype, length) in self.layout.header.items():
            given = fit.header[name]
            numbers = given if isinstance(given, list) else [given]
            if len(numbers) != length:
                raise ValueError(f"a fit must have {length} for {name}, not {len(numbers)}")
            parts = [part for number in numbers for part in _bytes_of(number, dtype)]
            for place, part in enumerate(parts, starts[name]):
                data[place] = part
        return data


def store_codes(layout: Layout, codes: Cells, data: Cells) -> None:
    """Writes a block's codes into its bytes."""
    for name, field in layout.codes:
        for byte in loop(0, codes.length // field.per_byte):
            bits = [codes[i] >> field.shift & field.mask for i in field.values_in(byte)]
            data[byte + _starts(layout)[name]] = _joined(bits, field)


def _starts(layout: Layout) -> dict[str, int]:
    """Where each field lies in a block of a fixed length."""
    sizes = {name: dtype.itemsize * length for name, (dtype, length) in layout.header.items()}
    sizes |= {name: (layout.block or 0) // field.per_byte for name, field in layout.codes}
    ends = itertools.accumulate((sizes[name] for name in layout.record), initial=0)
    return dict(zip(layout.record, ends, strict=False))


def _as_bytes(codes: Lanes) -> Lanes:
    return shrink(codes, UINT8) if codes.dtype == INT32 else codes.to(UINT8)


def _joined(codes: list[Lanes], field: Codes) -> Lanes:
    """The byte that holds these codes, each of which fits the field."""
    return functools.reduce(operator.or_, (code << i * field.bits for i, code in enumerate(codes)))


def _bytes_of(number: Lanes, dtype: np.dtype) -> list[Lanes]:
    """Lowest first."""
    bits = NARROW[dtype](number.to(FLOAT32)) if dtype in NARROW else number.to(dtype).bits
    return [(bits >> 8 * i).to(UINT8) for i in range(dtype.itemsize)]
