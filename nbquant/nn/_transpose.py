"""Transposes batches of matrices in square blocks of registers."""

from typing import Any

import numpy as np

from nbquant._backend.job import Array
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import unsigned
from nbquant._lanes import Buffer, Lanes, concatenate, constant, traced
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import thread_limit
from nbquant.cpu._target import WIDTH
from nbquant.nn._runners import AT_ONCE, Runner


def transpose(
    source: Array, out: Array, shape: Shape, threaded: bool = True, runner: Runner = AT_ONCE
) -> None:
    """Fills a dense `out` with the transposes of a dense `source`, `(count, rows, columns)`."""
    bits, tasks = unsigned(source.dtype), thread_limit()
    stage = bind(_transpose, tasks, shape, source.view(bits), out.view(bits))
    # Below a megabyte or so, a second core spends more on fetching the data than it saves.
    runner.launch(tasks, threaded * source.size * bits.itemsize // 16, stage)


def _transpose(task: int, tasks: int, shape: Any, source: Any, out: Any) -> None:
    count, rows, columns = shape
    side = _side(source)
    down, across = -(-rows // _PATCH), -(-columns // _PATCH)
    patches = count * down * across
    for patch in range(patches * task // tasks, patches * (task + 1) // tasks):
        origin = patch // (down * across) * rows * columns
        top, left = patch // across % down * _PATCH, patch % across * _PATCH
        bottom, right = min(top + _PATCH, rows), min(left + _PATCH, columns)
        if min(rows, columns) < side:
            for row in range(top, bottom):
                for column in range(left, right):
                    _move(
                        source, origin + row * columns + column, out, origin + column * rows + row
                    )
            continue
        for block_left in range(left, right, side):
            for block_top in range(top, bottom, side):
                # A last block overlaps the one before it, and writes some values twice.
                row, column = min(block_top, rows - side), min(block_left, columns - side)
                read, write = origin + row * columns + column, origin + column * rows + row
                _move_block(source, read, columns, out, write, rows)


#: The side of the squares that are finished while their lines are in the cache.
_PATCH = 64


@traced
def _side(source: Buffer) -> Lanes:
    return constant(_block_side(source), np.dtype(np.int64))


def _block_side(source: Buffer) -> int:
    return min(16, 4 * WIDTH // source.dtype.itemsize)


@traced
def _move(source: Buffer, read: Lanes, out: Buffer, write: Lanes) -> None:
    out.store(write, source.load(read))


@traced
def _move_block(
    source: Buffer, read: Lanes, read_pitch: Lanes, out: Buffer, write: Lanes, write_pitch: Lanes
) -> None:
    side = _block_side(source)
    lines = [source.load(read + line * read_pitch, side) for line in range(side)]
    interleaved = [lane // 2 + lane % 2 * side for lane in range(2 * side)]
    # Each perfect shuffle rotates the bits of an element's index by one.
    for _ in range(side.bit_length() - 1):
        pairs = map(concatenate, lines[: side // 2], lines[side // 2 :])
        lines = [both[half] for both in pairs for half in (interleaved[:side], interleaved[side:])]
    for line, lanes in enumerate(lines):
        out.store(write + line * write_pitch, lanes)
