"""The arrays and the records in which work is handed to a device."""

from typing import Any, NamedTuple, TypeAlias

from nbquant._arithmetic.step import Step
from nbquant._base.blocks import Order

#: A NumPy array, or a device's array with the same `shape`, `strides`, `dtype`, `ndim`, `size`,
#: `flags.c_contiguous`, `flags.writeable`, `transpose`, `reshape` and `view`.
Array: TypeAlias = Any


class Job(NamedTuple):
    """A step and its operands. Every array is dense, in the memory order of the job's grid.

    The last three are named tuples of the step's choosing, which it finds again in its `Site`.
    """

    step: Step
    #: One value for each element.
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...] = ()
    #: Arrays with one value for each block, or None.
    per_block: tuple[Array | None, ...] = ()
    #: Arrays of one value, 64-bit ints, or None. A param of one value may stay on the host.
    uniform: tuple[Array | int | None, ...] = ()
    #: Ints, and arrays that the step gets whole: what a format or a scheme does not compile in.
    operands: tuple[Array | int, ...] = ()


class Bags(NamedTuple):
    """The arguments of `embedding_bag`. The arrays are dense, with one axis."""

    indices: Array
    offsets: Array
    weights: Array | None
    mean: bool


def memory_order(array: Array) -> Order:
    if array.flags.c_contiguous:
        return None
    strides = array.strides
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))


def is_dense(array: Array, order: Order) -> bool:
    return bool((array if order is None else array.transpose(order)).flags.c_contiguous)


def from_memory_order(array: Array, order: Order) -> Array:
    """The inverse of `array.transpose(order)`."""
    if order is None:
        return array
    return array.transpose(tuple(order.index(axis) for axis in range(len(order))))
