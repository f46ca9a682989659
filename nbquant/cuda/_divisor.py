"""Division of indices by a number that is known at the launch. A GPU has no integer divider."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbquant._base.dtypes import INT32, unsigned
from nbquant._lanes import Lanes
from nbquant.cuda._target import multiply_high


class Divisor(NamedTuple):
    """Its fields are ints on the host and `Lanes` in a kernel, like those of every plan."""

    value: Any
    shift: Any
    multiplier32: Any
    multiplier64: Any

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        # A multiplier's top bit is always set, and operands are signed.
        multipliers = (-(-(1 << bits - 1 + shift) // value) - (1 << bits) for bits in (32, 64))
        return cls(value, shift, *multipliers)

    def divide(self, n: Lanes) -> tuple[Lanes, Lanes]:
        """`divmod(n, value)`, exact for every int32 or int64 that is not negative."""
        multiplier = self.multiplier32 if n.dtype == INT32 else self.multiplier64
        product = multiply_high((n << 1).bits, multiplier.bits.broadcast(n.width))
        quotient = (product >> self.shift.view(unsigned(n.dtype))).view(n.dtype)
        return quotient, n - quotient * self.value


def unravel(number: Lanes, lengths: Sequence[Divisor]) -> list[Lanes]:
    """The C-order coordinates of `number` in a box. The first length is not needed."""
    coordinates: list[Lanes] = []
    for length in reversed(lengths[1:]):
        number, coordinate = length.divide(number)
        coordinates.insert(0, coordinate)
    return [number, *coordinates]
