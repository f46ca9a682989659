"""Compiles a kernel for the operands that it is called with, once per machine.

A kernel is a plain function `kernel(task, *operands)` that does one share of a job. An operand is
a dense array of any rank (the kernel sees it flat), an int, None, a `Static`, or a tuple of these,
which keeps any names.

Whatever its operands, it is compiled to one C signature and reads them from a frame, so a single
threaded loop can run every kernel, and one build serves both serial and parallel calls.

Numba compiles a kernel's Python, unless it is a `traced_kernel`.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import count
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from nbquant._backend.compiling import compile_once
from nbquant._backend.planner import Slot
from nbquant._lanes import Static, StaticType, current_emitter, element_type, traced
from nbquant._lanes.emitter import emitting
from nbquant._lanes.numba_internals import CFunc, call_dispatcher, make_array
from nbquant._lanes.tracing import from_numba
from nbquant.cpu._numba_cache import DiskCache

Kernel: TypeAlias = Callable[..., None]
#: A kernel's address, then its arrays and ints, or slots for them. Each fills a cell of a frame.
Stage: TypeAlias = list[Any]

#: A cell holds an int, or an array's address, its length and its item size.
CELL_WORDS = 3
WORD = ir.IntType(64)

# Kernels never allocate, so they need no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_INNER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


_TRACED: set[Kernel] = set()


def traced_kernel(kernel: Kernel) -> Kernel:
    """Marks a kernel whose loops are traced too. Without type inference it compiles far sooner."""
    _TRACED.add(kernel)
    return kernel


@functools.cache
def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function that kernels call, for loops that several of them share."""
    return njit(forceinline=True, **_INNER_OPTIONS)(function)


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Like `helper`, for a function that calls `never_inline`."""
    return njit(forceinline=False, **_INNER_OPTIONS)(function)


@traced
def never_inline() -> None:
    """Gives the calling function the registers to itself.

    Inlined, other loops' constants stay in registers throughout and push its sums to memory.
    """
    attributes = current_emitter().builder.function.attributes
    attributes.add("noinline")
    # These loops are vectors already. Unrolling them only lengthens the first call.
    attributes.add("optsize")


class Flat:
    """A tuple operand that is flattened once, for the many calls that share it."""

    def __init__(self, operand: tuple[Any, ...]) -> None:
        self.values: Stage = []
        self.kinds = _flatten(operand, self.values)


def bind(kernel: Kernel, *operands: Any) -> Stage:
    """Prepares `kernel` to run on `operands`, compiling it if need be."""
    stage: Stage = [0]
    stage[0] = _compile(kernel, _flatten(operands, stage)).address
    return stage


def _flatten(operands: tuple[Any, ...], stage: Stage) -> tuple[Any, ...]:
    """Appends the run-time operands to `stage`, and returns what the compiler must know."""
    kinds: list[Any] = [type(operands)]
    for operand in operands:
        kind = type(operand)
        if kind is np.ndarray or (kind is Slot and operand.dtype is not None):
            stage.append(operand)
            kinds.append((np.ndarray, operand.dtype))
        elif kind is int or kind is Slot:
            stage.append(operand)
            kinds.append(int)
        elif kind is Flat:
            stage += operand.values
            kinds.append(operand.kinds)
        elif isinstance(operand, tuple):
            kinds.append(_flatten(operand, stage))
        else:
            kinds.append(operand)
    return tuple(kinds)


def _numba_type(kind: Any) -> Any:
    if kind is None:
        return types.none
    if kind is int:
        return types.int64
    if isinstance(kind, Static):
        return StaticType(kind)
    if not isinstance(kind, tuple):
        raise TypeError(f"a kernel cannot take {kind!r}")
    container, *items = kind
    if container is np.ndarray:
        return types.Array(element_type(items[0]), 1, "C")
    fields = [_numba_type(item) for item in items]
    return types.BaseTuple.from_types(fields, None if container is tuple else container)


def _entry(frame: int, task: int) -> int:
    return _call_kernel(frame, task)  # type: ignore[name-defined]  # noqa: F821


@compile_once
def _compile(kernel: Kernel, kinds: tuple[Any, ...]) -> Any:
    operand_types = _numba_type(kinds)
    name = f"{kernel.__module__}.{kernel.__qualname__} {operand_types}"
    cache = DiskCache(name, (kernel, kinds))
    entry = FunctionType(_entry.__code__, {"_call_kernel": _caller(kernel, operand_types)})
    entry.__module__, entry.__qualname__ = __name__, cache.symbol
    compiled: Any = CFunc(entry, ((types.int64, types.int64), types.int64), {}, _OPTIONS)
    with cache.serving(compiled):
        compiled.compile()
    return compiled


def _caller(kernel: Kernel, operand_types: Any) -> Any:
    """An intrinsic that calls `kernel` on the operands in a frame, and returns where they end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame, task = values
        words = builder.inttoptr(frame, WORD.as_pointer())
        cells = (builder.gep(words, [WORD(word)]) for word in count(0, CELL_WORDS))
        operands = [_read(context, builder, item, cells) for item in operand_types]
        argument_types, arguments = (types.int64, *operand_types), [task, *operands]
        if kernel in _TRACED:
            with emitting(builder, context):
                kernel(*map(functools.partial(from_numba, builder), argument_types, arguments))
        else:
            call_dispatcher(context, builder, helper(kernel), argument_types, arguments)
        return builder.ptrtoint(next(cells), WORD)

    return intrinsic(lambda typing_context, frame, task: (types.int64(frame, task), generate))


def _read(context: Any, builder: Any, numba_type: Any, cells: Iterator[Any]) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        items = [_read(context, builder, item, cells) for item in numba_type]
        return context.make_tuple(builder, numba_type, items)
    if isinstance(numba_type, types.Array):
        cell = next(cells)
        pointer = builder.inttoptr(builder.load(cell), WORD.as_pointer())
        length = builder.load(builder.gep(cell, [WORD(1)]))
        return make_array(context, builder, numba_type, pointer, length)
    return builder.load(next(cells)) if numba_type == types.int64 else context.get_dummy_value()
