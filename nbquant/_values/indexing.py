"""What indexing or transposing an array does to its blocks, and so to its scales."""

import reprlib
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from nbquant._base import checks
from nbquant._base.blocks import TENSOR, Granularity, Shape
from nbquant._base.dtypes import BOOL, INT64, UINT8
from nbquant._base.typing import Operand
from nbquant._interop.arrays import take

_IndexItem: TypeAlias = SupportsIndex | slice | EllipsisType | Operand | None
Index: TypeAlias = _IndexItem | tuple[_IndexItem, ...]
#: An item of an index, once it is checked.
Item: TypeAlias = int | slice | EllipsisType | np.ndarray | None
Items: TypeAlias = tuple[Item, ...]

_ALL = slice(None)
_GIVE_SHAPE = "call qp.sliced(index, x.shape)"


def checked_items(index: Index) -> Items:
    items = tuple(map(_checked_item, index if isinstance(index, tuple) else (index,)))
    if sum(item is ... for item in items) > 1:
        raise IndexError("index must have at most one ellipsis")
    return items


def _checked_item(item: Any) -> Item:
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        parts = item.start, item.stop, item.step
        return slice(*(n if n is None else checks.integer("a slice's bound", n) for n in parts))
    device, array = take("index", item, INT64)
    if array.dtype.kind not in ("iub" if array.ndim else "iu"):
        raise TypeError(
            "index must hold integers, slices, None, ... or arrays of integers or booleans, "
            f"not {reprlib.repr(item)}"
        )
    if array.dtype == UINT8 and not isinstance(item, np.generic):
        raise TypeError(
            "index must not be a uint8 array, which torch reads as a mask and NumPy as positions: "
            "convert it to bool or int64"
        )
    array = device.download(array)
    return array if array.ndim else int(array)


def indexed(
    granularity: Granularity, counts: Shape, items: Items, shape: Shape | None
) -> tuple[Granularity, Items]:
    """The granularity of `x[items]`, and the index of its scales in those of `x`.

    `counts` is the shape of the scales. `shape` is that of `x`, if it is known. Without it, an
    index must mean the same for every array that the scales fit.
    """
    _check_arrays(items)
    if granularity.block is None:
        return _indexed_channels(granularity, counts[0], items, shape)
    lengths = granularity.lengths(counts)
    places: list[Item] = []
    #: For each axis of the result: the axis that it was, if any.
    sources: list[int | None] = []
    for axis, item in _by_axis(items, len(counts)):
        if axis is None:
            places.append(None)
        else:
            size = None if shape is None else shape[axis]
            places.append(_blocks(item, axis, lengths[axis], counts[axis], size))
        if not isinstance(item, int):
            sources.append(axis)
    return _blocks_after(granularity, lengths, sources), tuple(places)


def _check_arrays(items: Items) -> None:
    """Libraries disagree on where the axis goes when an array is mixed with integers."""
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if arrays and (len(arrays) > 1 or any(isinstance(item, int) for item in items)):
        raise ValueError("an array must be the only array or integer in an index: index in steps")
    if arrays and arrays[0].ndim > 1:
        raise ValueError(f"an array in an index must have one axis, not shape {arrays[0].shape}")


def _axes_named(items: Items) -> int:
    return sum(item is not None and item is not ... for item in items)


def _by_axis(items: Items, rank: int) -> list[tuple[int | None, Item]]:
    """The items, with the ellipsis spelled out, each after its axis. A new axis has None."""
    named = _axes_named(items)
    if named > rank:
        raise IndexError(f"index must name at most the array's {rank} axes, not {named}")
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    axes = iter(range(rank))
    spelled = (*items[:at], *[_ALL] * (rank - named), *items[at + 1 :])
    return [(None if item is None else next(axes), item) for item in spelled]


def _indexed_channels(
    granularity: Granularity, count: int, items: Items, shape: Shape | None
) -> tuple[Granularity, Items]:
    axis = granularity.axis
    assert axis is not None
    if shape is not None:
        item, new_axis = _channel_item(axis, items, len(shape))
    else:
        # With more axes than these, the channels stay within the ellipsis or on one side of it.
        least = max(axis + 1, -axis, _axes_named(items))
        if least > 64:
            raise ValueError(f"axis {axis} does not exist in any array")
        ranks = range(least, least + len(items) + 1)
        (item, new_axis), *others = (_channel_item(axis, items, rank) for rank in ranks)
        if any(other is not item or at != new_axis for other, at in others):
            raise ValueError(
                f"what this index does to axis={axis} depends on the array's rank: {_GIVE_SHAPE}"
            )
    return Granularity(new_axis), (_blocks(item, axis, 1, count, count),)


def _channel_item(axis: int, items: Items, rank: int) -> tuple[Item, int | None]:
    """The item for `axis`, and where that axis ends up, counted from the same end."""
    pairs = _by_axis(items, rank)
    item = next(item for source, item in pairs if source == axis % rank)
    if isinstance(item, int):
        return item, None
    kept = [source for source, item in pairs if not isinstance(item, int)]
    new_axis = kept.index(axis % rank) - (len(kept) if axis < 0 else 0)
    return _ALL if isinstance(item, slice) and item == _ALL else item, new_axis


