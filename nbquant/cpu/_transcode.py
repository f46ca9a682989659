"""The traversal that runs any `RowStep`: packing, unpacking and decoding."""

from typing import Any

import numpy as np

from nbquant._lanes import Buffer, Lanes, minimum
from nbquant._lanes.control import loop, pieces
from nbquant._layouts.bits import RowStep
from nbquant.cpu._caches import Stores, finish_stores, in_sequence, stores_for
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import WIDTH


def transcode(
    step: RowStep, source: np.ndarray, destination: np.ndarray, rows: int, columns: int
) -> None:
    if rows and columns:
        rows_per_task, parts = max(TASK_SIZE // columns, 1), -(-columns // TASK_SIZE)
        share = (rows, columns, rows_per_task, parts)
        stage = bind(_kernel, step, stores_for((destination,)), share, source, destination)
        launch(-(-rows // rows_per_task) * parts, rows * columns, stage)


@traced_kernel
def _kernel(
    task: Lanes, step: RowStep, stores: Stores, share: Any, source: Buffer, destination: Buffer
) -> None:
    """Task `t` takes part `t % parts` of each row in group `t // parts`."""
    rows, columns, rows_per_task, parts = share
    group, part = task // parts, task % parts
    width, stop = (
        WIDTH * step.widest // 16,
        minimum((part + 1) * TASK_SIZE, step.positions(columns)),
    )
    for row in loop(group * rows_per_task, minimum((group + 1) * rows_per_task, rows)):
        opened = step.open(source, destination, row, columns)
        for at, count in pieces(minimum(part * TASK_SIZE, stop), stop, width):
            with in_sequence(stores):
                step.apply(opened, at, width, count)
    finish_stores(stores)
