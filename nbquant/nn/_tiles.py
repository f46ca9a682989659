"""Register tiles: the innermost loop of the layers, for each instruction set."""

from typing import Any, NamedTuple

import numpy as np

from nbquant._dtypes import INT8, INT32, UINT8
from nbquant._lanes import Buffer, Lanes, Static, current_emitter, static
from nbquant.cpu._target import FEATURES

INT16 = np.dtype(np.int16)


class Path(NamedTuple):
    """One way to add exact products of small integers to int32 lanes.

    `vpdpbusd` multiplies bytes, four to a lane. The other paths widen the codes to int16 first, two
    to a lane: AVX2's instruction for bytes, `vpmaddubsw`, saturates its sums at 32767.
    """

    name: str
    #: The CPU feature that it needs.
    feature: str | None
    #: The number of int32 lanes in a vector, and of vectors in a row of the widest tile.
    width: int
    vectors: int
    #: The dtypes that the activations and the weights are multiplied in.
    operands: tuple[np.dtype, np.dtype]
    intrinsic: str | None

    @property
    def depth(self) -> int:
        """How many products go into a lane at once."""
        return 4 // self.operands[0].itemsize

    def add_products(self, sums: Lanes, x: Lanes, w: Lanes) -> Lanes:
        """Adds to each lane the products of its `depth` neighbouring elements of `x` and `w`."""
        if self.intrinsic is None:
            products = x.to(INT32) * w.to(INT32)
            return sums + (products[0::2] + products[1::2])
        call, result = current_emitter().call, sums.value.type
        if self.depth == 4:
            return Lanes(call(self.intrinsic, result, sums.value, x.value, w.value), INT32)
        return sums + Lanes(call(self.intrinsic, result, x.value, w.value), INT32)


#: The paths that this CPU can run, the fastest first.
PATHS = tuple(
    path
    for path in (
        Path("avx512_vnni", "avx512vnni", 16, 4, (UINT8, INT8), "llvm.x86.avx512.vpdpbusd.512"),
        Path("avx_vnni", "avxvnni", 8, 2, (UINT8, INT8), "llvm.x86.avx512.vpdpbusd.256"),
        Path("avx512", "avx512bw", 16, 4, (INT16, INT16), "llvm.x86.avx512.pmaddw.d.512"),
        Path("avx2", "avx2", 8, 2, (INT16, INT16), "llvm.x86.avx2.pmadd.wd"),
        Path("portable", None, 4, 2, (INT16, INT16), None),
    )
    if path.feature is None or path.feature in FEATURES
)


def fastest_path() -> Path:
    return PATHS[0]


@static
class Tile(Static):
    """Sums for `rows` output pixels and `vectors` vectors of channels, all in registers."""

    path: Path
    vectors: int

    # Six rows of the widest tile leave a register for each vector of weights, and one to spare.
    rows = 6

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
        self, sums: Any, patches: Buffer, reads: list[Lanes], panels: Buffer, step: Lanes
    ) -> tuple[Lanes, ...]:
        """Adds the products of one step. `reads` is where each row's activations are."""
        length = self.path.width * self.depth
        weights = [
            panels.load((step * self.vectors + v) * length, length) for v in range(self.vectors)
        ]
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
    def depth(self) -> int:
        return self.path.depth

    def _add(self, total: Lanes, patches: Buffer, read: Lanes, vector: int, w: Lanes) -> Lanes:
        x = patches.view(INT32, read).load(0).broadcast(total.width).view(patches.dtype)
        return self.path.add_products(total, x, w)


@static
class DepthwiseTile(Tile):
    """Each channel reads its own activation, and a step is one tap. It also serves floats."""

    def _add(self, total: Lanes, patches: Buffer, read: Lanes, vector: int, w: Lanes) -> Lanes:
        x = patches.load(read + vector * total.width, total.width)
        # LLVM sees that integer factors are narrow, and multiplies them as int16.
        return total + x.to(total.dtype) * w.to(total.dtype)