def _blocks_after(
    granularity: Granularity, lengths: tuple[int | None, ...], sources: list[int | None]
) -> Granularity:
    """Keeps the spelling of `granularity` where it can."""
    axis, block = granularity
    if not sources:
        return TENSOR
    if isinstance(block, tuple):
        return Granularity(block=tuple(None if i is None else lengths[i] for i in sources))
    along = (-1 if axis is None else axis) % len(lengths)
    if along not in sources:
        return Granularity(axis=0) if len(sources) == 1 else Granularity(block=(1,) * len(sources))
    new_axis = sources.index(along) - (len(sources) if axis is None or axis < 0 else 0)
    return Granularity(None if axis is None and new_axis == -1 else new_axis, block)


def _blocks(item: Item, axis: int, length: int | None, count: int, size: int | None) -> Item:
    """Which of `count` blocks `item` takes, along an axis of `size` elements."""
    if length is None:
        if size is not None:
            _check_bounds(item, axis, size)
        return 0 if isinstance(item, int) else _ALL
    # The last block may be short, so the count of blocks leaves the size within a range.
    most = count * length if size is None else size
    least = max(most - length + 1, 0) if size is None else size
    if length == 1:
        _check_bounds(item, axis, most)
        return item
    if not isinstance(item, int | slice):
        raise ValueError(f"an array cannot index axis {axis}, which has blocks of {length}")
    _check_bounds(item, axis, most)
    # Each end of a slice moves one way as the size grows, so the two extremes decide.
    blocks = _blocks_within(item, length, most)
    if blocks != _blocks_within(item, length, least):
        raise ValueError(
            f"what {_text(item)} takes from the blocks of {length} along axis {axis} depends on "
            f"the length of the last block: {_GIVE_SHAPE}"
        )
    if isinstance(blocks, str):
        raise ValueError(
            f"a slice of several blocks must {blocks}, not be {_text(item)}: "
            f"axis {axis} has blocks of {length}"
        )
    return blocks


def _blocks_within(item: int | slice, length: int, size: int) -> int | slice | str:
    """The blocks that `item` takes, or else what it would have to do."""
    if isinstance(item, int):
        return (item if item >= 0 else max(size + item, 0)) // length
    taken = range(size)[item]
    if not taken:
        return slice(0, 0)
    first, last = taken.start // length, (taken.stop - (1 if taken.step > 0 else -1)) // length
    if first != last and taken.step != 1:
        return "have a step of 1"
    if first != last and taken.start % length:
        return "start where a block does"
    return slice(first, last + 1)


def _check_bounds(item: Item, axis: int, size: int) -> None:
    if isinstance(item, np.ndarray) and item.dtype == BOOL:
        if item.size != size:
            raise IndexError(f"a mask for axis {axis} must have {size} values, not {item.size}")
    elif isinstance(item, np.ndarray) and item.size:
        _check_bounds(int(item.min()), axis, size)
        _check_bounds(int(item.max()), axis, size)
    elif isinstance(item, int) and not -size <= item < size:
        raise IndexError(f"index {item} is beyond axis {axis}, which has at most {size} values")


def _text(item: int | slice) -> str:
    if isinstance(item, int):
        return f"[{item}]"
    parts = (item.start, item.stop, item.step)[: 2 if item.step is None else 3]
    return f"[{':'.join('' if n is None else str(n) for n in parts)}]"


def transposed(
    granularity: Granularity, rank: int, axes: Any
) -> tuple[Granularity, tuple[int, ...] | None]:
    """The granularity of `x.transpose(axes)`, and the order of its scales' axes if that changes.

    `rank` is that of the scales.
    """
    axis, block = granularity
    order = tuple(reversed(range(rank))) if axes is None else _checked_order(axes)
    if granularity == TENSOR:
        return TENSOR, None
    if block is not None and len(order) != rank:
        raise ValueError(f"axes must name each of the array's {rank} axes, not be {axes}")
    if isinstance(block, tuple):
        return Granularity(block=tuple(block[i] for i in order)), order
    axis = -1 if axis is None else axis
    if axes is None:
        # Counting from the other end needs no rank.
        new_axis = None if block is not None and axis == 0 else -1 - axis
    elif -len(order) <= axis < len(order):
        new_axis = order.index(axis % len(order))
    else:
        raise ValueError(f"axis {axis} does not exist in an array with the axes {axes}")
    return Granularity(new_axis, block), None if block is None else order


def _checked_order(axes: Any) -> tuple[int, ...]:
    if not isinstance(axes, tuple | list | range) and getattr(axes, "ndim", None) != 1:
        raise TypeError(f"axes must be a sequence of integers or None, not {reprlib.repr(axes)}")
    rank = len(axes)
    order = tuple(checks.integer("each of axes", i, -rank, rank - 1) % rank for i in axes)
    if len(set(order)) != rank:
        raise ValueError(f"axes must name each axis once, not be {axes}")
    return order
