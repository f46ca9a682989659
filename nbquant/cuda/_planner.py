"""Chooses the kernels for the work of a call on a GPU. Its actions only queue them."""

import math
from typing import Any

import numpy as np

from nbquant._arithmetic.hadamard import Hadamard
from nbquant._arithmetic.statistics import Merge
from nbquant._arithmetic.step import Site, Step, Tally
from nbquant._backend.job import Bags, Job
from nbquant._backend.planner import NO_FAULT, Planner, Slot, totals_shape
from nbquant._base.blocks import Granularity, Grid, Shape, grid_of
from nbquant._base.dtypes import INT64
from nbquant._lanes import Lanes, constant, static
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout
from nbquant.cuda import _codec, _launches
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._compiler import Program
from nbquant.cuda._driver import Message
from nbquant.cuda._emitter import VECTOR_BYTES
from nbquant.cuda._launches import Launch, Placements
from nbquant.cuda._operands import flatten

#: A CTA that holds more would leave its multiprocessor with too few others.
_MOST_HELD_BYTES = 100 << 10
_COLUMNS = Granularity(axis=1)


@static
class _Fill(Step):
    value: float
    dtype: np.dtype

    def apply(self, site: Site) -> tuple[Lanes]:
        return (constant(self.value, self.dtype),)


@static
class _Keep(Step):
    def apply(self, site: Site, *values: Lanes) -> tuple[Lanes, ...]:
        return values


