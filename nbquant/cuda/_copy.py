"""Copies between arrays with any strides."""

from typing import Any, NamedTuple

from nbquant._base.blocks import Shape
from nbquant._base.dtypes import INT64
from nbquant._lanes import Buffer, Lanes, constant
from nbquant.cuda._control import each_thread
from nbquant.cuda._divisor import Divisor, unravel
from nbquant.cuda._target import load, store


class Stride(NamedTuple):
    """An axis, and the elements from one index to the next in each array."""

    length: Divisor
    destination: Any
    source: Any


def strides_of(
    shape: Shape, itemsize: int, destination: Shape, source: Shape
) -> tuple[Stride, ...]:
    """From strides in bytes. The axes are in the destination's order, so that stores coalesce."""
    axes = zip(shape, destination, source, strict=True)
    strides = [Stride(Divisor.of(n), a // itemsize, b // itemsize) for n, a, b in axes if n > 1]
    return tuple(sorted(strides, key=lambda axis: -abs(axis.destination)))


def copy(size: Lanes, strides: tuple[Stride, ...], destination: Buffer, source: Buffer) -> None:
    for element in each_thread(size):
        to = at = constant(0, INT64)
        coordinates = unravel(element, [axis.length for axis in strides])
        for axis, coordinate in zip(strides, coordinates, strict=False):
            to += coordinate * axis.destination
            at += coordinate * axis.source
        store(destination, to, load(source, at))
