"""The contract between the arithmetic and the traversals of each device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbquant._dtypes import INT64, UINT64, signed
from nbquant._lanes import Lanes, Static, constant, maximum, minimum, traced


class Site(NamedTuple):
    """What a step knows about its elements besides their values."""

    #: The job's `per_block` values for these elements, then its `uniform` ones. Any may be None.
    params: tuple[Any, ...]
    #: Each element's position in C order, as uint64. It means something if the step is `indexed`.
    position: Lanes
    #: The job's `operands`: ints as int64 scalars, and arrays as whole `Buffer`s.
    operands: tuple[Any, ...] = ()


class Total(NamedTuple):
    """A reduction over each block."""

    dtype: np.dtype
    #: `"min"`, `"max"` or `"add"`.
    operation: str
    identity: float = 0

    def combine(self, a: Lanes, b: Lanes) -> Lanes:
        return _OPERATIONS[self.operation](a, b)


_OPERATIONS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "min": minimum,
    "max": maximum,
    "add": Lanes.__add__,
}


class Step(Static):
    """The work on each element of a job. A device supplies the loop around it."""

    @property
    def indexed(self) -> bool:
        """Whether the step reads `Site.position`."""
        return False

    @property
    def totals(self) -> tuple[Total, ...]:
        return ()

    #: `apply(site, *inputs)` returns a value for each output, then a term for each total.
    apply: Callable[..., tuple[Any, ...]]


class Tally(Step):
    """A step that counts into `bins` int64 totals for each block.

    Its `apply` returns pairs of an int32 bin and the int64 weight to add to it.
    """

    bins: int
    #: Whether `apply` is short enough to be compiled for several vectors at once.
    is_brief = False

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "add"),)


def as_operand(number: float, dtype: np.dtype) -> int:
    """A float as an int, which a job can carry to any device without an allocation."""
    return int(np.array(number, dtype).view(signed(dtype)))


def from_operand(operand: Lanes, dtype: np.dtype) -> Lanes:
    """The inverse of `as_operand`, in a kernel."""
    return operand.to(signed(dtype)).view(dtype)


@traced
def locate_row(axes: Any, row: Lanes) -> tuple[Lanes, Lanes]:
    """The first block, and the C-order index of the first element, of a row of a `Grid`.

    A row runs along the last of `axes`.
    """
    row = row.to(UINT64)
    block = index = constant(0, UINT64)
    for position in reversed(range(len(axes) - 1)):
        length, size, block_stride, index_stride = (n.to(UINT64) for n in axes[position])
        row, coordinate = (row // length, row % length) if position else (row, row)
        block += coordinate // size * block_stride
        index += coordinate * index_stride
    return block.to(INT64), index.to(INT64)