class CudaPlanner(Planner):
    """Its routines are for one GPU, and for one `placement` of each operand."""

    def __init__(self, device: Any, first: DeviceArray) -> None:
        super().__init__(device, first)
        self._gpu = device.gpu
        #: By the index of each operand. What a routine allocates is aligned.
        self._misalignments: dict[int, int] = {}
        self._on_host: set[int] = set()

    def given(self, operand: Any) -> Slot | None:
        slot = super().given(operand)
        if slot and type(operand) is DeviceArray:
            self._misalignments[slot.index] = operand.address % VECTOR_BYTES
        elif slot and type(operand) is np.ndarray:
            self._on_host.add(slot.index)
        return slot

    def run(self, job: Job, grid: Grid) -> tuple[Slot, ...]:
        step, shape = job.step, totals_shape(job.step, grid)
        if isinstance(step, Tally):
            counts = self.empty(shape, INT64)
            self.later(_clear, counts)
            if grid.size:
                self.launch(_launches.tally(step, grid, self._placed(job)), job, counts)
            return (counts,)
        if not grid.size:
            return tuple(self._full(shape, t.identity, t.dtype) for t in step.totals)
        if not step.totals:
            self.launch(_launches.mapping(grid, self._placed(job), len(job.inputs)), job)
            return ()
        results = tuple(self.empty(shape, total.dtype) for total in step.totals)
        self.reduce(job, grid, Job(_Keep(), (), results))
        return results

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        if not grid.size:
            return super().reduce(job, grid, finish)
        launch, pieces = _launches.reduction(job.step, grid, self._placed(job), len(job.inputs))
        if pieces == 1:
            return self.launch(launch, job, finish)
        merge, shape = Merge(job.step.totals), (pieces, grid.blocks)
        partial = self._scratch(shape, [total.dtype for total in merge.totals])
        self.launch(launch, job, Job(_Keep(), (), partial))
        self.reduce(Job(merge, partial), grid_of(shape, _COLUMNS), finish)

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        if grid.size:
            launch = _launches.dynamic(statistic, grid, self._placed(job))
            if launch.shared_bytes <= min(self._gpu.shared_bytes, _MOST_HELD_BYTES):
                return self.launch(launch, choose._replace(outputs=()), job)
        return super().run_dynamic(statistic, choose, job, grid)

    def read_totals(self, job: Job) -> Slot:
        dtypes, mailbox = [total.dtype for total in job.step.totals], self.later(_open_mailbox)
        outputs = tuple(self._part(mailbox, 8 * i, (1,), dtype) for i, dtype in enumerate(dtypes))
        self.reduce(job, grid_of((job.inputs[0].size,)), Job(_Keep(), (), outputs))
        return self.later(lambda device, box: _read_mailbox(device, box, dtypes), mailbox)

    def run_items(
        self, program: ItemProgram, operands: tuple[Any, ...], count: int, size: int
    ) -> Slot | None:
        if count and program.can_refuse:
            return self._first_fault(_launches.items(program, count), operands)
        if count:
            self.launch(_launches.items(program, count), operands, None)
        return None

    def transcode(
        self, step: RowStep, source: Slot, destination: Slot, rows: int, columns: int
    ) -> None:
        if rows and columns:
            width = _codec.row_width(step, source.dtype, destination.dtype)
            self.launch(_launches.transcode(step, rows, columns, width), source, destination)

    def encode(
        self, encoder: OnePass, x: Slot, data: Slot | None, blocks: int, length: int
    ) -> Slot | None:
        if not blocks:
            return None
        return self._first_fault(_launches.encode(encoder, blocks, length), x, data)

    def embedding_bag(
        self, layout: Layout, data: Slot, bags: Bags, y: Slot, length: int, blocks_per_row: int
    ) -> Slot:
        launch = _launches.embedding_bag(layout, bags.offsets.size, length, blocks_per_row)
        index_count = self.later(lambda _, indices: indices.size, bags.indices)
        return self._first_fault(launch, data.shape[0], index_count, data, bags, y)

    def hadamard(self, transform: Hadamard, x: Slot, y: Slot, seed: Slot | None) -> None:
        wide = not any(self._misalignments.get(array.index) for array in (x, y))
        room = min(self._gpu.shared_bytes, _MOST_HELD_BYTES)
        self.launch(_launches.hadamard(transform, x.size, x.dtype, wide, room), x, y, seed)

    def launch(self, launch: Launch, *operands: Any) -> None:
        """`operands` follow the launch's own."""
        words: list[Any] = []
        fixed, varying = flatten(launch.operands, words), flatten(operands, words, self._on_host)
        function = self._gpu.function(Program(launch.kernel, fixed, launch.integer, varying))
        message = Message(function, launch.ctas, launch.shared_bytes, words, self._on_host)
        self.act(lambda values: values[0].launch(message, values))

    def _placed(self, job: Job) -> Placements:
        arrays = job.inputs + job.outputs
        return tuple((self._misalignments.get(a.index, 0), a.dtype.itemsize) for a in arrays)

    def _first_fault(self, launch: Launch, *operands: Any) -> Slot:
        """Runs a kernel whose last operand is a verdict."""
        verdict = self.later(_open_mailbox, like=_VERDICT)
        self.launch(launch, *operands, verdict)
        return self.later(_read_verdict, verdict)

    def _scratch(self, shape: Shape, dtypes: list[np.dtype]) -> tuple[Slot, ...]:
        """Arrays that share one allocation, since each takes as long as a launch."""
        words = math.prod(shape) + 1 & -2
        whole = self.empty((len(dtypes), words), INT64)
        return tuple(self._part(whole, 8 * words * i, shape, each) for i, each in enumerate(dtypes))

    def _part(self, whole: Slot, offset: int, shape: Shape, dtype: np.dtype) -> Slot:
        def cut(values: list[DeviceArray]) -> DeviceArray:
            array = values[whole.index]
            return DeviceArray(array.memory, array.address + offset, shape, dtype)

        part = self.act(cut, shape, dtype)
        self._misalignments[part.index] = offset % VECTOR_BYTES
        return part

    def _full(self, shape: Shape, value: float, dtype: np.dtype) -> Slot:
        result = self.empty(shape, dtype)
        self.run(Job(_Fill(value, dtype), (), (result,)), grid_of((result.size,)))
        return result


_VERDICT = np.array([NO_FAULT])


def _clear(device: Any, array: DeviceArray) -> None:
    device.gpu.clear(array.address, array.size * array.dtype.itemsize, device.stream())


def _open_mailbox(device: Any) -> DeviceArray:
    """A few words of the host's memory that a kernel can write. The first is a fresh verdict."""
    device.gpu.check_can_wait(device.stream())
    words = device.gpu.borrow_mailbox()
    words[0] = NO_FAULT
    return DeviceArray(Memory(words, device), words.ctypes.data, words.shape, words.dtype)


def _read_mailbox(device: Any, mailbox: DeviceArray, dtypes: list[np.dtype]) -> list[Any]:
    """After an interrupt a kernel may yet write to it, and it is not given back."""
    device.wait()
    words = mailbox.memory.owner
    numbers = [words[i:].view(dtype).item(0) for i, dtype in enumerate(dtypes)]
    device.gpu.return_mailbox(words)
    return numbers


def _read_verdict(device: Any, mailbox: DeviceArray) -> int | None:
    (verdict,) = _read_mailbox(device, mailbox, [INT64])
    return None if verdict == NO_FAULT else verdict
