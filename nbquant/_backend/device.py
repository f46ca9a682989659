"""What the public functions need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from nbquant._arithmetic.step import Step
from nbquant._base.blocks import Grid, Order, Shape, grid_of
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout

#: A NumPy array, or a device's array with the same `shape`, `strides`, `dtype`, `ndim`, `size`,
#: `flags.c_contiguous`, `flags.writeable`, `transpose`, `reshape` and `view`.
Array: TypeAlias = Any


class Job(NamedTuple):
    """A step and its operands. Every array is dense, in the memory order of the job's grid.

    The last three are named tuples of the step's choosing, which it finds again in its `Site`.
    """

    step: Step
    #: One value for each element.
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...] = ()
    #: Arrays with one value for each block, or None.
    per_block: tuple[Array | None, ...] = ()
    #: Arrays of one value, 64-bit ints, or None. A param of one value may stay on the host.
    uniform: tuple[Array | int | None, ...] = ()
    #: Ints, and arrays that the step gets whole: what a format or a scheme does not compile in.
    operands: tuple[Array | int, ...] = ()


class Bags(NamedTuple):
    """The arguments of `embedding_bag`. The arrays are dense, with one axis."""

    indices: Array
    offsets: Array
    weights: Array | None
    mean: bool


class Recording(Protocol):
    """A graph of a device's work, which the caller replays without us."""

    def is_alive(self) -> bool:
        """Whether it may yet be replayed."""


def not_capturable(what: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"a CUDA graph cannot capture {what}: {remedy}")


class Device(ABC):
    """Where the arrays of one call live, and how its results go back to the caller."""

    #: Equal for devices that can read each other's arrays, and fit for an error message.
    name: Hashable
    #: Whether reading a result is free. Elsewhere it would wait for the device.
    is_host: bool

    @abstractmethod
    def run(self, job: Job, grid: Grid) -> tuple[Array, ...]:
        """Applies the step to each element, and returns a flat array for each of its totals."""

    def reduce(self, job: Job, grid: Grid, finish: Job) -> None:
        """Runs the job, then `finish` with each block's totals as its inputs.

        A device overrides this to keep the totals out of memory.
        """
        self.run(finish._replace(inputs=self.run(job, grid)), grid_of((grid.blocks,)))

    def read_totals(self, job: Job) -> list[Any]:
        """Runs a job that has no blocks, and returns its few totals as Python numbers."""
        totals = self.run(job, grid_of((job.inputs[0].size,)))
        return [self.download(total).item() for total in totals]

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        """Fills `job.per_block` from the job's own input, then runs the job.

        `statistic` reduces each block, and its totals are the inputs of `choose`, whose outputs are
        those arrays. A device overrides this to read the input from memory only once.
        """
        self.reduce(Job(statistic, job.inputs), grid, choose)
        self.run(job, grid)

    def map(self, job: Job) -> None:
        """Runs a job that has no blocks."""
        self.run(job, grid_of((job.inputs[0].size,)))

    @abstractmethod
    def run_items(self, program: ItemProgram, count: int, size: int, *operands: Any) -> int | None:
        """Runs the program on `count` items of about `size` values each, in no fixed order.

        An operand is a dense array, an int or None. Returns the first item that it refused, if any.
        """

    @abstractmethod
    def transcode(
        self, step: RowStep, source: Array, destination: Array, rows: int, columns: int
    ) -> None:
        """Runs the step on each row. The arrays are in C order, and may be empty."""

    @abstractmethod
    def encode(
        self, encoder: OnePass, x: Array, data: Array | None, blocks: int, length: int
    ) -> int | None:
        """Encodes consecutive blocks, or only checks them if `data` is None.

        Returns the number of the first block that is not valid, if there is one.
        """

    @abstractmethod
    def embedding_bag(
        self, layout: Layout, data: Array, bags: Bags, y: Array, length: int, blocks_per_row: int
    ) -> bool:
        """Sums with `layout.accumulate`, in order from 0. A mean multiplies by `1 / count`.

        Returns whether every index and offset was valid. Those that are not are never followed.
        `y` is not empty, and if `data` is, so is every bag.
        """

    @abstractmethod
    def allocate(self, shape: Shape, dtype: np.dtype) -> Array:
        """An uninitialized array in C order."""

    @abstractmethod
    def copy(self, destination: Array, source: Array) -> None:
        """Copies between arrays of one shape and dtype, with any strides."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the array's first element is."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Array:
        """A small host array, on this device."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """An array of this device, on the host."""

    @abstractmethod
    def export(self, array: Array) -> Any:
        """The array as the caller's array type, without a copy."""

    def wait(self) -> None:  # noqa: B027
        """Returns once the device has done all that it was asked to."""

    def graph(self) -> Recording | None:
        """The graph that is capturing this device's work. Until a replay, none of that has run."""
        return None

    def is_replayed(self, array: Array) -> bool:
        """Whether one of our results was made in a graph, so that each replay changes it."""
        return False

    def check_can_draw_seed(self) -> None:
        if self.graph():
            raise not_capturable(
                "stochastic rounding without a seed, as each replay would have the same noise",
                "round outside the graph, or give a seed if that is what you want",
            )

    def overwrite(self, destination: Array, source: Array) -> None:
        """`copy`, into an array of ours that earlier calls have read."""
        self.copy(destination, source)

    def lend(self, array: Array) -> None:  # noqa: B027
        """Readies an array from an earlier call for the next work of the caller's library."""

    def for_tracing(self, array: Array) -> Any:
        """The array as something that `torch.compile` can read, if this device has such a thing."""
        return array

    def empty(self, shape: Shape, dtype: np.dtype, order: Order = None) -> Array:
        if order is None:
            return self.allocate(shape, dtype)
        return from_memory_order(self.allocate(tuple(shape[i] for i in order), dtype), order)

    def clone(self, array: Array) -> Array:
        """A copy in C order."""
        result = self.allocate(array.shape, array.dtype)
        self.copy(result, array)
        return result

    def dense(self, array: Array, order: Order = None) -> Array:
        """`array` if it is dense in that order, else such a copy."""
        if is_dense(array, order):
            return array
        result = self.empty(array.shape, array.dtype, order)
        self.copy(result, array)
        return result

    def fetch(self, array: Array, home: "Device") -> Array:
        """A small array that lives on `home`, on this device."""
        return array if home.name == self.name else self.upload(home.download(array))

    def fetch_once(
        self, arrays: tuple[Array | None, ...], home: "Device", copies: dict[Hashable, Any]
    ) -> tuple[Array | None, ...]:
        """`fetch`, remembered if it can be. The arrays' owner keeps `copies`, by device name."""
        fetched = copies.get(self.name)
        if fetched is None:
            fetched = tuple([None if a is None else self.fetch(a, home) for a in arrays])
            # A replay makes a captured copy, and outdates a copy of the graph's own results.
            if not (self.graph() or any(a is not None and home.is_replayed(a) for a in arrays)):
                # The next use may be on another stream, whose owner knows nothing of this copy.
                self.wait()
                copies[self.name] = fetched
        return fetched


def is_dense(array: Array, order: Order) -> bool:
    return bool((array if order is None else array.transpose(order)).flags.c_contiguous)


def from_memory_order(array: Array, order: Order) -> Array:
    """The inverse of `array.transpose(order)`."""
    if order is None:
        return array
    return array.transpose(tuple(order.index(axis) for axis in range(len(order))))
