"""Chooses the traversals and the tasks for the work of a call on the host."""

import math

import numpy as np

from nbquant._arithmetic.statistics import Merge
from nbquant._arithmetic.step import Step, Tally, Total, like
from nbquant._backend.job import Job
from nbquant._backend.planner import Planner, Slot, totals_shape
from nbquant._base.blocks import Grid, Order, Shape, grid_of
from nbquant._base.dtypes import FLOAT64
from nbquant.cpu._bags import embedding_bag
from nbquant.cpu._caches import ALIGNED_BYTES, stores_for
from nbquant.cpu._compiler import Stage, bind
from nbquant.cpu._encode import encode
from nbquant.cpu._hadamard import hadamard
from nbquant.cpu._items import run_items
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._schedule import Schedule, flat_schedule, schedule_of
from nbquant.cpu._sweep import Manner, Short, across_blocks, along_blocks
from nbquant.cpu._target import STRIDE, WIDTH
from nbquant.cpu._transcode import transcode

#: Beyond this many elements a block leaves the cache between two passes, and is better shared out.
_LARGEST_FUSED_SPAN = 1 << 18
_ROWS_AT_ONCE = 4


class CpuPlanner(Planner):
    def empty(self, shape: Shape, dtype: np.dtype, order: Order = None) -> Slot:
        if order is not None or math.prod(shape) * dtype.itemsize >= ALIGNED_BYTES:
            return super().empty(shape, dtype, order)
        # Aligning so small an array would take longer than JAX does to copy it.
        allocate = np.empty
        return self.act(lambda _: allocate(shape, dtype), shape, dtype)

    def run(self, job: Job, grid: Grid) -> tuple[Slot, ...]:
        totals = job.step.totals
        per_block = (job.step.bins if isinstance(job.step, Tally) else 1) if totals else 0
        shape = totals_shape(job.step, grid)
        if not grid.size:
            return tuple(self._identities(total, shape) for total in totals)
        schedule = schedule_of(grid, per_block)
        if schedule.repeats > 1:
            tiled = (param and self._tiled(param, schedule.repeats) for param in job.per_block)
            job = job._replace(per_block=like(job.per_block, tiled))
        copies = (schedule.share.pieces, schedule.repeats)
        room = shape if copies == (1, 1) else (*copies, *shape)
        partial = tuple(self.empty(room, total.dtype) for total in totals)
        plan_launch(self, schedule.tasks, grid.size, _stage(job, schedule, partial))
        if copies == (1, 1):
            return partial
        # A kernel starts sooner than NumPy, but floats must be added in float64.
        if not shape and all(total.dtype.kind != "f" for total in totals):
            return self.run(Job(Merge(totals), partial), grid_of(copies))
        return tuple(map(self._merged, totals, partial))

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        schedule = schedule_of(grid, 1) if grid.size else None
        if schedule is None or schedule.share.pieces > 1 or schedule.repeats > 1:
            return super().reduce(job, grid, finish)
        plan_launch(self, schedule.tasks, grid.size, *self._reducing(job, grid, schedule, finish))

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        schedule = schedule_of(grid, 1, whole_blocks=True) if grid.size else None
        if (
            schedule is None
            or schedule.share.span > _LARGEST_FUSED_SPAN
            or schedule_of(grid, 1).repeats > 1
        ):
            return super().run_dynamic(statistic, choose, job, grid)
        measuring = self._reducing(Job(statistic, job.inputs), grid, schedule, choose)
        # While this stage computes, the next task's input comes in.
        applying = _stage(job, schedule, lookahead=schedule.share.span)
        plan_launch(self, schedule.tasks, grid.size, *measuring, applying)

    run_items = run_items
    transcode = transcode
    encode = encode
    embedding_bag = embedding_bag
    hadamard = hadamard

    def _reducing(self, job: Job, grid: Grid, schedule: Schedule, finish: Job) -> list[Stage]:
        """Each task reduces its own blocks, and finishes them while their totals are in cache."""
        results = finish.outputs
        # Each total lives, for as long as it is needed, where a result of its size will go.
        totals = tuple(
            results[i].view(total.dtype)
            if i < len(results) and results[i].dtype.itemsize == total.dtype.itemsize
            else self.empty((grid.blocks,), total.dtype)
            for i, total in enumerate(job.step.totals)
        )
        by_block = flat_schedule(grid.blocks, schedule.share.total_span)
        return [_stage(job, schedule, totals), _stage(finish._replace(inputs=totals), by_block)]

    def _identities(self, total: Total, shape: Shape) -> Slot:
        return self.act(lambda _: np.full(shape, total.identity, total.dtype), shape, total.dtype)

    def _tiled(self, param: Slot, repeats: int) -> Slot:
        def tile(values: list[np.ndarray]) -> np.ndarray:
            return np.tile(values[param.index].ravel("K"), repeats)

        return self.act(tile, (param.size * repeats,), param.dtype)

    def _merged(self, total: Total, copies: Slot) -> Slot:
        shape = copies.shape[2:]
        return self.act(lambda values: _merge(total, values[copies.index]), shape, total.dtype)


def _stage(
    job: Job, schedule: Schedule, totals: tuple[Slot, ...] = (), lookahead: int | None = None
) -> Stage:
    length, block = schedule.row[:2]
    # Folding costs a pure reduction more than its values do, unless it is done by fixed shuffles.
    is_short = block < (WIDTH if job.outputs else 2 * WIDTH)
    fills_vectors = is_short and length >= block * WIDTH and not isinstance(job.step, Tally)
    is_across = block == 1 < length or fills_vectors
    revisits = bool(totals) and (schedule.revisits or isinstance(job.step, Tally))
    widths = () if is_across else _widths(job.step, block)
    manner = Manner(stores_for(job.outputs), schedule.positions, revisits, widths)
    operands = (schedule.geometry, manner, lookahead, job, totals)
    if is_across:
        # Extremes down the columns stay in registers for several rows.
        extremes_only = not job.outputs and all(t.operation != "add" for t in job.step.totals)
        rows = _ROWS_AT_ONCE if block == 1 and revisits and extremes_only else 1
        return bind(across_blocks, Short(block, rows), *operands)
    return bind(along_blocks, *operands)


def _widths(step: Step, block: int) -> tuple[int, ...]:
    if isinstance(step, Tally):
        # A load may have to wait for the addresses of all earlier stores, so many go at once.
        return (STRIDE if step.is_brief else WIDTH,)
    return (STRIDE if block >= STRIDE else STRIDE // 2, WIDTH)


_UFUNCS = {"min": np.minimum, "max": np.maximum, "add": np.add}


def _merge(total: Total, copies: np.ndarray) -> np.ndarray:
    """Combines the copies that the pieces of a span, and the joined rows, have of a total."""
    merge = _UFUNCS[total.operation].reduce
    dtype = FLOAT64 if total.dtype.kind == "f" else total.dtype
    with np.errstate(over="ignore", invalid="ignore"):
        # The pieces go first, since NumPy is slow along short rows.
        flat = merge(merge(copies.reshape(*copies.shape[:2], -1), 0, dtype), 0, dtype)
        return np.asarray(flat, total.dtype).reshape(copies.shape[2:])
