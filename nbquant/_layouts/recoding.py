"""New codes for blocks whose scales are already chosen, as error feedback needs them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._arithmetic.feedback import Rounder
from nbquant._base.dtypes import FLOAT32, INT32, UINT8
from nbquant._lanes import Buffer, Lanes, concatenate, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.items import ItemProgram, Items
from nbquant._layouts.bits import row_of
from nbquant._layouts.encoders import store_codes
from nbquant._layouts.layout import Decode
from nbquant._layouts.levels import Graded, Levels

#: The fewest values that share a scale in any layout.
SHORTEST_PART = 16


@static
class Lines(Decode):
    """Writes the scale and the minimum of every `SHORTEST_PART` values, and not the values."""

    layout: Graded

    def open(self, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes) -> Any:
        header = self.layout.load_header(self.layout.places(source, row, columns))
        return header, row_of(destination, row, 2 * self.layout.length(columns) // SHORTEST_PART)

    def apply(self, row: Any, at: Lanes, width: int, count: Lanes | None) -> None:
        header, lines = row
        for index in self.layout.runs(at):
            lines.store(index // SHORTEST_PART * 2, concatenate(*self.layout.line(header, index)))


@static
class ByLevels(Rounder):
    """Its params are what `Lines` wrote."""

    levels: Levels

    def at(
        self, items: Items, params: Buffer, block: Lanes, position: Lanes, dtype: np.dtype
    ) -> Callable[[Lanes], Lanes]:
        scale, least = (items.gather(params, 2 * block + i) for i in range(2))
        return lambda x: (
            self.levels.of(_code(self.levels, x, scale, least).to(UINT8)) * scale + least
        )


@static
class Recode(ItemProgram):
    """Gives each value of a block the nearest code, and leaves the header's bytes as they are."""

    layout: Graded

    def run(self, items: Items, x: Buffer, lines: Buffer, data: Buffer) -> None:
        layout, block = self.layout, self.layout.block
        values, codes = items.read(x, block, FLOAT32), items.scratch(INT32, block)
        own = items.read(lines, 2 * block // SHORTEST_PART, FLOAT32)
        for i in loop(0, block):
            at = i // SHORTEST_PART * 2
            codes[i] = _code(layout.levels, values[i], own[at], own[at + 1])
        record = items.read(data, layout.block_bytes(block), UINT8)
        store_codes(layout, codes, record)
        items.write(data, record)


def _code(levels: Levels, x: Lanes, scale: Lanes, least: Lanes) -> Lanes:
    return levels.code(where(scale == 0, 0.0, (x - least) / scale))
