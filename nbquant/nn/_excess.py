"""Exact sums from x86's products of bytes, which saturate if two neighbouring inputs are large.

After a ReLU few are. Those are lowered before a block is multiplied, and what they lost, their
*excess*, is listed and multiplied apart.
"""

from nbquant._base.dtypes import INT32, INT64, UINT8, UINT16
from nbquant._lanes import Buffer, Lanes, constant, maximum, minimum, traced, where
from nbquant._lanes.control import Variable, loop, when
from nbquant.nn._patches import CHUNK
from nbquant.nn._tiles import Tile

#: The products of any weights with two such inputs fit int16.
LARGEST_SAFE = 128
#: An entry of the list has an int32 for each. The excess is the four bytes that a step reads.
_ROW, _STEP, _EXCESS = range(3)
ENTRY_WORDS = 3


def _may_saturate(inputs: Lanes) -> Lanes:
    pairs = inputs.view(UINT16)
    return ((pairs & 255) + (pairs >> 8)).fold(maximum) > 2 * LARGEST_SAFE


@traced
def set_aside(patches: Buffer, pitch: Lanes, rows: Lanes, steps: Lanes, entries: Buffer) -> Lanes:
    """Returns the number of entries, for which there must be room for each row and step."""
    count = Variable(constant(0, INT64))
    for row in loop(0, rows):
        own = patches.view(UINT8, row * pitch)
        for first in loop(0, steps, CHUNK // 4):
            with when(_may_saturate(own.load(4 * first, CHUNK))):
                # Without a branch, which could not be predicted.
                for step in loop(first, minimum(first + CHUNK // 4, steps)):
                    inputs, entry = (
                        own.load(4 * step, 4),
                        entries.view(INT32, count.get() * ENTRY_WORDS),
                    )
                    is_listed = _may_saturate(inputs)
                    lowered = where(is_listed, minimum(inputs, LARGEST_SAFE), inputs)
                    own.store(4 * step, lowered)
                    entry.store(_ROW, row)
                    entry.store(_STEP, step)
                    entry.view(UINT8, _EXCESS).store(0, inputs - lowered)
                    count.set(count.get() + is_listed.to(INT64))
    return count.get()


@traced
def add_back(
    tile: Tile,
    entries: Buffer,
    count: Lanes,
    panels: Buffer,
    first_lane: Lanes,
    width: Lanes,
    sums: Buffer,
) -> None:
    """Adds the products of the entries and a panel to the sums of their rows."""
    lanes = tile.path.width
    for number in loop(0, count):
        entry = entries.view(INT32, number * ENTRY_WORDS)
        own = sums.view(INT32, entry.load(_ROW) * tile.columns)
        totals = [own.load(vector * lanes, lanes) for vector in range(tile.vectors)]
        lane = first_lane + entry.load(_STEP).to(INT64) * width
        added = tile.advance(totals, entry.view(UINT8, _EXCESS), [constant(0, INT64)], panels, lane)
        for vector, total in enumerate(added):
            own.store(vector * lanes, total)
