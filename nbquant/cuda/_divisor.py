"""Division of indices by a number that is known at the launch. A GPU has no integer divider."""

from typing import Any, NamedTuple

from nbquant._dtypes import UINT64
from nbquant._lanes import Lanes
from nbquant.cuda._target import multiply_high


class Divisor(NamedTuple):
    """Its fields are ints on the host and `Lanes` in a kernel, like those of every plan."""

    value: Any
    multiplier: Any
    shift: Any

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        multiplier = -(-(1 << 63 + shift) // value)
        # Its top bit is always set, and operands are signed.
        return cls(value, multiplier - (1 << 64), shift)

    def divide(self, n: Lanes) -> tuple[Lanes, Lanes]:
        """`divmod(n, value)`, exact for every int64 that is not negative."""
        product = multiply_high(n << 1, self.multiplier).view(UINT64)
        quotient = (product >> self.shift.view(UINT64)).view(n.dtype)
        return quotient, n - quotient * self.value


def unravel(number: Lanes, lengths: list[Divisor]) -> list[Lanes]:
    """The C-order coordinates of `number` in a box. The first length is not needed."""
    coordinates: list[Lanes] = []
    for length in reversed(lengths[1:]):
        number, coordinate = length.divide(number)
        coordinates.insert(0, coordinate)
    return [number, *coordinates]
