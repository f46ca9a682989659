"""The geometry of Dask's chunks: cutting them to suit the blocks, and visiting each."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.array.utils import meta_from_array

from nbquant._base.blocks import Granularity

#: Where a chunk, or its part of the scales, starts and stops along each axis.
Place: TypeAlias = Sequence[tuple[int, int]]
Index: TypeAlias = tuple[Any, ...]

#: How many results one task merges.
_FAN_IN = 8


def check_call(name: str, x: Any, out: Any = None) -> None:
    if out is not None:
        raise TypeError("out must be None for a Dask array, whose result is lazy")
    if isinstance(meta_from_array(x), np.ma.MaskedArray):
        raise TypeError(f"{name} must not have masked chunks: call dask.array.ma.filled")
    if math.isnan(x.size):
        raise ValueError(f"{name} must have chunks of known sizes: call compute_chunk_sizes()")


def map_rows(function: Callable[..., Any], name: str, x: Any, out: Any, **options: Any) -> Any:
    """Applies `encode` or `decode` to whole rows: chunks along the last axis are joined."""
    check_call(name, x, out)
    no_rows = np.zeros((0, x.shape[-1]) if x.ndim else (), x.dtype)
    sample = function(no_rows, **options)
    x = x.rechunk({-1: -1})
    return x.map_blocks(
        functools.partial(_rows_of_chunk, function, options),
        chunks=(*x.chunks[:-1], sample.shape[-1:]),
        meta=meta_from_array(x, dtype=sample.dtype),
    )


def _rows_of_chunk(
    function: Callable[..., Any], options: dict[str, Any], chunk: Any, block_info: Any = None
) -> Any:
    try:
        return function(chunk, **options)
    except ValueError as error:
        start = tuple(start for start, _ in block_info[0]["array-location"])
        raise ValueError(f"in the chunk that starts at index {start}, {error}") from None


def map_chunks(function: Callable[..., Any], x: Any, granularity: Granularity, shared: Any) -> Any:
    """Calls `function(chunk, shared, its place)` lazily.

    The result has the chunks of `x`.
    """
    # A call on no values checks the other arguments now, rather than on a worker.
    nowhere = [{"array-location": [(0, 0)] * x.ndim}]
    on_chunk = functools.partial(_map_chunk, function)
    sample = on_chunk(np.zeros((0,) * x.ndim, x.dtype), shared, nowhere)
    result = _cut_at_blocks(x, granularity).map_blocks(
        on_chunk,
        dask.delayed(shared, pure=True, traverse=False),
        meta=meta_from_array(x, dtype=sample.dtype),
    )
    return result.rechunk(x.chunks)


def _map_chunk(
    function: Callable[..., Any], chunk: Any, shared: Any, block_info: Any = None
) -> Any:
    return function(chunk, shared, block_info[0]["array-location"])


def reduce_chunks(
    function: Callable[..., Any],
    merge: Callable[[Any, Any], Any],
    x: Any,
    granularity: Granularity,
    *per_block: np.ndarray,
) -> list[tuple[Index, Any]]:
    """Computes `function(chunk, *its part of per_block)`, and merges the results of like blocks.

    Returns each merged result after the index of its scales.
    """
    x = _cut_at_blocks(x, granularity)
    places = itertools.product(
        *(itertools.pairwise(itertools.accumulate(sizes, initial=0)) for sizes in x.chunks)
    )
    by_blocks = defaultdict(list)
    for place, chunk in zip(places, x.to_delayed().flat, strict=True):
        blocks = _blocks_at(granularity, place)
        parts = (array[_index(blocks)] for array in per_block)
        by_blocks[blocks].append(dask.delayed(function)(chunk, *parts))
    merged = dask.compute(*(_merge_tree(merge, results) for results in by_blocks.values()))
    return list(zip(map(_index, by_blocks), merged, strict=True))


def reduce_rows(function: Callable[..., Any], merge: Callable[[Any, Any], Any], x: Any) -> Any:
    """Computes `function` of chunks of whole rows, and merges all the results."""
    check_call("x", x)
    chunks = (x.rechunk({-1: -1}) if x.ndim else x).to_delayed().flat
    return _merge_tree(merge, [dask.delayed(function)(chunk) for chunk in chunks]).compute()


def _merge_tree(merge: Callable[[Any, Any], Any], results: list[Any]) -> Any:
    while len(results) > 1:
        groups = (results[i : i + _FAN_IN] for i in range(0, len(results), _FAN_IN))
        results = [dask.delayed(functools.reduce)(merge, group) for group in groups]
    return results[0]


def _cut_at_blocks(x: Any, granularity: Granularity) -> Any:
    """Splits chunks until, along each axis, each lies within one block or holds only whole ones.

    Nothing is joined, so no data moves between workers.
    """
    chunks = []
    for sizes, length in zip(x.chunks, granularity.lengths(x.shape), strict=True):
        *inner, end = itertools.accumulate(sizes)
        cuts = {0, *inner, end}
        if length is not None:
            cuts |= {at - at % length for at in inner}
            cuts |= {min(at + -at % length, end) for at in inner}
        chunks.append(tuple(np.diff(sorted(cuts)).tolist()) or (0,))
    return x.rechunk(tuple(chunks))


def _blocks_at(granularity: Granularity, place: Place) -> tuple[tuple[int, int], ...]:
    """Where the scales of a chunk from `_cut_at_blocks` start and stop, along each axis."""
    lengths = granularity.lengths(tuple(stop for _, stop in place))
    return tuple(
        (0, 1) if length is None else (start // length, -(-stop // length))
        for (start, stop), length in zip(place, lengths, strict=True)
        if length is not None or granularity.block is not None
    )


def _index(place: Place) -> Index:
    return (*itertools.starmap(slice, place), ...)
