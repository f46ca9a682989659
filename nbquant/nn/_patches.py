"""Copies what the window covers at each output pixel into a row of a matrix, or into lines."""

from typing import Any

from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, constant, traced
from nbquant.cpu._compiler import helper, never_inline, subroutine
from nbquant.cpu._target import WIDTH

#: Runs are copied in whole chunks of this many bytes, so a write may pass a row's end by one.
CHUNK = 4 * WIDTH


@subroutine
def gather(
    image: Any, window: Any, channels: Any, first: int, count: int, patches: Any, pitch: int
) -> None:
    """Writes a row of `patches` for `count` output pixels from `first`, in the order (y, x, c).

    `image` is interleaved pixels, the bits to flip in each code, and the flipped code that pads.
    `channels` is the first one to take, how many, and how many a pixel has.
    """
    never_inline()
    x, flip, fill = image
    height, taps_y, stride_y, dilation_y, top, rows = window[0]
    width, taps_x, stride_x, dilation_x, left, columns = window[1]
    channel, depth, pixel = channels
    # From column `inner` to `outer`, every tap of a line is inside the image.
    inner = -(-left // stride_x)
    outer = min((width - 1 + left - (taps_x - 1) * dilation_x) // stride_x + 1, columns)
    index, column = divmod(first, columns)
    batch, row = divmod(index, rows)
    done = 0
    while done < count:
        # The pixels of a run have their padding in the same places.
        inside = inner <= column < outer
        run = min(outer - column, count - done) if inside else 1
        # Where a line of taps is one stretch of memory, it is copied as one.
        joined = inside and depth == pixel and dilation_x == 1
        stretches, length = (1, taps_x * depth) if joined else (taps_x, depth)
        write = done * pitch
        for line in range(taps_y):
            y = row * stride_y + line * dilation_y - top
            for stretch in range(stretches):
                x0 = column * stride_x + stretch * dilation_x - left
                if 0 <= y < height and 0 <= x0 < width:
                    read = ((batch * height + y) * width + x0) * pixel + channel
                    _copy(patches, write, pitch, run, length, x, read, stride_x * pixel, flip)
                else:
                    _pad(patches, write, pitch, run, length, fill)
                write += length
        done += run
        column += run
        if column == columns:
            column, row = 0, row + 1
            if row == rows:
                row, batch = 0, batch + 1


@subroutine
def copy_line(image: Any, source: Any, taken: Any, line: Any, write: int) -> None:
    """Copies evenly spaced pixels of one row of `image`, and pads for those that are outside it.

    `source` is the row's first pixel, its width (0 if it is all padding), and the channels.
    `taken` is the first column, the number of pixels, and their spacing.
    """
    never_inline()
    x, flip, fill = image
    (origin, width, channels), (column, pixels, step) = source, taken
    first = min(max(-(column // step), 0), pixels)
    stop = min(max(-((column - width) // step), first), pixels)
    run, length = (1, (stop - first) * channels) if step == 1 else (stop - first, channels)
    read = (origin + column + first * step) * channels
    _pad(line, write, 0, 1, first * channels, fill)
    for pixel in range(run):
        target, start = write + (first + pixel) * channels, read + pixel * step * channels
        _copy(line, target, 0, 1, length, x, start, 0, flip)
    _pad(line, write + stop * channels, 0, 1, (pixels - stop) * channels, fill)


@helper
def _copy(
    patches: Any,
    write: int,
    pitch: int,
    run: int,
    length: int,
    x: Any,
    read: int,
    step: int,
    flip: int,
) -> None:
    chunk = _chunk(patches)
    for offset in range(0, length, chunk):
        for patch in range(run):
            source, target = read + offset + patch * step, write + offset + patch * pitch
            if source + chunk <= x.size:
                _copy_chunk(patches, target, x, source, flip, None)
            else:
                _copy_chunk(patches, target, x, source, flip, x.size - source)


@helper
def _pad(patches: Any, write: int, pitch: int, run: int, length: int, fill: int) -> None:
    for patch in range(run):
        for offset in range(0, length, _chunk(patches)):
            _fill_chunk(patches, write + offset + patch * pitch, fill)


@subroutine
def sum_rows(patches: Any, pitch: int, length: int, count: int, totals: Any) -> None:
    """Adds up the first `length` elements of each row."""
    never_inline()
    for row in range(count):
        total = 0
        for element in patches[row * pitch : row * pitch + length]:
            total += element
        totals[row] = total


@traced
def _chunk(patches: Buffer) -> Lanes:
    return constant(_lanes(patches), INT64)


def _lanes(patches: Buffer) -> int:
    return CHUNK // patches.dtype.itemsize


@traced
def _copy_chunk(
    patches: Buffer, write: Lanes, x: Buffer, read: Lanes, flip: Lanes, count: Lanes | None
) -> None:
    chunk = x.load(read, _lanes(patches), count)
    patches.store(write, chunk if x.dtype.kind == "f" else chunk ^ flip.to(x.dtype))


@traced
def _fill_chunk(patches: Buffer, write: Lanes, fill: Lanes) -> None:
    patches.store(write, fill.to(patches.dtype).broadcast(_lanes(patches)))
