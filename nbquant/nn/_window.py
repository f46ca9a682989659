"""The geometry of a window that slides over images."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from nbquant._base import checks
from nbquant.cpu._compiler import helper

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = int | Literal["same", "valid"] | tuple[int | Pair, int | Pair]
#: Selects from images whose axes are N, C, H and W.
Region: TypeAlias = tuple[slice, slice, slice, slice]

#: Keeps every offset that a kernel computes within int64.
_LARGEST = 2**31 - 1


class Span(NamedTuple):
    """One axis of a window. Tap `t` of position `p` is at `p * stride + t * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    positions: int

    def parts(self, length: int) -> Iterator[tuple[slice, slice, Span]]:
        """Runs of `length` positions: what each reads, what it writes, and its own span."""
        for first in range(0, self.positions, length):
            count = min(length, self.positions - first)
            source, span = self.part(first, count)
            yield source, slice(first, first + count), span

    def part(self, first: int, count: int) -> tuple[slice, Span]:
        start = first * self.stride - self.before
        stop = start + (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        low, high = (min(max(edge, 0), self.size) for edge in (start, stop))
        if count == self.positions:
            low, high = 0, self.size
        return slice(low, high), self._replace(size=high - low, before=low - start, positions=count)


@helper
def taps_inside(span: Any, position: int) -> tuple[int, int]:
    """For kernels: the range of a position's taps that are within the image."""
    size, taps, stride, dilation, before, _ = span
    start = position * stride - before
    if start >= 0 and start + (taps - 1) * dilation < size:
        return 0, taps
    first = max(-(start // dilation), 0)
    return first, max(min(-((start - size) // dilation), taps), first)


class Window(NamedTuple):
    rows: Span
    columns: Span

    @property
    def positions(self) -> Pair:
        return self.rows.positions, self.columns.positions

    def pieces(self, images: int, pixels: int) -> Iterator[tuple[Region, Region, Window]]:
        """Like `Span.parts`, for pieces of a batch that have at most `pixels` output pixels."""
        height, width = self.positions
        together = even_length(images, pixels // (height * width))
        for first, rows, columns in itertools.product(
            range(0, images, together),
            self.rows.parts(even_length(height, pixels // width)),
            self.columns.parts(even_length(width, pixels)),
        ):
            batch = (slice(first, first + together), slice(None))
            source, target = (*batch, rows[0], columns[0]), (*batch, rows[1], columns[1])
            yield source, target, Window(rows[2], columns[2])


def even_length(total: int, most: int) -> int:
    """The length of the fewest equal parts of `total` that are no longer than `most`, or 1."""
    return -(-total // -(-total // max(most, 1))) if total else 1


class Sliding(NamedTuple):
    """A window's options, before an image's size is known."""

    kernel: Pair
    stride: Pair
    dilation: Pair
    #: Before and after, for each axis. None keeps `ceil(size / stride)` positions.
    padding: tuple[Pair, Pair] | None

    @classmethod
    def checked(cls, kernel: Pair, stride: Any, padding: Any, dilation: Any) -> Sliding:
        return cls(kernel, pair("stride", stride), pair("dilation", dilation), _padding(padding))

    def over(self, name: str, size: tuple[int, ...]) -> Window:
        """The window over the images called `name`, of that height and width."""
        return _window(self, name, size)


@functools.lru_cache(maxsize=1024)
def _window(sliding: Sliding, name: str, sizes: Pair) -> Window:
    spans = []
    for axis, size in enumerate(sizes):
        taps, stride, dilation = (option[axis] for option in sliding[:3])
        extent = (taps - 1) * dilation + 1
        before, after = (
            sliding.padding[axis] if sliding.padding else same_padding(size, extent, stride)
        )
        if before + size + after < extent:
            raise ValueError(
                f"{name} must have a padded {('height', 'width')[axis]} of at least {extent} for "
                f"kernel size {sliding.kernel} and dilation {sliding.dilation}, "
                f"not {before + size + after}"
            )
        positions = (before + size + after - extent) // stride + 1
        spans.append(Span(size, taps, stride, dilation, before, positions))
    return Window(*spans)


def same_padding(size: int, extent: int, stride: int) -> Pair:
    """The padding that gives `ceil(size / stride)` positions. An odd one out goes after."""
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2


def pair(name: str, value: Any, lowest: int = 1) -> Pair:
    first, second = (checks.integer(name, n, lowest, _LARGEST) for n in _both(name, value))
    return first, second


def _both(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one integer or a pair, not {value!r}")
    return value[0], value[1]


def _padding(padding: Any) -> tuple[Pair, Pair] | None:
    if isinstance(padding, str):
        return None if checks.choice("padding", padding, _NAMED) == "same" else _padding(0)
    rows, columns = (pair("padding", ends, 0) for ends in _both("padding", padding))
    return rows, columns


_NAMED = ("same", "valid")


def checked_filters(name: str, shape: tuple[int, ...], groups: Any) -> int:
    """Checks the shape of a convolution's weight, and returns `groups`."""
    if len(shape) != 4 or 0 in shape:
        raise ValueError(
            f"{name} must have shape (out_channels, in_channels / groups, height, width), "
            f"none of them 0, not {shape}"
        )
    groups = checks.integer("groups", groups, 1)
    if shape[0] % groups:
        raise ValueError(f"groups must divide the {shape[0]} output channels, not be {groups}")
    return int(groups)


#: What a matrix product is to a kernel that slides: every row is an image of one pixel.
POINT = Window(Span(1, 1, 1, 1, 0, 1), Span(1, 1, 1, 1, 0, 1))
