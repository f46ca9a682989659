"""The traversal that runs any `RowStep`: packing, unpacking and decoding."""

from typing import Any

import numpy as np

from nbquant._dtypes import INT64
from nbquant._lanes import Buffer, Lanes, constant, traced
from nbquant._layouts.bits import RowStep
from nbquant.cpu._caches import (
    Stores,
    finish_stores,
    in_sequence,
    stores_for,
)
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._plan import TASK_SIZE
from nbquant.cpu._target import WIDTH


def transcode(
    step: RowStep, source: np.ndarray, destination: np.ndarray, rows: int, columns: int
) -> None:
    if rows and columns:
        rows_per_task, pieces = max(TASK_SIZE // columns, 1), -(-columns // TASK_SIZE)
        share = (rows, columns, rows_per_task, TASK_SIZE, pieces)
        stage = bind(_kernel, step, stores_for((destination,)), share, source, destination)
        launch(-(-rows // rows_per_task) * pieces, rows * columns, stage)


def _kernel(task: int, step: Any, stores: Any, share: Any, source: Any, destination: Any) -> None:
    """Task `t` takes piece `t % pieces` of each row in group `t // pieces`."""
    rows, columns, rows_per_task, piece, pieces = share
    group, part = divmod(task, pieces)
    width, positions = _row_geometry(step, columns)
    stop = min((part + 1) * piece, positions)
    for row in range(group * rows_per_task, min((group + 1) * rows_per_task, rows)):
        opened = _open_row(step, source, destination, row, columns)
        at = part * piece
        while at + width <= stop:
            _apply_row(step, stores, opened, at, None)
            at += width
        if at < stop:
            _apply_row(step, stores, opened, at, stop - at)
    finish_stores(stores)


def _row_width(step: RowStep) -> int:
    return WIDTH * step.widest // 16


@traced
def _row_geometry(step: RowStep, columns: Lanes) -> tuple[Lanes, Lanes]:
    return constant(_row_width(step), INT64), step.positions(columns)


@traced
def _open_row(
    step: RowStep, source: Buffer, destination: Buffer, row: Lanes, columns: Lanes
) -> Any:
    return step.open(source, destination, row, columns)


@traced
def _apply_row(step: RowStep, stores: Stores, opened: Any, at: Lanes, count: Lanes | None) -> None:
    with in_sequence(stores):
        step.apply(opened, at, _row_width(step), count)
