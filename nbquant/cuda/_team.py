"""A thread's part in a plan: which elements it visits, and how its team combines totals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbquant._arithmetic.step import Step
from nbquant._dtypes import INT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, maximum, minimum, where
from nbquant.cuda._control import Variable, either, loop, when
from nbquant.cuda._divisor import unravel
from nbquant.cuda._plan import Plan, Seating, Vectors
from nbquant.cuda._target import (
    THREADS,
    WARP,
    barrier,
    load,
    shared_memory,
    shuffle_xor,
    store,
    thread_index,
)


class Seat:
    """This thread's team in a batch, out of `teams` in all, and its rank in that team."""

    def __init__(self, seating: Seating, batch: Lanes, teams: Lanes, spaced: bool = False) -> None:
        """Teams are either runs of neighbouring threads, or `spaced` evenly over the CTA."""
        thread, one = thread_index(), constant(1, INT32)
        size_bits, spacing_bits = (bits.to(INT32) for bits in seating)
        self.size, self.spacing = one << size_bits, one << spacing_bits
        if spaced:
            rank, place = thread >> spacing_bits, thread & self.spacing - 1
        else:
            rank, place = thread & self.size - 1, thread >> size_bits
        team = (batch * THREADS >> seating.size_bits) + place.to(INT64)
        #: False in the teams that pad the last batch, which must still reach every barrier.
        self.exists = team < teams
        self.team = minimum(team, teams - 1)
        self.rank = rank.to(INT64)
        #: True in one thread of each team that exists.
        self.leads = self.exists & (rank == 0)


class Visit(NamedTuple):
    """A whole window, or one element of a window that sticks out of its run."""

    at: Lanes
    width: int
    #: The C-order index of each element.
    position: Lanes
    #: How many windows the thread has had before this one.
    turn: Lanes


class Member(Seat):
    """A seat in a batch of a `Plan`."""

    def __init__(self, vectors: Vectors, plan: Plan, batch: Lanes, whole: bool = False) -> None:
        """`whole` promises that each block is one piece, which saves a division and registers."""
        self._vectors = vectors
        self._plan = plan._replace(pieces=constant(1, INT64)) if whole else plan
        self.piece, batch = (constant(0, INT64), batch) if whole else plan.batches.divide(batch)
        super().__init__(plan.seating, batch, plan.teams, vectors.across)
        #: The team's block, or the first of them.
        self.block = self.team * vectors.blocks
        places = unravel(self.team, [axis.teams for axis in plan.axes])
        self._corner = [n * axis.extent.value for n, axis in zip(places, plan.axes, strict=True)]

    def load_params(self, params: Sequence[Buffer | None]) -> tuple[Lanes | None, ...]:
        width = self._vectors.blocks
        return tuple(None if p is None else load(p, self.block, width, False) for p in params)

    def visits(self) -> Iterator[Visit]:
        """Loops over the thread's elements. The body is traced once for each width."""
        plan, size = self._plan, self.size.to(INT64)
        first = where(self.exists, self.piece * size + self.rank, plan.windows)
        turn = Variable(constant(0, INT32))
        for window in loop(first, plan.windows, plan.pieces * size):
            yield from self._visits_in(window, turn.get())
            turn.set(turn.get() + 1)

    def _visits_in(self, window: Lanes, turn: Lanes) -> Iterator[Visit]:
        plan, width, across = self._plan, self._vectors.width, self._vectors.across
        *outer, row = plan.axes
        lengths = [axis.extent for axis in outer]
        if across:
            steps, window = unravel(window, lengths), constant(0, INT64)
        else:
            *steps, window = unravel(window, [*lengths, plan.windows_per_run])
        row_start = row_index = constant(0, INT64)
        # The last block along an axis may be short.
        inside = row_start == 0
        for axis, corner, step in zip(outer, self._corner, steps, strict=False):
            row_start += (corner + step) * axis.stride
            row_index += (corner + step) * axis.index_stride
            inside &= corner + step < axis.length

        def visit(at: Lanes, width: int) -> Visit:
            position = row_index + (at - row_start + iota(width, INT64)) * row.index_stride
            return Visit(at, width, position.view(UINT64), turn)

        start = row_start + self._corner[-1]
        if across:
            with when(inside):
                yield visit(start, width)
            return
        stop = where(inside, minimum(start + row.extent.value, row_start + row.length), start)
        at = (start + plan.phase & -width) - plan.phase + window * width
        with either((at >= start) & (at + width <= stop)) as (whole, ragged):
            with whole:
                yield visit(at, width)
            with ragged:
                if width > 1:
                    for element in loop(maximum(at, start), minimum(at + width, stop)):
                        yield visit(element, 1)


class Totals:
    """A thread's running totals of a step, for `blocks` blocks."""

    def __init__(self, step: Step, blocks: int = 1) -> None:
        self._blocks = blocks
        self._own = [(t, Variable(constant([t.identity] * blocks, t.dtype))) for t in step.totals]

    def add(self, terms: Sequence[Lanes]) -> None:
        for (total, own), term in zip(self._own, terms, strict=True):
            folded = term.fold(total.combine) if self._blocks == 1 else term
            own.set(total.combine(folded, own.get()))

    def combined(self, seat: Seat) -> list[Lanes]:
        """The team's totals, in every member, combined in a fixed order.

        All the threads of the CTA must call this. It uses `exchange_bytes` of shared memory.
        """
        if self._own:
            for distance in loop(seat.spacing, seat.spacing * seat.size, None):
                with either(distance < WARP) as branches:
                    for branch, exchange in zip(branches, (shuffle_xor, _swap), strict=True):
                        with branch:
                            self.add([exchange(own.get(), distance) for _, own in self._own])
        return [own.get() for _, own in self._own]


def _swap(x: Lanes, distance: Lanes) -> Lanes:
    """Like `shuffle_xor`, at any distance within the CTA."""
    slots, thread = shared_memory(x.dtype), thread_index()
    store(slots, thread * x.width, x)
    barrier()
    other = load(slots, (thread ^ distance) * x.width, x.width)
    barrier()
    return other


def exchange_bytes(step: Step, blocks: int = 1) -> int:
    return THREADS * blocks * max((total.dtype.itemsize for total in step.totals), default=0)
