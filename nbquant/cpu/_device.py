"""The host as a `Device`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._arithmetic.step import Step, Tally, Total, like
from nbquant._backend.device import Device, Job
from nbquant._base.blocks import Grid, Shape
from nbquant._base.dtypes import FLOAT64
from nbquant.cpu._bags import embedding_bag
from nbquant.cpu._caches import aligned_empty, stores_for
from nbquant.cpu._compiler import Stage, bind
from nbquant.cpu._encode import encode
from nbquant.cpu._items import run_items
from nbquant.cpu._launch import launch
from nbquant.cpu._schedule import Schedule, flat_schedule, schedule_of
from nbquant.cpu._sweep import Manner, Short, across_blocks, along_blocks
from nbquant.cpu._target import WIDTH
from nbquant.cpu._transcode import transcode

#: Beyond this many elements a block leaves the cache between two passes, and is better shared out.
_LARGEST_FUSED_SPAN = 1 << 18
_ROWS_AT_ONCE = 4


class CpuDevice(Device):
    """`wrap` turns a NumPy result into the caller's array type."""

    name = "cpu"
    is_host = True

    def __init__(self, wrap: Callable[[np.ndarray], Any] | None = None) -> None:
        self._wrap = wrap

    def run(self, job: Job, grid: Grid) -> tuple[np.ndarray, ...]:
        totals = job.step.totals
        per_block = (job.step.bins if isinstance(job.step, Tally) else 1) if totals else 0
        size = grid.blocks * per_block
        if not grid.size:
            return tuple(np.full(size, total.identity, total.dtype) for total in totals)
        schedule = schedule_of(grid, per_block)
        if schedule.repeats > 1:
            tiled = (
                p if p is None else np.tile(p.ravel("K"), schedule.repeats) for p in job.per_block
            )
            job = job._replace(per_block=like(job.per_block, tiled))
        if not totals:
            launch(schedule.tasks, grid.size, _stage(job, schedule))
            return ()
        copies = (schedule.share.pieces, schedule.repeats)
        partial = tuple([aligned_empty((*copies, size), total.dtype) for total in totals])
        launch(schedule.tasks, grid.size, _stage(job, schedule, partial))
        return tuple(map(_merge, totals, partial))

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        schedule = schedule_of(grid, 1) if grid.size else None
        if schedule is None or schedule.share.pieces > 1 or schedule.repeats > 1:
            return super().reduce(job, grid, finish)
        launch(schedule.tasks, grid.size, *_reducing_stages(job, grid, schedule, finish))

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        schedule = schedule_of(grid, 1, whole_blocks=True) if grid.size else None
        if (
            schedule is None
            or schedule.share.span > _LARGEST_FUSED_SPAN
            or schedule_of(grid, 1).repeats > 1
        ):
            return super().run_dynamic(statistic, choose, job, grid)
        launch(
            schedule.tasks,
            grid.size,
            *_reducing_stages(Job(statistic, job.inputs), grid, schedule, choose),
            # While this stage computes, the next task's input comes in.
            _stage(job, schedule, lookahead=schedule.share.span),
        )

    run_items = staticmethod(run_items)
    transcode = staticmethod(transcode)
    encode = staticmethod(encode)
    embedding_bag = staticmethod(embedding_bag)

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return aligned_empty(shape, dtype)

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        np.copyto(destination, source)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def export(self, array: np.ndarray) -> Any:
        return array if self._wrap is None else self._wrap(array)


HOST = CpuDevice()


def _reducing_stages(job: Job, grid: Grid, schedule: Schedule, finish: Job) -> tuple[Stage, Stage]:
    """Each task reduces its own blocks, and finishes them while their totals are in cache."""
    results = finish.outputs
    # Each total lives, for as long as it is needed, where a result of its size will go.
    totals = tuple(
        results[i].view(total.dtype)
        if i < len(results) and results[i].itemsize == total.dtype.itemsize
        else aligned_empty((grid.blocks,), total.dtype)
        for i, total in enumerate(job.step.totals)
    )
    by_block = flat_schedule(grid.blocks, schedule.share.total_span)
    first = _stage(job, schedule, totals)
    return first, _stage(finish._replace(inputs=totals), by_block)


def _stage(
    job: Job, schedule: Schedule, totals: tuple[np.ndarray, ...] = (), lookahead: int | None = None
) -> Stage:
    """Like `_bind`, but reuses all that does not depend on the job's arrays."""
    step, inputs, outputs, per_block, uniform, whole = job
    operands = inputs + outputs + per_block + uniform + whole + totals
    kinds = [getattr(operand, "dtype", operand is None) for operand in operands]
    key = (step, lookahead, len(inputs), len(outputs), type(per_block), type(uniform), *kinds)
    present = [operand for operand in operands if operand is not None]
    start = schedule.bound.get(key)
    if start is None:
        start = schedule.bound[key] = _bind(job, schedule, totals, lookahead)[: -len(present)]
    return start + present


def _bind(
    job: Job, schedule: Schedule, totals: tuple[np.ndarray, ...], lookahead: int | None
) -> Stage:
    length, block = schedule.row[:2]
    # Folding costs a pure reduction more than its values do, unless it is done by fixed shuffles.
    is_short = block < (WIDTH if job.outputs else 2 * WIDTH)
    fills_vectors = is_short and length >= block * WIDTH and not isinstance(job.step, Tally)
    is_across = block == 1 < length or fills_vectors
    revisits = bool(totals) and (schedule.revisits or isinstance(job.step, Tally))
    manner = Manner(stores_for(job.outputs), schedule.positions, revisits)
    operands = (schedule.geometry, manner, lookahead, job, totals)
    if is_across:
        # Extremes down the columns stay in registers for several rows.
        extremes_only = not job.outputs and all(t.operation != "add" for t in job.step.totals)
        rows = _ROWS_AT_ONCE if block == 1 and revisits and extremes_only else 1
        return bind(across_blocks, Short(block, rows), *operands)
    return bind(along_blocks, *operands)


_UFUNCS = {"min": np.minimum, "max": np.maximum, "add": np.add}


def _merge(total: Total, copies: np.ndarray) -> np.ndarray:
    """Combines the copies that the pieces of a span, and the joined rows, have of a total."""
    if copies.shape[:2] == (1, 1):
        return copies[0, 0]
    merge, precise = _UFUNCS[total.operation].reduce, FLOAT64 if total.dtype.kind == "f" else None
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(merge(merge(copies, 0, precise)), total.dtype)
