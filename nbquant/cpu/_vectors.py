"""Cuts and joins LLVM's vectors, for instructions that take one register at a time."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from nbquant._lanes import Emitter
from nbquant._lanes.intrinsics import I32


def lane_indices(lanes: Sequence[int]) -> Any:
    return ir.VectorType(I32, len(lanes))(list(lanes))


def vectors_of(emitter: Emitter, value: Any, width: int) -> list[Any]:
    """The value cut into vectors of `width` lanes, or none if it does not fill them."""
    count = value.type.count if isinstance(value.type, ir.VectorType) else 1
    parts = [] if count % width else [range(at, at + width) for at in range(0, count, width)]
    return [emitter.builder.shuffle_vector(value, value, lane_indices(part)) for part in parts]


def joined(emitter: Emitter, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = joined(emitter, vectors[:half]), joined(emitter, vectors[half:])
    return emitter.builder.shuffle_vector(low, high, lane_indices(range(2 * low.type.count)))
