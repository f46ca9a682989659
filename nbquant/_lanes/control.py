"""Loops, branches and variables for traced kernels.

A traced body runs once, while the kernel compiles. A value that a loop or a branch changes must
live in a `Variable`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from nbquant._base.dtypes import INT64
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.numba_internals import alloca_once
from nbquant._lanes.values import Lanes, constant


class Variable:
    def __init__(self, initial: Lanes) -> None:
        self._dtype, self._width = initial.dtype, initial.width
        self._slot = alloca_once(current_emitter().builder, initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(current_emitter().builder.load(self._slot), self._dtype)

    def set(self, value: Lanes | float) -> None:
        lanes = value if isinstance(value, Lanes) else constant(value, self._dtype)
        current_emitter().builder.store(lanes.broadcast(self._width).value, self._slot)


def _scalar(condition: Lanes) -> Any:
    if condition.width > 1:
        raise TypeError("the lanes cannot branch apart: use where(), or fold the condition")
    return condition.value


def when(condition: Lanes) -> AbstractContextManager[Any]:
    """`with when(condition):` is the kernel's `if`."""
    return current_emitter().builder.if_then(_scalar(condition))


def either(condition: Lanes) -> AbstractContextManager[Any]:
    """Gives two context managers: one for the `if`, one for the `else`."""
    return current_emitter().builder.if_else(_scalar(condition))


def loop_while(condition: Callable[[], Lanes]) -> Iterator[None]:
    """`for _ in loop_while(...)` is the kernel's `while`."""
    emitter = current_emitter()
    builder = emitter.builder
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(_scalar(condition()), body, done)
    builder.position_at_end(body)
    yield
    back_edge = builder.branch(test)
    builder.position_at_end(done)
    if not emitter.unrolls:
        module = builder.module
        loop_id = module.add_metadata([f"loop {len(module.metadata)}"])
        loop_id.operands = (loop_id, module.add_metadata(["llvm.loop.unroll.disable"]))
        back_edge.set_metadata("llvm.loop", loop_id)


def loop(start: Lanes | int, stop: Lanes | int, step: Lanes | int | None = 1) -> Iterator[Lanes]:
    """`for i in loop(...)` is the kernel's `range`. With `step=None`, `i` doubles each time."""
    counter = Variable(start if isinstance(start, Lanes) else constant(start, INT64))
    for _ in loop_while(lambda: counter.get() < stop):
        index = counter.get()
        yield index
        counter.set(_advanced(index, index if step is None else step))


def pieces(start: Lanes, stop: Lanes, width: int) -> Iterator[tuple[Lanes, Lanes | None]]:
    """Cuts a range into whole pieces, which have no count, and then any shorter one, which has.

    The body is traced once for each.
    """
    at = Variable(start)
    for _ in loop_while(lambda: _advanced(at.get(), width) <= stop):
        yield at.get(), None
        at.set(_advanced(at.get(), width))
    with when(at.get() < stop):
        yield at.get(), stop - at.get()


def narrowing_pieces(
    start: Lanes, stop: Lanes, widths: Sequence[int]
) -> Iterator[tuple[Lanes, int, Lanes | None]]:
    """Like `pieces`, with as many of each width as fit, the widest first. It also gives that."""
    at = Variable(start)
    for width in widths[:-1]:
        for _ in loop_while(lambda: _advanced(at.get(), width) <= stop):  # noqa: B023
            yield at.get(), width, None
            at.set(_advanced(at.get(), width))
    for first, count in pieces(at.get(), stop, widths[-1]):
        yield first, widths[-1], count


def _advanced(index: Lanes, step: Lanes | int) -> Lanes:
    following = index + step
    if current_emitter().unrolls:
        # LLVM can only count the turns of a loop whose counter does not wrap.
        following.value.flags.append("nsw")
    return following
