"""The traversal that runs any `ItemProgram`, with an item in each thread."""

from typing import Any

from nbquant._lanes import Buffer, Lanes
from nbquant._lanes.control import when
from nbquant._lanes.items import ItemProgram, Items
from nbquant.cuda._control import each_thread
from nbquant.cuda._target import atomic


def run_items(program: ItemProgram, count: Lanes, operands: Any, refused: Buffer | None) -> None:
    for item in each_thread(count):
        valid = program.verdict(Items(item, count, 1), operands)
        if valid is not None and refused is not None:
            with when(~valid):
                atomic("min", refused, 0, item)
