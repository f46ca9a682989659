"""Scalar arithmetic inside a user's loop, which it is left to LLVM to vectorize."""

from nbquant._lanes import Emitter


class VectorizableEmitter(Emitter):
    """Emits only portable instructions on scalars, and no branch."""

    # Each level of a search would wait for a gather, which costs more than these comparisons.
    most_compared = 31
