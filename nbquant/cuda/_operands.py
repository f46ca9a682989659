"""How operands reach a kernel.

An operand is an array, an int, a `Static`, a bool, None, or a tuple of these, and arrives as
a `Buffer`, as `Lanes`, or as itself. Arrays and ints travel as one 64-bit word each, so a launch
has no array descriptors to build. The rest is a *kind*, which is compiled into the kernel.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from nbquant._backend.planner import Slot
from nbquant._base.dtypes import COMPUTE_DTYPE, signed, unsigned
from nbquant._lanes import Buffer, Lanes
from nbquant.cuda._target import global_memory


class _Immediate(Buffer):
    """A host array of one value, which travels in place of an address."""

    def __init__(self, value: Lanes) -> None:
        super().__init__(None, value.dtype, None)
        self._value = value

    def load(self, index: Lanes | int, width: int = 1, count: Lanes | None = None) -> Lanes:
        return self._value.broadcast(width)


def flatten(
    operands: tuple[Any, ...], words: list[int | Slot], on_host: Collection[int] = ()
) -> tuple[Any, ...]:
    """Returns the operands' kind, and appends their words. Some slots' arrays are `on_host`."""
    kinds: list[Any] = [type(operands)]
    for operand in operands:
        if isinstance(operand, tuple):
            kinds.append(flatten(operand, words, on_host))
        elif type(operand) is Slot and operand.dtype is not None:
            words.append(operand)
            kinds.append((_Immediate, operand.dtype) if operand.index in on_host else operand.dtype)
        elif type(operand) in (int, Slot):
            words.append(operand)
            kinds.append(int)
        else:
            kinds.append(operand)
    return tuple(kinds)


def rebuild(kind: Any, words: Iterator[Lanes], integer: np.dtype) -> Any:
    """The inverse of `flatten`, inside the kernel. Ints get the dtype `integer`."""
    if kind is int:
        return next(words).to(integer)
    if isinstance(kind, np.dtype):
        is_number = kind in COMPUTE_DTYPE or kind.kind in "biu"
        return global_memory(next(words), kind if is_number else unsigned(kind))
    if not isinstance(kind, tuple):
        return kind
    container, *items = kind
    if container is _Immediate:
        return _Immediate(next(words).to(signed(items[0])).view(items[0]))
    items = [rebuild(item, words, integer) for item in items]
    return tuple(items) if container is tuple else container(*items)


def count_words(kind: Any) -> int:
    if isinstance(kind, tuple):
        return sum(map(count_words, kind[1:]))
    return kind is int or isinstance(kind, np.dtype)
