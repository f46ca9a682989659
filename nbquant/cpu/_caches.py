"""Hints to the memory system. None of them changes a result."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from llvmlite import ir

from nbquant._backend.planner import Slot
from nbquant._lanes import Buffer, Lanes, Static, current_emitter, scratch, static
from nbquant.cpu._emitter import CpuEmitter, prefetch_line
from nbquant.cpu._target import CACHE_LINE, TARGET

#: An output this large would only flush the caches, so it is written around them. That also saves
#: reading each line before it is overwritten.
_STREAMED_BYTES = 48 << 20
#: A smaller array is not worth the time that aligning it takes.
ALIGNED_BYTES = 64 << 10


@static
class Stores(Static):
    streaming: bool


_CACHED, _STREAMING = Stores(False), Stores(True)


def stores_for(outputs: tuple[Slot, ...]) -> Stores:
    is_huge = outputs and outputs[0].size * outputs[0].dtype.itemsize >= _STREAMED_BYTES
    return _STREAMING if is_huge and TARGET.streams else _CACHED


@contextmanager
def in_sequence(stores: Stores = _CACHED) -> Iterator[None]:
    """The vectors that are accessed inside move forward through memory, which is asked for early.

    A task that streams its stores must end with `finish_stores`.
    """
    emitter = cast(CpuEmitter, current_emitter())
    emitter.looks_ahead, emitter.streaming = True, stores.streaming
    yield
    emitter.looks_ahead = emitter.streaming = False


def finish_stores(stores: Stores) -> None:
    if stores.streaming:
        current_emitter().builder.fence("seq_cst")


def prefetch(buffer: Buffer, index: Lanes | int, level: int = 1) -> None:
    """Asks that `level` of cache for the line of `buffer[index]`, which need not exist."""
    prefetch_line(current_emitter(), buffer.address(index), level=level)


def through_memory(vector: Lanes) -> Iterator[Lanes]:
    """The lanes one by one, by way of the stack, which is faster than extracting them."""
    spilled = scratch(vector.dtype, vector.width)
    spilled.store(0, vector)
    # Unless the memory may have changed, the optimizer turns the loads back into extractions.
    opaque = ir.FunctionType(ir.VoidType(), [spilled.pointer.type])
    current_emitter().builder.asm(opaque, "", "r,~{memory}", [spilled.pointer], True)
    return (spilled.load(lane) for lane in range(vector.width))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, smallest: int = ALIGNED_BYTES) -> Any:
    """Like `np.empty`, but from `smallest` bytes up on a cache line, so no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size < smallest:
        return np.empty(shape, dtype)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than `.ctypes`
    return np.ndarray(shape, dtype, memory, -address % CACHE_LINE)
