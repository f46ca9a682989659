"""The traversal of the Hadamard transform, whose team is a warp."""

from contextlib import nullcontext

import numpy as np

from nbquant._arithmetic.hadamard import SIGNS_PER_WORD, Formation, Hadamard, Team, sign_word
from nbquant._base.dtypes import COMPUTE_DTYPE, INT32, INT64, UINT64
from nbquant._lanes import Buffer, Lanes, clamp, concatenate, constant, minimum, where
from nbquant._lanes.control import either, when
from nbquant.cuda._compiler import thrifty
from nbquant.cuda._emitter import VECTOR_BYTES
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

#: What a thread holds at once: half of its 64 registers.
_HELD_BYTES = 128
_WARPS = THREADS // WARP


def _formation(dtype: np.dtype) -> Formation:
    width = VECTOR_BYTES // dtype.itemsize
    return Formation(WARP, width, _HELD_BYTES // (width * COMPUTE_DTYPE[dtype].itemsize))


def values_per_cta(transform: Hadamard, dtype: np.dtype) -> int:
    return max(transform.block, _WARPS * _formation(dtype).group)


def kept_bytes(transform: Hadamard, dtype: np.dtype) -> int:
    """What a CTA sets aside between passes."""
    is_one_pass = transform.block <= _formation(dtype).group
    return 0 if is_one_pass else values_per_cta(transform, dtype) * COMPUTE_DTYPE[dtype].itemsize


@thrifty
def hadamard(
    transform: Hadamard,
    wide: bool,
    keeps_in_y: bool,
    size: Lanes,
    x: Buffer,
    y: Buffer,
    seed: Lanes | None,
) -> None:
    """`wide` promises aligned arrays. With `keeps_in_y`, `y` takes the place of shared memory."""
    per_cta = values_per_cta(transform, x.dtype)
    first = cta_index().to(INT64) * per_cta
    team = _Warp(wide, keeps_in_y, x.view(x.dtype, first), y.view(y.dtype, first), seed)
    passes, group = transform.passes(team.formation), team.formation.group
    start, stop = (thread_index() // WARP).to(INT64) * group, minimum(size - first, per_cta)
    # A branch on a warp's number is avoided where it can be: the assembler cannot tell that its
    # threads agree, and spends registers on shuffles that would work if they did not.
    if transform.block < group:
        with either(stop == per_cta) as (whole, last):
            with whole:
                transform.run_group(team, passes[0], start)
            with last:
                transform.run_rest(team, start, minimum(start + group, stop))
        return
    for number, step in enumerate(passes):
        if number:
            barrier()
        for turn in range(0, per_cta, _WARPS * group):
            with when(start < stop) if transform.block < per_cta else nullcontext():
                transform.run_group(team, step, start + turn)


class _Warp(Team):
    def __init__(
        self, wide: bool, keeps_in_y: bool, x: Buffer, y: Buffer, seed: Lanes | None
    ) -> None:
        super().__init__(_formation(x.dtype), x, y, seed)
        self._wide, self._keeps_in_y = wide, keeps_in_y
        self._rank = (thread_index() & WARP - 1).to(INT64)
        #: Where this thread's vector starts in a line.
        self._own = self._rank * self.formation.width
        self._part = VECTOR_BYTES // self.dtype.itemsize

    def read(self, at: Lanes, count: Lanes | None) -> Lanes:
        width = self.formation.width
        if count is None:
            return load(self.x, at + self._own, width, self._wide)
        return self.x.load(at + self._own, width, clamp(count - self._own, 0, width))

    def write(self, at: Lanes, vector: Lanes, count: Lanes | None) -> None:
        if count is None:
            store(self.y, at + self._own, vector, self._wide)
        else:
            self.y.store(at + self._own, vector, clamp(count - self._own, 0, vector.width))

    def keep(self, at: Lanes, offset: int, vector: Lanes) -> None:
        if self._keeps_in_y:
            return self.write(at + offset, vector, None)
        for lane, place in self._places(at, offset):
            store(shared_memory(self.dtype), place, vector[lane : lane + self._part])

    def recall(self, at: Lanes, offset: int) -> Lanes:
        if self._keeps_in_y:
            return load(self.y, at + offset + self._own, self.formation.width, self._wide)
        memory = shared_memory(self.dtype)
        parts = [load(memory, place, self._part) for _, place in self._places(at, offset)]
        return concatenate(*parts) if parts[1:] else parts[0]

    def _places(self, at: Lanes, offset: int) -> list[tuple[int, Lanes]]:
        """Widened halves take two accesses. In each, neighbours use neighbouring banks."""
        lanes = range(0, self.formation.width, self._part)
        return [(lane, at + self._rank * self._part + (offset + lane * WARP)) for lane in lanes]

    def sign_bits(self, at: Lanes, block: int) -> Lanes:
        assert self.seed is not None
        position = ((at & -self.formation.line) + self._own & block - 1).to(UINT64)
        return sign_word(self.seed, position // SIGNS_PER_WORD) >> position % SIGNS_PER_WORD

    def exchange(self, vector: Lanes, distance: int) -> tuple[Lanes, Lanes]:
        threads = distance // vector.width
        if not threads:
            return super().exchange(vector, distance)
        sign = where(self._rank & threads != 0, constant(-1, vector.dtype), 1)
        return shuffle_xor(vector, constant(threads, INT32)), sign
