"""Totals in the making: a vector of partial results for each block, folded many blocks at once."""

from functools import reduce
from typing import Any

from nbquant._arithmetic.step import Step, Tally, Total
from nbquant._dtypes import INT32
from nbquant._lanes import Buffer, Lanes, concatenate, constant, iota, scratch, traced, where
from nbquant.cpu._target import WIDTH


def folded_totals(step: Step) -> tuple[Total, ...]:
    """The totals that are kept in registers: all but a tally's bins."""
    return () if isinstance(step, Tally) else step.totals


@traced
def identities(step: Step) -> tuple[Lanes, ...]:
    return tuple(constant([total.identity] * WIDTH, total.dtype) for total in folded_totals(step))


def active(term: Lanes, count: Lanes | None, otherwise: Lanes | float) -> Lanes:
    """`term` in the first `count` lanes."""
    return term if count is None else where(iota(term.width) < count.to(INT32), term, otherwise)


def accumulate(step: Step, partial: Any, terms: Any, count: Lanes | None) -> tuple[Lanes, ...]:
    triples = zip(folded_totals(step), partial, terms, strict=True)
    return tuple(t.combine(active(term, count, t.identity), old) for t, old, term in triples)


@traced
def staging(step: Step) -> tuple[Buffer, ...]:
    """For each total, a square with a row for each block of a batch."""
    squares = tuple(scratch(total.dtype, WIDTH * WIDTH) for total in folded_totals(step))
    for square in squares:
        # A short batch folds rows that it never filled, and those must not be undefined.
        square.store(0, constant([0] * WIDTH * WIDTH, square.dtype))
    return squares


@traced
def store_all(buffers: Any, at: Lanes | int, count: Lanes | None, values: Any) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.store(at, value.broadcast(WIDTH), count)


def fold_rows(total: Total, square: Buffer) -> Lanes:
    """Lane `i` of the result combines the lanes of row `i`."""
    return fold_runs(total, [square.load(row * WIDTH, WIDTH) for row in range(WIDTH)])


def fold_runs(total: Total, vectors: list[Lanes]) -> Lanes:
    """Cuts the lanes of all the vectors into `WIDTH` equal runs, and combines each into one lane.

    Neighbours are combined first, which packs two vectors into one. That takes far fewer shuffles
    than folding each run alone.
    """
    while len(vectors) % 2 == 0:
        vectors = [total.combine(pair[0::2], pair[1::2]) for pair in _pairs(vectors)]
    length = len(vectors)
    while len(vectors) > 1:
        vectors = _pairs([*vectors, vectors[-1]])
    return reduce(total.combine, (vectors[0][i : WIDTH * length : length] for i in range(length)))


def _pairs(vectors: list[Lanes]) -> list[Lanes]:
    return [concatenate(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=False)]
