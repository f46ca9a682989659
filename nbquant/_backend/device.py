"""What the public functions need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np

from nbquant._arithmetic.step import Step
from nbquant._backend.job import Array, Bags, Job, from_memory_order, is_dense
from nbquant._backend.planner import Planner, Routine, Slot
from nbquant._base.blocks import Grid, Order, Shape
from nbquant._lanes.items import ItemProgram
from nbquant._layouts.bits import RowStep
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout

#: With this many routines, all are forgotten: those that are in use are soon prepared again.
MOST_ROUTINES = 4096
#: A routine never changes, so threads that race to prepare one may each store theirs.
ROUTINES: dict[Hashable, Routine] = {}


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

    planner: ClassVar[type[Planner]]
    #: A first operand that says nothing.
    _no_array: Array = np.empty(0)

    def perform(
        self, prepare: Callable[..., Any], settings: tuple[Hashable, ...], *operands: Any
    ) -> Any:
        """Does the work that `prepare(planner, *settings, *slots)` plans, and returns its results.

        `prepare` gets a `Slot` for each operand that is not None, and returns a slot, None, or a
        tuple of these. It is called once for each shape, strides and dtype of the first operand, so
        `settings` must decide the shapes and dtypes of the others, and which of them are None.
        """
        first = operands[0]
        form = first.strides if self.is_host else self._placement(operands)
        key = (prepare, settings, first.shape, first.dtype, form)
        actions, results = ROUTINES.get(key) or self._prepare(key, prepare, settings, operands)
        values = [self, None, *operands]
        for action in actions:
            values.append(action(values))
        return results(values)

    def _placement(self, operands: tuple[Any, ...]) -> Hashable:
        """Off the host: the first operand's strides, and whatever else decides the kernels."""
        raise NotImplementedError

    def _prepare(
        self, key: Hashable, prepare: Callable[..., Any], settings: Any, operands: Any
    ) -> Routine:
        planner = self.planner(self, operands[0])
        routine = planner.routine(prepare(planner, *settings, *map(planner.given, operands)))
        if len(ROUTINES) >= MOST_ROUTINES:
            ROUTINES.clear()
        ROUTINES[key] = routine
        return routine

    # Each of these performs the `Planner`'s method of its name. They work out their own settings,
    # which can take a few microseconds.

    def run(self, job: Job, grid: Grid) -> tuple[Array, ...]:
        return self._perform_one("run", (job,), grid)

    def run_dynamic(self, statistic: Step, choose: Job, job: Job, grid: Grid) -> None:
        self._perform_one("run_dynamic", (statistic, choose, job), grid)

    def map(self, job: Job) -> None:
        self._perform_one("map", (job,))

    def read_totals(self, job: Job) -> list[Any]:
        return self._perform_one("read_totals", (job,))

    def run_items(self, program: ItemProgram, count: int, size: int, *operands: Any) -> int | None:
        return self._perform_one("run_items", (program, operands), count, size)

    def transcode(
        self, step: RowStep, source: Array, destination: Array, rows: int, columns: int
    ) -> None:
        self._perform_one("transcode", (step, source, destination), rows, columns)

    def encode(
        self, encoder: OnePass, x: Array, data: Array | None, blocks: int, length: int
    ) -> int | None:
        return self._perform_one("encode", (encoder, x, data), blocks, length)

    def embedding_bag(
        self, layout: Layout, data: Array, bags: Bags, y: Array, length: int, blocks_per_row: int
    ) -> int | None:
        indices, offsets, weights, mean = bags
        dtypes = indices.dtype, offsets.dtype, None if weights is None else weights.dtype
        # Each batch has another number of indices, so a routine serves all up to twice as many.
        form = y.shape, dtypes, indices.size.bit_length()
        settings = (layout, mean, length, blocks_per_row, form)
        return self.perform(_plan_bags, settings, data, y, indices, offsets, weights)

    def _perform_one(self, method: str, arguments: tuple[Any, ...], *sizes: Hashable) -> Any:
        operands = [self._no_array]
        return self.perform(_call, (method, _outline(arguments, operands), sizes), *operands)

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

    def for_tracing(self, arrays: tuple[Array | None, ...]) -> tuple[Any, ...]:
        """The arrays as things that `torch.compile` can read, if this device has such."""
        return tuple(arrays)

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


def _plan_bags(
    planner: Planner, layout: Layout, mean: bool, length: int, per_row: int, _: Any, *slots: Any
) -> Slot:
    data, y, indices, offsets, weights = slots
    indices, weights = (slot and replace(slot, is_ragged=True) for slot in (indices, weights))
    bags = Bags(indices, offsets, weights, mean)
    return planner.embedding_bag(layout, data, bags, y, length, per_row)


def _outline(items: tuple[Any, ...], operands: list[Any]) -> tuple[Any, ...]:
    """Moves the arrays and ints of nested tuples to `operands`, and describes the whole."""
    outline: list[Any] = [type(items)]
    for item in items:
        if isinstance(item, tuple):
            item = _outline(item, operands)
        elif type(item) is int:
            operands.append(item)
            item = (Slot,)
        elif hasattr(item, "strides"):
            operands.append(item)
            item = (Slot, item.shape, item.dtype)
        outline.append(item)
    return tuple(outline)


def _filled(outline: Any, slots: Iterator[Slot]) -> Any:
    if not isinstance(outline, tuple):
        return outline
    kind, *items = outline
    return next(slots) if kind is Slot else tuple.__new__(kind, [_filled(i, slots) for i in items])


def _call(planner: Planner, method: str, outline: Any, sizes: Any, _: Slot, *slots: Slot) -> Any:
    return getattr(planner, method)(*_filled(outline, iter(slots)), *sizes)
