"""Plans a call's work once, so that later calls only patch in their addresses and run."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nbquant._arithmetic.hadamard import Hadamard
from nbquant._arithmetic.step import Step, Tally
from nbquant._backend.job import Array, Bags, Job, is_dense, memory_order
from nbquant._base.blocks import Grid, Order, Shape, grid_of
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout

#: It takes a call's values, and its result joins them. The values are the device, None, the
#: operands, and the results of earlier actions.
Action: TypeAlias = Callable[[list[Any]], Any]
#: The actions of a call, and what then picks its results. It keeps no operand, and no state.
Routine: TypeAlias = tuple[tuple[Action, ...], Action]
_DEVICE, _NONE = 0, 1
#: A verdict starts as this, and a kernel lowers it to the number of each item that it refuses.
NO_FAULT = 1 << 62


@dataclass(slots=True, eq=False)
class Slot:
    """Stands for one of a call's values: an int, or else an array that is dense in some order."""

    index: int
    shape: Shape = ()
    dtype: Any = None
    #: If so, it has one axis, whose length in later calls is only near this one.
    is_ragged: bool = False
    #: If so, its value on the host is no array, but the address of one.
    is_address: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, dtype: np.dtype) -> Slot:
        """For kernels alone, as another dtype of the same size."""
        return Slot(self.index, self.shape, dtype, is_address=self.is_address)


class Planner(ABC):
    """Turns work on slots into actions. The arrays of its jobs are slots."""

    def __init__(self, device: Any, first: Array) -> None:
        """A routine serves every device that has this planner, so it must keep neither argument."""
        self._actions: list[Action] = []
        self._values = _NONE + 1
        self._first = first

    def given(self, operand: Any) -> Slot | None:
        """The slot of the next operand."""
        self._values += 1
        if operand is None:
            return None
        index = self._values - 1
        return Slot(index) if type(operand) is int else Slot(index, operand.shape, operand.dtype)

    def act(self, action: Action, shape: Shape = (), dtype: np.dtype | None = None) -> Slot:
        """Adds an action. If kernels are to use its result, that has `shape` and `dtype`."""
        self._actions.append(action)
        self._values += 1
        return Slot(self._values - 1, shape, dtype)

    def routine(self, results: Slot | Sequence[Slot | None] | None) -> Routine:
        if isinstance(results, Sequence):
            return tuple(self._actions), _picker(results)
        return tuple(self._actions), operator.itemgetter(_index(results))

    def later(self, function: Callable[..., Any], *slots: Slot, like: Any = None) -> Slot:
        """Each call runs `function(device, *values)`, whose result may be `like` some array."""
        pick = _picker([Slot(_DEVICE), *slots])
        form = () if like is None else (like.shape, like.dtype)
        return self.act(lambda values: function(*pick(values)), *form)

    def empty(self, shape: Shape, dtype: np.dtype, order: Order = None) -> Slot:
        """Each call allocates it."""
        if order is None:
            return self.act(lambda values: values[_DEVICE].allocate(shape, dtype), shape, dtype)
        return self.act(lambda values: values[_DEVICE].empty(shape, dtype, order), shape, dtype)

    def source(self, first: Slot) -> tuple[Slot, Order]:
        """The first operand, which may have any strides, as a dense array, and its order."""
        assert first.index == _NONE + 1
        order = memory_order(self._first)
        if is_dense(self._first, order):
            return first, order
        return self.later(lambda device, x: device.dense(x, order), first, like=first), order

    def dense(self, array: Slot, order: Order = None) -> Slot:
        """`Device.dense`, for an array that has no gaps."""
        if sum(length > 1 for length in array.shape) < 2:
            return array
        return self.later(lambda device, given: device.dense(given, order), array, like=array)

    @abstractmethod
    def run(self, job: Job, grid: Grid) -> tuple[Slot, ...]:
        """Applies the step to each element, and returns its totals, with blocks in memory order."""

    def map(self, job: Job) -> None:
        """Runs a job that has no blocks."""
        self.run(job, grid_of((job.inputs[0].size,)))

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        """Runs the job, then `finish` with each block's totals as its inputs.

        A device overrides this to keep the totals out of memory.
        """
        self.map(finish._replace(inputs=self.run(job, grid)))

    def read_totals(self, job: Job) -> Slot:
        """Runs a job that has no blocks, and returns a list of its few totals as Python numbers."""
        totals = self.run(job, grid_of((job.inputs[0].size,)))
        return self.later(lambda device, *each: [device.download(t).item() for t in each], *totals)

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        """Fills `job.per_block` from the job's own input, then runs the job.

        `statistic` reduces each block, and its totals are the inputs of `choose`, whose outputs are
        those arrays. A device overrides this to read the input from memory only once.
        """
        self.reduce(Job(statistic, job.inputs), grid, choose)
        self.run(job, grid)

    @abstractmethod
    def run_items(
        self, program: ItemProgram, operands: tuple[Any, ...], count: int, size: int
    ) -> Slot | None:
        """Runs the program on `count` items of about `size` values each, in no fixed order.

        An operand is a dense array, an int or None. Returns the first item that it refused, if any.
        """

    @abstractmethod
    def transcode(
        self, step: RowStep, source: Slot, destination: Slot, rows: int, columns: int
    ) -> None:
        """Runs the step on each row. The arrays are in C order, and may be empty."""

    @abstractmethod
    def encode(
        self, encoder: OnePass, x: Slot, data: Slot | None, blocks: int, length: int
    ) -> Slot | None:
        """Encodes consecutive blocks, or only checks them if `data` is None.

        Returns the number of the first block that is not valid, if there is one.
        """

    @abstractmethod
    def embedding_bag(
        self, layout: Layout, data: Slot, bags: Bags, y: Slot, length: int, blocks_per_row: int
    ) -> Slot:
        """Sums with `layout.accumulate`, in order from 0. A mean multiplies by `1 / count`.

        Returns None unless an index or an offset was not valid. Those are never followed.
        `y` is not empty, and if `data` is, so is every bag.
        """

    @abstractmethod
    def hadamard(self, transform: Hadamard, x: Slot, y: Slot, seed: Slot | None) -> None:
        """Transforms consecutive blocks. The arrays are not empty, and may be the same."""


def totals_shape(step: Step, grid: Grid) -> Shape:
    """Where the memory order is C's, it spares a view."""
    return (*grid.scale_shape, step.bins) if isinstance(step, Tally) else grid.scale_shape


def _index(slot: Slot | None) -> int:
    return _NONE if slot is None else slot.index


def _picker(slots: Sequence[Slot | None]) -> Action:
    """Gives a tuple of those values."""
    indices = [_index(slot) for slot in slots]
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda values: tuple([values[index] for index in indices])
