"""Reading the indices and offsets of embedding bags, which may be wrong."""

from nbquant._base.dtypes import INT64, UINT64
from nbquant._lanes import Buffer, Lanes, minimum, where


def bag_span(offsets: Buffer, bag: Lanes, bags: Lanes, indices: Lanes) -> tuple[Lanes, ...]:
    """Where a bag starts and stops among the indices, and whether that is valid."""
    start, after = (offsets.load(i).to(INT64) for i in (bag, minimum(bag + 1, bags - 1)))
    stop = where(bag + 1 < bags, after, indices)
    valid = (start >= 0) & (start <= stop) & (stop <= indices) & ((bag > 0) | (start == 0))
    return start, where(valid, stop, start), valid


def table_row(indices: Buffer, i: Lanes, rows: Lanes) -> tuple[Lanes, Lanes]:
    """The row that an index names, or else the first, and whether it was valid."""
    row = indices.load(i).to(INT64)
    valid = row.view(UINT64) < rows.view(UINT64)
    return where(valid, row, 0), valid
