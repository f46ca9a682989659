"""Granularity: which elements share a scale. Every kind becomes one block length per axis."""

from __future__ import annotations

import functools
import math
import reprlib
from typing import Any, NamedTuple, TypeAlias

from nbquant._base import checks

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = int | tuple[int | None, ...] | None
#: An array's axes from the slowest in memory to the fastest. None is C order.
Order: TypeAlias = tuple[int, ...] | None


def checked_shape(shape: Any) -> Shape:
    # NumPy allows 64 axes.
    if not isinstance(shape, tuple | list) or len(shape) > 64:
        raise TypeError(f"shape must be a tuple of up to 64 integers, not {reprlib.repr(shape)}")
    return tuple(checks.integer("each length in shape", n, 0) for n in shape)


class Granularity(NamedTuple):
    """The `axis=` and `block=` of the public API."""

    axis: int | None = None
    block: Block = None

    @classmethod
    def checked(cls, axis: Any, block: Any) -> Granularity:
        if axis is None and block is None:
            return TENSOR
        if axis is not None:
            axis = checks.integer("axis", axis)
        if isinstance(block, tuple | list):
            if axis is not None:
                raise ValueError(f"axis must be None when block has a length per axis, not {axis}")
            block = tuple(None if n is None else checks.integer("block", n, 1) for n in block)
        elif block is not None:
            block = checks.integer("block", block, 1)
        return cls(axis, block)

    def lengths(self, shape: Shape) -> tuple[int | None, ...]:
        """A block's length along each axis of `shape`; None is the whole axis."""
        axis, block = self
        if isinstance(block, tuple):
            if len(block) != len(shape):
                raise ValueError(f"block must have one length per axis of {shape}, not {block}")
            return block
        if axis is None and block is None:
            return (None,) * len(shape)
        axis = -1 if axis is None else axis
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis {axis} does not exist in an array of shape {shape}")
        along, across = (1, None) if block is None else (block, 1)
        return tuple(along if i == axis % len(shape) else across for i in range(len(shape)))


TENSOR = Granularity()


class Axis(NamedTuple):
    length: int
    block: int
    #: How far the block number moves from one block to the next along this axis.
    block_stride: int
    #: How far an element's C-order index moves along this axis; 0 if nobody needs the index.
    index_stride: int


class Grid(NamedTuple):
    """A dense array and its blocks, both numbered in memory order."""

    #: As few axes as can describe them, the fastest last. There is at least one.
    axes: tuple[Axis, ...]
    size: int
    blocks: int
    #: The number of blocks along each of the array's own axes.
    block_shape: Shape
    #: The shape of the public scale.
    scale_shape: Shape


@functools.lru_cache(maxsize=4096)
def grid_of(
    shape: Shape,
    granularity: Granularity = TENSOR,
    order: Order = None,
    indexed: bool = False,
    whole: Shape = (),
) -> Grid:
    """`indexed` keeps what is needed to find each element's index, whatever the memory order.

    If the array is a chunk of a larger one, indices move as they do in the `whole` shape.
    """
    lengths = granularity.lengths(shape)
    counts = tuple(1 if b is None else -(-n // b) for n, b in zip(shape, lengths, strict=True))
    scale_shape = counts
    if granularity.block is None:
        scale_shape = () if granularity.axis is None else (counts[granularity.axis],)

    axes: list[Axis] = []
    blocks = 1
    for i in reversed(order or range(len(shape))):
        if shape[i] > 1:
            block = min(lengths[i] or shape[i], shape[i])
            axis = Axis(shape[i], block, blocks, indexed * math.prod((whole or shape)[i + 1 :]))
            merged = _merged(axis, axes[0]) if axes else None
            axes[:1] = [merged] if merged else [axis, *axes[:1]]
        blocks *= counts[i]
    return Grid(tuple(axes) or (Axis(1, 1, 1, 0),), math.prod(shape), blocks, counts, scale_shape)


def _merged(outer: Axis, inner: Axis) -> Axis | None:
    """One axis that numbers elements and blocks as these two neighbours do, if there is one."""
    if outer.index_stride != inner.length * inner.index_stride:
        return None
    if inner.block == inner.length:
        block = outer.block * inner.length
    elif outer.block == 1 and inner.length % inner.block == 0:
        block = inner.block
    else:
        return None
    return inner._replace(length=outer.length * inner.length, block=block)


def last_index(axes: tuple[Axis, ...]) -> int:
    """The largest C-order index of any element, or 0 if nobody needs indices."""
    return sum((axis.length - 1) * axis.index_stride for axis in axes)
