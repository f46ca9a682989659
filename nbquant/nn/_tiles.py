"""Register tiles: the innermost loop of the layers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbquant._base.dtypes import INT32
from nbquant._lanes import Buffer, Lanes, Static, static
from nbquant.cpu._capabilities import DotProduct
from nbquant.cpu._target import TARGET
from nbquant.nn._dots import add_products

#: So many rows of the widest tile leave a register for each vector of weights, and one to spare.
TALLEST = 6


def fastest_path() -> DotProduct:
    return TARGET.dot_products[0]


def panels_of(
    items: np.ndarray, outputs: int, count: int, width: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """The full panels along the last axis, then one that has only the outputs that are left.

    A panel interleaves the `count` items of each of `width` outputs. Each slice of the outputs
    comes with a view of shape `(..., panels, outputs, count)`.
    """
    full, left = divmod(outputs, width)
    for first, panels, own in (0, full, width), (full * width, 1, left):
        stop = first + panels * own
        part = items[..., first * count : stop * count]
        view = part.reshape(*items.shape[:-1], panels, count, own)
        yield slice(first, stop), view.swapaxes(-1, -2)


@static
class Tile(Static):
    """Sums for `rows` output pixels and `vectors` vectors of channels, all in registers."""

    path: DotProduct
    vectors: int

    @property
    def rows(self) -> int:
        return TALLEST

    @property
    def columns(self) -> int:
        return self.vectors * self.path.width

    @property
    def depth(self) -> int:
        """How many weights of each channel a step uses."""
        return 1

    def counts(self, columns: int, length: int) -> tuple[int, int]:
        """The panels, and the steps in each, that a matrix of weights takes."""
        return -(-columns // self.columns), -(-length // self.depth)

    def advance(
        self, sums: Any, patches: Buffer, reads: list[Lanes], panels: Buffer, lane: Lanes
    ) -> tuple[Lanes, ...]:
        """Adds the products of one step. `reads` is where each row's activations are.

        The step's weights begin at `lane`. Past a narrow panel's columns, the sums mean nothing.
        """
        length = self.path.width * self.depth
        weights = [panels.load(lane * self.depth + v * length, length) for v in range(self.vectors)]
        return tuple(
            self._add(sums[row * self.vectors + vector], patches, read, vector, w)
            for row, read in enumerate(reads)
            for vector, w in enumerate(weights)
        )

    def _add(self, total: Lanes, patches: Buffer, read: Lanes, vector: int, w: Lanes) -> Lanes:
        raise NotImplementedError


@static
class DenseTile(Tile):
    """Every channel reads the same activations."""

    @property
    def rows(self) -> int:
        """Widening pairs takes two more registers, which AVX2 lacks."""
        return 4 if self.path.saturates and self.vectors == 2 else TALLEST

    @property
    def depth(self) -> int:
        return self.path.depth

    def _add(self, total: Lanes, patches: Buffer, read: Lanes, vector: int, w: Lanes) -> Lanes:
        x = patches.view(INT32, read).load(0).broadcast(total.width).view(patches.dtype)
        return add_products(self.path, total, x, w.to(self.path.operands[1]))


@static
class DepthwiseTile(Tile):
    """Each channel reads its own activation, and a step is one tap. It also serves floats."""

    def _add(self, total: Lanes, patches: Buffer, read: Lanes, vector: int, w: Lanes) -> Lanes:
        x = patches.load(read + vector * total.width, total.width)
        # LLVM sees that integer factors are narrow, and multiplies them as int16.
        return total + x.to(total.dtype) * w.to(total.dtype)
