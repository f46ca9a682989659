"""A thread's part in a plan: which elements it visits, and how its team combines totals."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from nbquant._arithmetic.step import Step
from nbquant._base.dtypes import INT32, UINT8, UINT64
from nbquant._lanes import Buffer, Lanes, constant, iota, maximum, minimum, where
from nbquant._lanes.control import Variable, loop, when
from nbquant.cuda._divisor import unravel
from nbquant.cuda._plan import Plan, Seating
from nbquant.cuda._target import (
    THREADS,
    WARP,
    barrier,
    cta_index,
    load,
    shared_memory,
    shuffle_xor,
    store,
    thread_index,
)

_Loaded = TypeVar("_Loaded")


class Seat:
    """This thread's team in a batch, out of `teams` in all, and its rank in that team."""

    def __init__(self, seating: Seating, batch: Lanes, teams: Lanes, spaced: bool = False) -> None:
        """Teams are either runs of neighbouring threads, or `spaced` evenly over the CTA."""
        thread, one = thread_index(), constant(1, INT32)
        size_bits, spacing_bits = (bits.to(INT32) for bits in seating)
        self.size, self.spacing = one << size_bits, one << spacing_bits if spaced else one
        if spaced:
            rank, place = thread >> spacing_bits, thread & self.spacing - 1
        else:
            rank, place = thread & self.size - 1, thread >> size_bits
        team = batch * (one * THREADS >> size_bits).to(teams.dtype) + place.to(teams.dtype)
        #: False in the teams that pad the last batch, which must still reach every barrier.
        self.exists = team < teams
        self.team = minimum(team, teams - 1)
        self.rank = rank.to(teams.dtype)
        #: True in one thread of each team that exists.
        self.leads = self.exists & (rank == 0)


class Visit(NamedTuple):
    """A window, or one element of a run's ragged end."""

    at: Lanes
    width: int
    #: The C-order index of each element.
    position: Lanes
    #: How many windows the thread has had before this one. None at a ragged end.
    number: Lanes | None
    #: If False, the visit is safe to read, but must have no effect. Work that is done outside a
    #: branch on this can be shared among the windows of a turn.
    exists: Lanes


class _Run(NamedTuple):
    start: Lanes
    stop: Lanes
    #: Where its first window starts.
    aligned: Lanes
    #: The C-order index of its first element.
    position: Lanes


