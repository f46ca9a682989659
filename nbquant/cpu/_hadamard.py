"""The traversal of the Hadamard transform, whose team is one vector."""

from collections.abc import Iterator

import numpy as np

from nbquant._arithmetic.hadamard import SIGNS_PER_WORD, Formation, Hadamard, Pass, Team, sign_word
from nbquant._backend.planner import Planner, Slot
from nbquant._base.dtypes import COMPUTE_DTYPE, INT32, UINT8, UINT16, UINT64
from nbquant._lanes import Buffer, Lanes, minimum, scratch
from nbquant._lanes.control import Variable, loop
from nbquant._lanes.memory import as_index
from nbquant.cpu._caches import Stores, finish_stores, in_sequence, prefetch, stores_for
from nbquant.cpu._compiler import bind, traced_kernel
from nbquant.cpu._launch import plan_launch
from nbquant.cpu._schedule import TASK_SIZE
from nbquant.cpu._target import CACHE_LINE, WIDTH


def hadamard(planner: Planner, transform: Hadamard, x: Slot, y: Slot, seed: Slot | None) -> None:
    stage = bind(_kernel, transform, stores_for((y,)), x.size, x, y, seed)
    plan_launch(planner, -(-x.size // _task_size(transform)), x.size, stage)


def _task_size(transform: Hadamard) -> int:
    return max(TASK_SIZE, transform.block)


def _formation(dtype: np.dtype) -> Formation:
    """A CPU has twice as many registers as one has float32 lanes, so a group fills half of them."""
    return Formation(1, WIDTH * 4 // COMPUTE_DTYPE[dtype].itemsize, WIDTH)


@traced_kernel
def _kernel(
    task: Lanes,
    transform: Hadamard,
    stores: Stores,
    size: Lanes,
    x: Buffer,
    y: Buffer,
    seed: Lanes | None,
) -> None:
    block, team = transform.block, _Vector(transform.block, stores, x, y, seed)
    passes, group = transform.passes(team.formation), team.formation.group
    start = task * _task_size(transform)
    stop = minimum(start + _task_size(transform), size)
    if len(passes) == 1:
        for done in loop(start, stop & -group, group):
            transform.run_group(team, passes[0], done)
        transform.run_rest(team, stop & -group, stop)
    else:
        # The first pass reads out of order, so the next block is asked for all through this one.
        per_line = CACHE_LINE // x.dtype.itemsize
        share = -(-group // (len(passes) * per_line)) * per_line
        for first in loop(start, stop, block):
            team.x, team.y = x.view(x.dtype, first), y.view(y.dtype, first)
            ahead = Variable(as_index(block))
            for step, done in _depth_first(passes, as_index(0), group):
                for line in range(0, share, per_line):
                    prefetch(team.x, ahead.get() + line, level=2)
                ahead.set(ahead.get() + share)
                transform.run_group(team, step, done)
    finish_stores(stores)


def _depth_first(passes: list[Pass], start: Lanes, group: int) -> Iterator[tuple[Pass, Lanes]]:
    """Loops over the groups of each pass, finishing each part of a block while it is in cache."""
    step, *later = passes
    stop = start + max(step.extent, group)
    for done in loop(start, stop, group):
        yield step, done
    if later:
        for part in loop(start, stop, max(later[0].extent, group)):
            yield from _depth_first(later, part, group)


class _Vector(Team):
    def __init__(
        self, block: int, stores: Stores, x: Buffer, y: Buffer, seed: Lanes | None
    ) -> None:
        super().__init__(_formation(x.dtype), x, y, seed)
        self._stores, self._is_one_pass = stores, block <= self.formation.group
        if not self._is_one_pass:
            self._kept = scratch(self.dtype, block + block // self.formation.depth)
        if seed is not None:
            words = -(-block // SIGNS_PER_WORD)
            self._signs = scratch(UINT64, words)
            for number in loop(0, words):
                self._signs.store(number, sign_word(seed, number))

    def read(self, at: Lanes, count: Lanes | None) -> Lanes:
        if not self._is_one_pass:
            return self.x.load(at, self.formation.width, count)
        with in_sequence():
            return self.x.load(at, self.formation.width, count)

    def write(self, at: Lanes, vector: Lanes, count: Lanes | None) -> None:
        with in_sequence(self._stores):
            self.y.store(at, vector, count)

    def keep(self, at: Lanes, offset: int, vector: Lanes) -> None:
        self._kept.store(self._place(at, offset), vector)

    def recall(self, at: Lanes, offset: int) -> Lanes:
        return self._kept.load(self._place(at, offset), self.formation.width)

    def _place(self, at: Lanes, offset: int) -> Lanes:
        """A gap follows each group, or the lines of a pass would compete for one set of a cache."""
        group, line = self.formation.group, self.formation.line
        return at + at // group * line + (offset + offset // group * line)

    def sign_bits(self, at: Lanes, block: int) -> Lanes:
        piece = UINT16 if self.formation.width > 8 else UINT8
        position, bits = at & block - 1 & -self.formation.width, 8 * piece.itemsize
        loaded = self._signs.view(piece).load(position // bits).to(INT32)
        return loaded >> (position % bits).to(INT32)
