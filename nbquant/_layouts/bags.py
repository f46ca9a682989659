"""Reading the offsets of embedding bags, which may be wrong."""

from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, minimum, where


def bag_span(offsets: Buffer, bag: Lanes, bags: Lanes, indices: Lanes) -> tuple[Lanes, ...]:
    """Where a bag starts and stops among the indices, and whether that is valid."""
    start, after = (offsets.load(i).to(INT64) for i in (bag, minimum(bag + 1, bags - 1)))
    stop = where(bag + 1 < bags, after, indices)
    valid = (start >= 0) & (start <= stop) & (stop <= indices) & ((bag > 0) | (start == 0))
    return start, where(valid, stop, start), valid
