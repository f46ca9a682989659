"""Totals in the making: a vector of partial results for each block, folded many blocks at once."""

from collections.abc import Sequence
from functools import reduce

from nbquant._arithmetic.step import Step, Tally, Total
from nbquant._base.dtypes import INT32
from nbquant._lanes import Buffer, Lanes, concatenate, constant, iota, scratch, where
from nbquant._lanes.control import Variable
from nbquant.cpu._target import WIDTH


def folded_totals(step: Step) -> tuple[Total, ...]:
    """The totals that are kept in registers: all but a tally's bins."""
    return () if isinstance(step, Tally) else step.totals


def active(term: Lanes, count: Lanes | None, otherwise: Lanes | float) -> Lanes:
    """`term` in the first `count` lanes."""
    return term if count is None else where(iota(term.width) < count.to(INT32), term, otherwise)


def store_all(
    buffers: Sequence[Buffer],
    at: Lanes | int,
    count: Lanes | None,
    values: Sequence[Lanes],
    width: int = WIDTH,
) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.store(at, value.broadcast(width), count)


class Partials:
    """A vector of partial results for each total of a step."""

    def __init__(self, step: Step) -> None:
        self._totals = folded_totals(step)
        self._vectors = [Variable(constant([t.identity] * WIDTH, t.dtype)) for t in self._totals]

    def add(self, terms: Sequence[Lanes], count: Lanes | None, width: int = WIDTH) -> None:
        """The terms may be several vectors wide."""
        for total, vector, term in zip(self._totals, self._vectors, terms, strict=True):
            term = active(term.broadcast(width), count, total.identity)
            parts = [term[start : start + WIDTH] for start in range(0, width, WIDTH)]
            # Floats keep their order. Others meet first, so that fewer wait for the last turn.
            if total.dtype.kind != "f":
                parts = [reduce(total.combine, parts)]
            for part in parts:
                vector.set(total.combine(part, vector.get()))

    def get(self) -> list[Lanes]:
        return [vector.get() for vector in self._vectors]


class Staging:
    """For each total, a square with a row for each block of a batch."""

    def __init__(self, step: Step) -> None:
        self._totals = folded_totals(step)
        self._squares = [scratch(total.dtype, WIDTH * WIDTH) for total in self._totals]
        for square in self._squares:
            # A short batch folds rows that it never filled, and those must not be undefined.
            square.store(0, constant([0] * WIDTH * WIDTH, square.dtype))

    def put(self, row: Lanes, partials: Partials) -> None:
        store_all(self._squares, row * WIDTH, None, partials.get())

    def folded(self) -> list[Lanes]:
        """Lane `i` of each total combines the lanes of row `i`."""
        return [
            fold_runs(total, [square.load(row * WIDTH, WIDTH) for row in range(WIDTH)])
            for total, square in zip(self._totals, self._squares, strict=True)
        ]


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