class Member(Seat):
    """This thread's seat in a `Plan`."""

    def __init__(self, plan: Plan, whole: bool = False) -> None:
        """`whole` promises that each block is one piece, which saves a division and registers."""
        batch = cta_index().to(plan.teams.dtype)
        self._zero = constant(0, batch.dtype)
        self._plan = plan._replace(pieces=self._zero + 1) if whole else plan
        self.piece, batch = (self._zero, batch) if whole else plan.batches.divide(batch)
        super().__init__(plan.seating, batch, plan.teams, plan.vectors.across)
        #: The team's block, or the first of them.
        self.block = self.team * plan.vectors.blocks
        places = unravel(self.team, [axis.teams for axis in plan.axes])
        self._corner = [n * axis.extent.value for n, axis in zip(places, plan.axes, strict=True)]

    def load_params(self, params: Sequence[Buffer | None]) -> tuple[Lanes | None, ...]:
        width = self._plan.vectors.blocks
        return tuple(None if p is None else load(p, self.block, width, False) for p in params)

    def visits(
        self, read: Callable[[Visit], _Loaded], depth: int | None = None
    ) -> Iterator[tuple[Visit, _Loaded]]:
        """Loops over the thread's elements, and what `read` has prefetched for them.

        All the reads of a turn come first, so that they wait for memory together. The loop's body
        is traced once for each window of a turn, and once for the ragged ends.
        """
        plan, size = self._plan, self.size.to(self._zero.dtype)
        depth = depth or plan.vectors.depth
        first = where(self.exists, self.piece * depth * size + self.rank, plan.windows)
        number = Variable(constant(0, INT32))
        for window in loop(first, plan.windows, plan.pieces * depth * size):
            turn = [self._window(window + i * size, number.get() + i) for i in range(depth)]
            yield from [(visit, read(visit)) for visit in turn]
            number.set(number.get() + depth)
        if plan.vectors.ragged:
            yield from ((visit, read(visit)) for visit in self._ragged_ends(size))

    def _window(self, window: Lanes, number: Lanes) -> Visit:
        plan, width = self._plan, self._plan.vectors.width
        if plan.vectors.across:
            run, within = self._run(window), self._zero
        elif len(plan.axes) == 1:
            run, within = self._run(self._zero), window
        else:
            which, within = plan.windows_per_run.divide(window)
            run = self._run(which)
        at = run.aligned + within * width
        exists = at + width <= run.stop
        if len(plan.axes) > 1 or plan.vectors.across:
            exists &= window < plan.windows
        return self._visit(run, at, exists, width, number)

    def _ragged_ends(self, size: Lanes) -> Iterator[Visit]:
        """Each run has a slot for each element that could lie before or after its windows."""
        plan, width = self._plan, self._plan.vectors.width
        slots = plan.runs * (2 * width)
        first = where(self.exists, self.piece * size + self.rank, slots)
        for slot in loop(first, slots, plan.pieces * size):
            run, lane = self._run(slot >> width.bit_length()), slot & width - 1
            tail = run.aligned + maximum(run.stop - run.aligned & -width, 0)
            is_head = slot & width == 0
            at = where(is_head, run.start, tail) + lane
            exists = at < where(is_head, minimum(run.aligned, run.stop), run.stop)
            yield self._visit(run, at, exists, 1, None)

    def _run(self, number: Lanes) -> _Run:
        plan, column = self._plan, self._corner[-1]
        *outer, row = plan.axes
        start, index = column, column * row.index_stride
        # The last block along an axis may be short.
        length = minimum(row.extent.value, row.length - column)
        steps = unravel(number, [axis.extent for axis in outer])
        for axis, corner, step in zip(outer, self._corner, steps, strict=False):
            start += (corner + step) * axis.stride
            index += (corner + step) * axis.index_stride
            length = where(corner + step < axis.length, length, 0)
        lead = plan.origin - start & plan.vectors.width - 1 if plan.vectors.ragged else 0
        return _Run(start, start + length, start + lead, index)

    def _visit(
        self, run: _Run, at: Lanes, exists: Lanes, width: int, number: Lanes | None
    ) -> Visit:
        columns = at - run.start + iota(width, at.dtype)
        position = run.position + columns * self._plan.axes[-1].index_stride
        at = where(exists, at, self._plan.origin)
        return Visit(at, width, position.bits.to(UINT64), number, exists)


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

        All the threads of the CTA must call this, once. It uses `exchange_bytes` of shared memory.
        """
        span = seat.spacing * seat.size
        for distance in loop(seat.spacing, minimum(span, WARP), None):
            self.add([shuffle_xor(own.get(), distance) for _, own in self._own])
        with when(span > maximum(seat.spacing, WARP)):
            self._combine_warps(maximum(seat.spacing, WARP), span)
        return [own.get() for _, own in self._own]

    def _combine_warps(self, step: Lanes, span: Lanes) -> None:
        thread, width, used, tables = thread_index(), self._blocks, 0, []
        for total, own in self._own:
            tables.append(shared_memory(UINT8).view(total.dtype, used))
            used += THREADS * width * total.dtype.itemsize
            store(tables[-1], thread * width, own.get())
            own.set(constant(total.identity, total.dtype))
        barrier()
        first = thread & ~(span - step)
        for member in loop(first, first + span, step):
            self.add([load(table, member * width, width) for table in tables])


def exchange_bytes(step: Step, blocks: int = 1) -> int:
    return THREADS * blocks * sum(total.dtype.itemsize for total in step.totals)
