"""The traversal that runs any `ItemProgram`, with an item in each lane."""

from typing import Any

import numpy as np

from nbquant._lanes import Buffer, Lanes, minimum, where
from nbquant._lanes.control import loop
from nbquant._lanes.items import ItemProgram, Items
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH


def run_items(program: ItemProgram, count: int, size: int, *operands: Any) -> int | None:
    per_task = max(TASK_SIZE // (max(size, 1) * WIDTH), 1) * WIDTH
    refused = np.full(-(-count // per_task), count)
    launch(refused.size, count * size, bind(_kernel, program, count, per_task, operands, refused))
    first = int(refused.min(initial=count))
    return None if first == count else first


@traced_kernel
def _kernel(
    task: Lanes, program: ItemProgram, count: Lanes, per_task: Lanes, operands: Any, refused: Buffer
) -> None:
    for first in loop(task * per_task, minimum((task + 1) * per_task, count), WIDTH):
        items = Items(first, count, WIDTH)
        valid = program.verdict(items, operands)
        if valid is not None:
            lowest = where(valid, count, items.index).fold(minimum)
            refused.store(task, minimum(lowest, refused.load(task)))
