"""The traversal that runs any `RowStep`: packing, unpacking and decoding."""

from collections.abc import Iterator
from typing import Any

from nbquant._backend.planner import Planner, Slot
from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, constant, minimum
from nbquant._lanes.control import loop, pieces
from nbquant._layouts.bits import RowStep
from nbquant.cpu._caches import Stores, finish_stores, in_sequence, stores_for
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH

_MOST_UNROLLED = 128


def transcode(
    planner: Planner, step: RowStep, source: Slot, destination: Slot, rows: int, columns: int
) -> None:
    if rows and columns:
        rows_per_task, parts = max(TASK_SIZE // columns, 1), -(-columns // TASK_SIZE)
        share = (rows, columns, rows_per_task, parts)
        stage = bind(_kernel, step, stores_for((destination,)), share, source, destination)
        plan_launch(planner, -(-rows // rows_per_task) * parts, rows * columns, stage)


@traced_kernel
def _kernel(
    task: Lanes, step: RowStep, stores: Stores, share: Any, source: Buffer, destination: Buffer
) -> None:
    """Task `t` takes part `t % parts` of each row in group `t // parts`."""
    rows, columns, rows_per_task, parts = share
    group, part = task // parts, task % parts
    width = WIDTH * step.widest // 16
    for row in loop(group * rows_per_task, minimum((group + 1) * rows_per_task, rows)):
        opened = step.open(source, destination, row, columns)
        for at, count in _pieces_of_part(step.positions(columns), part, width):
            with in_sequence(stores):
                step.apply(opened, at, width, count)
    finish_stores(stores)


def _pieces_of_part(
    positions: Lanes, part: Lanes, width: int
) -> Iterator[tuple[Lanes, Lanes | None]]:
    """A block of a fixed length is unrolled, which makes its shifts and offsets constants."""
    known = positions.known_integer()
    if known is not None and known <= _MOST_UNROLLED and known % width == 0:
        return ((constant(at, INT64), None) for at in range(0, known, width))
    stop = minimum((part + 1) * TASK_SIZE, positions)
    return pieces(minimum(part * TASK_SIZE, stop), stop, width)
