"""The rotation that spreads outliers over a block before it is quantized."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nbquant._arithmetic.hadamard import LARGEST_BLOCK, Hadamard
from nbquant._arithmetic.rounding import checked_seed
from nbquant._backend.device import Device
from nbquant._backend.job import Array, memory_order
from nbquant._backend.planner import Planner, Slot
from nbquant._base import checks
from nbquant._base.blocks import Shape
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayLike, ArrayT, Integer, Out
from nbquant._interop.arrays import Source, lazy_version

#: A result whose blocks have gaps is made this many values at a time: few enough to stay in a
#: CPU's cache, or enough to outlast a GPU's launches.
_HOST_SLAB_SIZE, _GPU_SLAB_SIZE = 1 << 17, 1 << 22


@eager
def hadamard(
    x: ArrayLike[ArrayT],
    block: Integer,
    *,
    seed: Integer | None = None,
    inverse: bool = False,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """The orthonormal Walsh-Hadamard transform of each run of `block` values along the last axis.

    Each run is multiplied by `scipy.linalg.hadamard(block) / sqrt(block)`. A `seed`, from 0 to
    `2**64 - 1`, first flips signs: that of value `i` of every run if bit `i % 64` is set in output
    `i // 64` of SplitMix64, in this and every later release. `inverse` undoes the call with the
    same `seed`. Without a seed nothing is flipped, and the transform is its own inverse.

    Returns an array of the shape and dtype of `x`, lazily if `x` is a Dask array. `out` may be `x`.
    Raises `ValueError` unless `block` is a power of two, up to 16384, that divides the last axis.

    >>> nq.hadamard([8.0, 0.0, 0.0, 2.0], 4)
    array([5., 3., 3., 5.])
    >>> y = nq.hadamard([8.0, 0.0, 0.0, 2.0], 4, seed=1)
    >>> nq.hadamard(y, 4, seed=1, inverse=True) == [8, 0, 0, 2]
    array([ True,  True,  True,  True])
    """
    block, inverse = checks.integer("block", block), checks.flag("inverse", inverse)
    if not 0 < block <= LARGEST_BLOCK or block & block - 1:
        raise ValueError(f"block must be a power of two from 1 to {LARGEST_BLOCK}, not {block}")
    seed = None if seed is None else checked_seed(seed)
    if lazy := lazy_version(x):
        return lazy.map_rows(hadamard, "x", x, out, block=block, seed=seed, inverse=inverse)
    source = Source("x", x, dense=False)
    if not source.array.ndim:
        raise ValueError("x must have at least one axis, not shape ()")
    if (columns := source.array.shape[-1]) % block:
        raise ValueError(f"x must have a multiple of block={block} columns, not {columns}")
    y = source.strided_result(out)
    if y.size:
        # Kernels take signed words.
        word = None if seed is None else seed - (seed >> 63 << 64)
        transform = Hadamard(block, inverse and seed is not None)
        _transform(source.device, transform, source.array, y, word)
    return source.deliver(y, out)


def _transform(device: Device, transform: Hadamard, x: Array, y: Array, seed: int | None) -> None:
    """The arrays have any strides, and are either the same view or apart."""
    if order := memory_order(y):
        order = (*(axis for axis in order if axis != y.ndim - 1), y.ndim - 1)
        x, y = x.transpose(order), y.transpose(order)
    settings = (transform, seed is None)
    if y.flags.c_contiguous and y.dtype.isnative:
        if not x.flags.c_contiguous:
            device.copy(y, x)
            x = y
        device.perform(_plan, settings, x, y, seed)
        return
    most = _HOST_SLAB_SIZE if device.is_host else _GPU_SLAB_SIZE
    for index in _slabs(x.shape, most):
        slab = device.clone(x[index])
        device.perform(_plan, settings, slab, slab, seed)
        device.copy(y[index], slab)


def _plan(
    planner: Planner, transform: Hadamard, _: bool, x: Slot, y: Slot, seed: Slot | None
) -> None:
    planner.hadamard(transform, x, y, seed)


def _slabs(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts an array into parts of `most` values or fewer. A row is cut at multiples of that."""
    length, *inner = shape
    size = math.prod(inner)
    step = max(most // size, 1)
    for start in range(0, length, step):
        for rest in _slabs(tuple(inner), most) if size > most else [()]:
            yield slice(start, start + step), *rest
