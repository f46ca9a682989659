"""The record of what a CPU can do. `_x86` and `_arm` fill it in: nothing else reads features."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from llvmlite import ir

from nbquant._base.dtypes import INT16
from nbquant._lanes import Emitter


class Intrinsic(NamedTuple):
    """An instruction that only some CPUs have."""

    name: str
    #: The CPU features that it needs.
    needs: tuple[str, ...]
    result: Any
    operands: tuple[Any, ...]

    def __call__(self, emitter: Emitter, *operands: Any) -> Any:
        return emitter.call(self.name, self.result, *operands)


class DotProduct(NamedTuple):
    """One way to add exact products of small integers to int32 lanes."""

    name: str
    #: The number of int32 lanes in a vector, and of vectors in a row of the widest register tile.
    width: int
    vectors: int
    #: The dtypes that the activations and the weights are multiplied in.
    operands: tuple[np.dtype, np.dtype]
    #: The name of an intrinsic. One for bytes also takes the sums, and adds to them.
    intrinsic: str | None
    #: That of one that adds two products of an unsigned and a signed byte, and saturates at int16.
    pairs: str | None = None

    @property
    def depth(self) -> int:
        """How many products go into a lane at once."""
        return 4 // self.operands[0].itemsize

    @property
    def saturates(self) -> bool:
        """Whether it multiplies by `pairs`, whose sum of two large products is cut off."""
        return self.pairs is not None and self.depth == 4


class FloatMode(NamedTuple):
    """The register that says how a thread rounds, and whether it flushes subnormals to zero."""

    read: Callable[[Emitter], Any]
    write: Callable[[Emitter, Any], None]
    #: The bits that are settings, not flags, and their values for IEEE 754's defaults.
    settings: int
    default: int


class Target:
    """A CPU that has only what LLVM can build for any. `features` is as in `"+avx2,-fma"`."""

    #: How many values a kernel handles at a time.
    width = 8
    #: Whether it has instructions for float16.
    converts_half = False
    #: The most 32-bit entries that `permute` picks from.
    table_lanes = 0
    #: Whether a huge output is written faster around the caches than through them.
    streams = True
    float_mode: FloatMode | None = None

    #: All that any CPU of the architecture has. The products are listed fastest first.
    INTRINSICS: ClassVar[tuple[Intrinsic, ...]] = ()
    DOT_PRODUCTS: ClassVar[tuple[DotProduct, ...]] = ()

    def __init__(self, name: str, features: str) -> None:
        self.name = name
        self.features = features

    def has(self, feature: str) -> bool:
        return False

    def signature(self, name: str) -> Any:
        """That of an intrinsic of this architecture, or None unless this CPU has it."""
        for intrinsic in self.INTRINSICS:
            if intrinsic.name == name and all(map(self.has, intrinsic.needs)):
                return ir.FunctionType(intrinsic.result, intrinsic.operands)
        return None

    @cached_property
    def dot_products(self) -> tuple[DotProduct, ...]:
        """Those that this CPU can run, the fastest first."""
        own = (p for p in self.DOT_PRODUCTS if p.intrinsic and self.signature(p.intrinsic))
        return *own, DotProduct("portable", 4, 2, (INT16, INT16), None)

    def permute(self, emitter: Emitter, table: Any, index: Any) -> Any:
        """`Emitter.permute` for `table_lanes` int32 entries or fewer, and `width` indices."""
        raise NotImplementedError

    @property
    def packs(self) -> bool:
        """`Emitter.packs`."""
        return False

    def saturate(self, emitter: Emitter, words: Any, bits: int, signed: bool) -> Any:
        """`Emitter.saturate`, or None where LLVM does as well by itself."""
        return None

    def narrow_bfloat16(self, emitter: Emitter, x: Any, portable: Callable[[], Any]) -> Any:
        """`Emitter.narrow` for bfloat16."""
        return portable()
