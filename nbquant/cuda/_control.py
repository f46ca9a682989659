"""Loops, branches and variables for traced kernels.

A traced body runs once, while the kernel compiles. A value that a loop or a branch changes must
live in a `Variable`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from numba.core import cgutils

from nbquant._dtypes import INT64
from nbquant._lanes import Lanes, constant, current_emitter, minimum
from nbquant.cuda._target import THREADS, cta_count, cta_index, thread_index


class Variable:
    def __init__(self, initial: Lanes) -> None:
        self._dtype, self._width = initial.dtype, initial.width
        self._slot = cgutils.alloca_once(current_emitter().builder, initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(current_emitter().builder.load(self._slot), self._dtype)

    def set(self, lanes: Lanes) -> None:
        current_emitter().builder.store(lanes.broadcast(self._width).value, self._slot)


def when(condition: Lanes) -> AbstractContextManager[Any]:
    """`with when(condition):` is the kernel's `if`."""
    return current_emitter().builder.if_then(condition.value)


def either(condition: Lanes) -> AbstractContextManager[Any]:
    """Gives two context managers: one for the `if`, one for the `else`."""
    return current_emitter().builder.if_else(condition.value)


def loop(start: Lanes, stop: Lanes | int, step: Lanes | int | None = 1) -> Iterator[Lanes]:
    """`for i in loop(...)` is the kernel's `range`. With `step=None`, `i` doubles each time."""
    builder = current_emitter().builder
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    counter = Variable(start)
    builder.branch(test)
    builder.position_at_end(test)
    index = counter.get()
    builder.cbranch((index < stop).value, body, done)
    builder.position_at_end(body)
    yield index
    counter.set(index + (index if step is None else step))
    back = builder.branch(test)
    builder.position_at_end(done)
    _forbid_unrolling(back)


def loop_ahead(
    start: Lanes, stop: Lanes, prepare: Callable[[Lanes], Lanes], distance: int
) -> Iterator[tuple[Lanes, Lanes]]:
    """Loops over `i` and `prepare(i)`, which runs `distance` turns early and may be repeated."""
    with when(start < stop):
        queue = [Variable(prepare(minimum(start + turn, stop - 1))) for turn in range(distance)]
        for i in loop(start, stop):
            first, *rest = (slot.get() for slot in queue)
            rest.append(prepare(minimum(i + distance, stop - 1)))
            for slot, value in zip(queue, rest, strict=True):
                slot.set(value)
            yield i, first


def _forbid_unrolling(back_edge: Any) -> None:
    """Most loops here turn a few times, and unrolling one costs a 64-bit division to count them."""
    module = back_edge.module
    loop_id = module.add_metadata([f"loop {len(module.metadata)}"])
    loop_id.operands = (loop_id, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", loop_id)


def each_thread(count: Lanes) -> Iterator[Lanes]:
    """Shares `range(count)` out among all the threads: a grid-stride loop."""
    threads = constant(THREADS, INT64)
    first = cta_index().to(INT64) * threads + thread_index().to(INT64)
    return loop(first, count, cta_count().to(INT64) * threads)
