"""The contract between the arithmetic and the traversals of each device."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nbquant._base.dtypes import INT64, signed
from nbquant._lanes import Lanes, Static, maximum, minimum


class Site(NamedTuple):
    """What a step knows about its elements besides their values.

    `block`, `uniform` and `operands` are the job's records of those names, now of `Lanes`.
    """

    #: Each element's position in C order, as uint64. It means something if the step is `indexed`.
    position: Lanes
    #: The values for these elements' blocks.
    block: Any = ()
    uniform: Any = ()
    #: Here an array is a whole `Buffer`.
    operands: Any = ()


class Total(NamedTuple):
    """A reduction over each block."""

    dtype: np.dtype
    #: `"min"`, `"max"` or `"add"`.
    operation: str
    #: The total of an empty block, which must leave any other as it is.
    identity: float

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

    @property
    def sketch(self) -> "Step":
        """A step with cheaper terms, for long runs. Its `resolve` gives this one's totals."""
        return self

    def resolve(self, *totals: Lanes) -> tuple[Lanes, ...]:
        return totals


class Tally(Step):
    """A step that counts into `bins` int64 totals for each block.

    Its `apply` returns pairs of an int32 bin and the int64 weight to add to it.
    """

    bins: int
    #: Whether `apply` is short enough to be compiled for several vectors at once.
    is_brief = False

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "add", 0),)


def like(record: tuple[Any, ...], fields: Iterable[Any]) -> Any:
    """A tuple of the type of `record`, named or not."""
    return tuple.__new__(type(record), fields)


def as_operand(number: float, dtype: np.dtype) -> int:
    """A float as an int, which a job can carry to any device without an allocation."""
    return int(np.array(number, dtype).view(signed(dtype)))


def from_operand(operand: Lanes, dtype: np.dtype) -> Lanes:
    """The inverse of `as_operand`, in a kernel."""
    return operand.to(signed(dtype)).view(dtype)
