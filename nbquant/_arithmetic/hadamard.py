"""The Walsh-Hadamard transform, for a team of lanes that each device supplies.

Values are scaled first, so no partial sum is larger than the largest result. The butterflies then
go from the longest distance to the shortest, however they are grouped into passes, so every team
gets the same bits. That order also leaves the last pass to write neighbouring values.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from nbquant._base.dtypes import COMPUTE_DTYPE, UINT64, unsigned
from nbquant._lanes import Buffer, Lanes, Static, constant, minimum, static
from nbquant._lanes.control import loop
from nbquant._lanes.values import add_exact_product

#: As float32, a block this long fills the 64 KiB of shared memory that most GPUs can give a CTA.
LARGEST_BLOCK = 1 << 14
SIGNS_PER_WORD = 64


def sign_word(seed: Lanes, number: Lanes) -> Lanes:
    """That output of SplitMix64, from 0. Users store rotated weights, so this can never change."""
    state = seed.to(UINT64) + (number.to(UINT64) + 1) * 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


class Formation(NamedTuple):
    """How a team holds values: each of its `members` has `depth` vectors of `width` lanes."""

    members: int
    width: int
    depth: int

    @property
    def line(self) -> int:
        """The neighbouring values in one vector of each member."""
        return self.members * self.width

    @property
    def group(self) -> int:
        """All the values that the team holds at once."""
        return self.line * self.depth


class Team(ABC):
    """Lanes that work on one line at a time. A position `at` is that of a line's first value."""

    def __init__(self, formation: Formation, x: Buffer, y: Buffer, seed: Lanes | None) -> None:
        """`x` and `y` start with a block, and may be the same memory."""
        self.formation, self.x, self.y, self.seed = formation, x, y, seed
        self.dtype: np.dtype = COMPUTE_DTYPE[x.dtype]

    @abstractmethod
    def read(self, at: Lanes, count: Lanes | None) -> Lanes:
        """This member's part of a line of `x`, of which only `count` values may exist."""

    @abstractmethod
    def write(self, at: Lanes, vector: Lanes, count: Lanes | None) -> None:
        """The same for `y`."""

    @abstractmethod
    def keep(self, at: Lanes, offset: int, vector: Lanes) -> None:
        """Sets the line `at + offset` aside for the next pass. Those two have no bit in common."""

    @abstractmethod
    def recall(self, at: Lanes, offset: int) -> Lanes:
        """What was kept there."""

    @abstractmethod
    def sign_bits(self, at: Lanes, block: int) -> Lanes:
        """An integer with the bits of `sign_word`, from that of this member's first lane on."""

    def exchange(self, vector: Lanes, distance: int) -> tuple[Lanes, Lanes]:
        """The value `distance` away in the line, and -1 if that comes first or else 1.

        This serves distances within a vector, so a team of several members extends it.
        """
        lanes = range(vector.width)
        signs = constant([-1.0 if lane & distance else 1.0 for lane in lanes], vector.dtype)
        return vector[[lane ^ distance for lane in lanes]], signs


class Pass(NamedTuple):
    """The butterflies within each run of `extent` values, on lines that are `stride` apart."""

    extent: int
    stride: int


@static
class Hadamard(Static):
    block: int
    #: Whether a seed's signs come after the butterflies, not before.
    inverse: bool

    def passes(self, formation: Formation) -> list[Pass]:
        """Each must be done with a block before the next starts on it."""
        extent, passes = self.block, []
        while extent > formation.group:
            passes.append(Pass(extent, extent // formation.depth))
            extent //= formation.depth
        return [*passes, Pass(extent, formation.line)]

    def run_group(self, team: Team, step: Pass, done: Lanes) -> None:
        """Takes the group that follows `done` values of a pass."""
        line, depth = team.formation.line, team.formation.depth
        within = done & step.stride * depth - 1 & -team.formation.group
        self._run(
            team, step, done - within + within // depth if step.stride > line else done, depth
        )

    def run_rest(self, team: Team, start: Lanes, stop: Lanes) -> None:
        """Takes the last blocks of an array, which do not fill a group."""
        line = team.formation.line
        if self.block < team.formation.group:
            length = max(self.block, line)
            for at in loop(start, stop, length):
                count = minimum(stop - at, line) if self.block < line else None
                self._run(team, Pass(self.block, line), at, length // line, count)

    def _run(
        self, team: Team, step: Pass, at: Lanes, lines: int, count: Lanes | None = None
    ) -> None:
        offsets = range(0, lines * step.stride, step.stride)
        if step.extent == self.block:
            vectors = [team.read(at + offset, count) for offset in offsets]
            vectors = [self._scaled(team, at + o, v) for o, v in zip(offsets, vectors, strict=True)]
        else:
            vectors = [team.recall(at, offset) for offset in offsets]
        for distance in _halvings(step.extent // step.stride):
            vectors = [
                vectors[i ^ distance] - vector if i & distance else vector + vectors[i ^ distance]
                for i, vector in enumerate(vectors)
            ]
        for offset, vector in zip(offsets, vectors, strict=True):
            if step.extent > team.formation.group:
                team.keep(at, offset, vector)
            else:
                team.write(at + offset, self._finished(team, at + offset, vector), count)

    def _scaled(self, team: Team, at: Lanes, vector: Lanes) -> Lanes:
        scale = math.sqrt(1 / self.block)
        is_plain = team.seed is None or self.inverse
        return vector * (scale if is_plain else self._signed(team, at, scale))

    def _finished(self, team: Team, at: Lanes, vector: Lanes) -> Lanes:
        for distance in _halvings(min(self.block, team.formation.line)):
            partner, sign = team.exchange(vector, distance)
            vector = add_exact_product(vector, sign, partner)
        return vector * self._signed(team, at, 1) if self.inverse else vector

    def _signed(self, team: Team, at: Lanes, magnitude: float) -> Lanes:
        # With `where`, the assembler for sm_120 runs out of predicate registers and fails.
        word, top = unsigned(team.dtype), 8 * team.dtype.itemsize - 1
        shifts = constant([top - lane % self.block for lane in range(team.formation.width)], word)
        signs = team.sign_bits(at, self.block).to(word) << shifts & 1 << top
        return (signs | constant(magnitude, team.dtype).bits).view(team.dtype)


def _halvings(length: int) -> list[int]:
    """The distances of the butterflies among that many values."""
    return [length >> shift for shift in range(1, length.bit_length())]
