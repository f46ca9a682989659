"""The traversal that runs any `ItemProgram`, with an item in each lane."""

from typing import Any

from nbquant._backend.planner import Planner, Slot
from nbquant._lanes import Buffer, Lanes, minimum, where
from nbquant._lanes.control import loop, when
from nbquant._lanes.items import ItemProgram, Items
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH
from nbquant.cpu._verdicts import first_refused, new_verdict, refuse


def run_items(
    planner: Planner, program: ItemProgram, operands: tuple[Any, ...], count: int, size: int
) -> Slot:
    per_task, verdict = max(TASK_SIZE // (max(size, 1) * WIDTH), 1) * WIDTH, new_verdict(planner)
    stage = bind(_kernel, program, count, per_task, operands, verdict)
    plan_launch(planner, -(-count // per_task), count * size, stage)
    return first_refused(planner, verdict)


@traced_kernel
def _kernel(
    task: Lanes, program: ItemProgram, count: Lanes, per_task: Lanes, operands: Any, verdict: Buffer
) -> None:
    for first in loop(task * per_task, minimum((task + 1) * per_task, count), WIDTH):
        items = Items(first, count, WIDTH)
        valid = program.verdict(items, operands)
        if valid is not None:
            lowest = where(valid, count, items.index).fold(minimum)
            with when(lowest < count):
                refuse(verdict, lowest)
