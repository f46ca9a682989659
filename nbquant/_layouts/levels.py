"""What the codes of a layout stand for, before they are scaled."""

from typing import ClassVar

import numpy as np

from nbquant._base.dtypes import FLOAT32, INT8, INT32
from nbquant._lanes import Lanes, Static, Table, clamp, constant, fma, rint, static
from nbquant._layouts.layout import Header, Layout


class Levels(Static):
    lowest: int
    highest: int

    def of(self, code: Lanes) -> Lanes:
        """The level of a uint8 code, as float32."""
        raise NotImplementedError

    def code(self, x: Lanes) -> Lanes:
        """That of the level nearest to `x`, as int32."""
        raise NotImplementedError

    def near(self, x: Lanes) -> Lanes:
        """The level nearest to `x`, or one that is almost as near."""
        raise NotImplementedError


@static
class Integers(Levels):
    """Code 0 is the lowest."""

    lowest: int
    highest: int

    def of(self, code: Lanes) -> Lanes:
        return code.to(FLOAT32) + self.lowest if self.lowest else code.to(FLOAT32)

    def code(self, x: Lanes) -> Lanes:
        return self.near(x).to(INT32) - self.lowest

    def near(self, x: Lanes) -> Lanes:
        return rint(clamp(x, self.lowest, self.highest))


def centered(bits: int) -> Integers:
    return Integers(-(1 << bits - 1), (1 << bits - 1) - 1)


def from_zero(bits: int) -> Integers:
    return Integers(0, (1 << bits) - 1)


@static
class Signed(Integers):
    """A code is its level, as a signed byte."""

    def of(self, code: Lanes) -> Lanes:
        return code.view(INT8).to(FLOAT32)

    def code(self, x: Lanes) -> Lanes:
        return self.near(x).to(INT32)


_UNEVEN = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)
_MIDPOINTS = np.append(_UNEVEN[:-1] + _UNEVEN[1:], np.inf).astype(FLOAT32) / 2
#: A cubic that takes each midpoint to within 1/8 of halfway between its two codes.
_PLACE = (-1.493e-06, -1.203e-05, 0.08174, 7.904)


@static
class Uneven(Levels):
    """The 16 levels of `iq4_nl` and `iq4_xs`, which are closer together near 0."""

    lowest, highest = -127, 113

    def of(self, code: Lanes) -> Lanes:
        return Table(_UNEVEN)[code.to(INT32)]

    def code(self, x: Lanes) -> Lanes:
        below = clamp(self._place(x), 0, 14).to(INT32)
        return below + (x > Table(_MIDPOINTS)[below]).to(INT32)

    def near(self, x: Lanes) -> Lanes:
        return Table(_UNEVEN)[rint(self._place(x)).to(INT32)]

    def _place(self, x: Lanes) -> Lanes:
        """Where `x` lies among the codes, roughly."""
        x, (cubic, *others) = clamp(x, self.lowest, self.highest), _PLACE
        place = fma(x, cubic, others[0])
        for coefficient in others[1:]:
            place = fma(place, x, coefficient)
        return place


class Graded(Layout):
    """Each value is a level times a `scale`, plus any `minimum`. A search can choose these."""

    block: ClassVar[int]
    has_minimum: ClassVar[bool] = False
    #: Whether its scale is a float16, and so worth a search.
    is_searchable: ClassVar[bool] = True

    @property
    def part(self) -> int:
        """The values that share a line."""
        return self.block

    @property
    def levels(self) -> Levels:
        raise NotImplementedError

    def line(self, header: Header, index: Lanes) -> tuple[Lanes, Lanes]:
        """The scale and the minimum of the value at `index`."""
        return header.scale, header.minimum if self.has_minimum else constant(0, FLOAT32)

    def value(self, code: Lanes, header: Header, index: Lanes) -> Lanes:
        scale, least = self.line(header, index)
        scaled = self.levels.of(code) * scale
        return scaled + least if self.has_minimum else scaled
