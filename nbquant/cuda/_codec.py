"""The kernels for packed bytes: row by row, encoding, and embedding bags.

A thread takes one piece of a row at a time. Rows of bytes can start anywhere, so each access is as
wide as its address turns out to allow.
"""

import functools
from collections.abc import Iterator

import numpy as np

from nbquant._arithmetic.step import Site
from nbquant._backend.job import Bags
from nbquant._base.dtypes import FLOAT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, where
from nbquant._lanes.control import Variable, either, loop, when
from nbquant._layouts.bags import bag_span
from nbquant._layouts.bits import RowStep, row_of
from nbquant._layouts.encoders import OnePass
from nbquant._layouts.layout import Layout
from nbquant.cuda._compiler import thrifty
from nbquant.cuda._control import each_thread, loop_ahead
from nbquant.cuda._divisor import Divisor
from nbquant.cuda._emitter import VECTOR_BYTES
from nbquant.cuda._plan import Seating
from nbquant.cuda._target import aligned_items, atomic, cta_index, load, warm
from nbquant.cuda._team import Seat, Totals

#: The fewest values that fill whole bytes at any number of bits.
WIDTH = 8
#: An embedding bag asks for a row this many rows before it adds it.
_ROWS_AHEAD = 4


def row_width(step: RowStep, source: np.dtype, destination: np.dtype) -> int:
    """The width of `transcode`'s pieces: one vector, if that is a whole number of bytes."""
    return max(VECTOR_BYTES // max(source.itemsize, destination.itemsize), step.narrowest)


def pieces_of(row: RowStep | Layout, columns: int, width: int = WIDTH) -> int:
    """The number of pieces in a row, on the host."""
    positions = row.positions(constant(columns, INT64)).value.constant
    return int(-(-positions // width))


def _counts(at: Lanes, width: int, stop: Lanes) -> Iterator[Lanes | None]:
    """Branches into a whole piece, with no count, and a short last one."""
    with either(at + width <= stop) as (whole, short):
        with whole:
            yield None
        with short:
            yield stop - at


def transcode(
    step: RowStep, rows: Lanes, columns: Lanes, pieces: Divisor, source: Buffer, destination: Buffer
) -> None:
    width = row_width(step, source.dtype, destination.dtype)
    for number in each_thread(rows * pieces.value):
        row, piece = pieces.divide(number)
        opened = step.open(source, destination, row, columns)
        for count in _counts(piece * width, width, step.positions(columns)):
            step.apply(opened, piece * width, width, count)


def encode(
    encoder: OnePass,
    seating: Seating,
    blocks: Lanes,
    length: Lanes,
    x: Buffer,
    data: Buffer | None,
    first_bad: Buffer,
) -> None:
    """A team measures a block, then reads it again, from the cache, to write it."""
    layout, statistic, length = encoder.layout, encoder.statistic, encoder.layout.length(length)
    seat = Seat(seating, cta_index().to(INT64), blocks)
    values, partial = row_of(x, seat.team, length), Totals(statistic)
    first, stride = where(seat.exists, seat.rank * WIDTH, length), seat.size.to(INT64) * WIDTH
    for at in loop(first, length, stride):
        for count in _counts(at, WIDTH, length):
            site = Site((at + iota(WIDTH, INT64)).view(UINT64))
            terms = statistic.apply(site, values.load(at, WIDTH, count).to(FLOAT32))
            if count is not None:
                present = iota(WIDTH, INT64) < count
                pairs = zip(terms, statistic.totals, strict=True)
                terms = tuple(where(present, term, total.identity) for term, total in pairs)
            partial.add(terms)
    header, params, valid = encoder.choose(*partial.combined(seat))
    with when(seat.leads & ~valid):
        atomic("min", first_bad, 0, seat.team)
    if data is None:
        return
    places = layout.places(data, seat.team, length)
    with when(seat.leads):
        encoder.store_header(places, header)
    for at in loop(first, layout.positions(length), stride):
        for count in _counts(at, WIDTH, layout.positions(length)):
            encoder.store_piece(places, values, params, at, WIDTH, count)


@thrifty
def embedding_bag(
    layout: Layout,
    bag_count: Lanes,
    length: Lanes,
    blocks_per_row: Divisor,
    pieces: Divisor,
    rows: Lanes,
    index_count: Lanes,
    data: Buffer,
    bags: Bags,
    y: Buffer,
    first_bad: Buffer,
) -> None:
    """A thread adds up one piece of all the rows of a bag, in registers."""
    length = layout.length(length)

    def ask_for(i: Lanes, part: Lanes, at: Lanes, all_valid: Variable) -> Lanes:
        """Starts to fetch a piece of the row that index `i` names, and returns its block."""
        with aligned_items():
            index = bags.indices.load(i).to(INT64)
        exists = index.view(UINT64) < rows.view(UINT64)
        all_valid.set(all_valid.get() & exists)
        block = where(exists, index, 0) * blocks_per_row.value + part
        places, (codes, _) = layout.places(data, block, length), layout.codes[0]
        for name in list(layout.header)[:1]:
            warm(places[name], 0)
        warm(places[codes], (at >> 3) * layout.code_bits)
        return block

    for number in each_thread(bag_count * blocks_per_row.value * pieces.value):
        block_of_y, piece = pieces.divide(number)
        bag, part = blocks_per_row.divide(block_of_y)
        with aligned_items():
            start, stop, valid = bag_span(bags.offsets, bag, bag_count, index_count)
        at, all_valid = piece * WIDTH, Variable(valid)
        share = 1.0 / (stop - start).to(FLOAT32)

        for count in _counts(at, WIDTH, layout.positions(length)):
            runs = layout.runs(at)
            sums = [Variable(constant([0.0] * WIDTH, FLOAT32)) for _ in runs]
            ask = functools.partial(ask_for, part=part, at=at, all_valid=all_valid)
            for i, block in loop_ahead(start, stop, ask, _ROWS_AHEAD):
                places = layout.places(data, block, length)
                header = layout.load_header(places)
                weight = constant(1, FLOAT32) if bags.weights is None else load(bags.weights, i)
                codes = layout.load_codes(places, at, WIDTH, count)
                for total, index, code in zip(sums, runs, codes, strict=True):
                    total.set(
                        layout.accumulate(total.get(), weight.to(FLOAT32), code, header, index)
                    )
            for total, index in zip(sums, runs, strict=True):
                result = total.get()
                if bags.mean:
                    result = where(stop > start, result * share, result)
                row_of(y, block_of_y, length).store(index, result, count)
        with when(~all_valid.get()):
            atomic("min", first_bad, 0, bag)
