"""What the search tries. Each trial was the one that most lowered the error of those before it.

The errors were of GPT-2's and SmolLM2's weights, with and without importance.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbquant._layouts.levels import Levels, Signed, Uneven, centered, from_zero


class Trials(NamedTuple):
    #: The level at which to put a part's value of the largest magnitude. With a minimum, those of
    #: its lowest and highest. LLVM can take minutes over a loop of 8 or 16 such trials.
    places: Sequence[float] | Sequence[tuple[float, float]]
    #: How far the multiples reach beyond the largest scale and minimum that span a part.
    room: tuple[float, ...] = ()


def _inset(top: int, *quarters: tuple[int, int]) -> list[tuple[float, float]]:
    """By how many quarters of a level each extreme lies inside its end of 0 to `top`."""
    return [(first / 4, top - last / 4) for first, last in quarters]


# fmt: off
TRIALS: dict[Levels, Trials] = {
    centered(3): Trials(
        [-4.125, -3.125, -5.125, -3.75, -4.5, 4.25, -5.5, 3.375, 2.75, -2.25], (1.15,)
    ),
    centered(4): Trials([-8.125, -7.125, -8.625, -7.75, -9.375, -6.125, -6.75, -8.375, 7.375, -8]),
    centered(5): Trials([-16, -15, -14, -16.5, -15.75, -15.25, -17.25, -13.5, -16.25, -14.75]),
    centered(6): Trials([-32, -31, 30, -29, 28, -27, 26], (1.15,)),
    Signed(-127, 127): Trials([-126.75, -125.75, -124.75, -123.75, -122.75, -121.75, -118.75]),
    Uneven(): Trials(
        [-127, 113, -137, -108.25, -120.75, 123, 106.75, -130.75, -102, -142, 98, 118], (1.2,)
    ),
    from_zero(2): Trials(
        _inset(3, (-1, -1), (-2, 0), (0, -2), (0, 0), (-1, 3), (-4, -3), (1, -3), (-1, 1), (-4, 0),
               (0, -1)),
        (0.95, 1),
    ),
    from_zero(4): Trials(
        _inset(15, (0, 0), (-1, 3), (0, -2), (-2, 0), (1, 3), (3, 0), (-1, -1), (3, 3), (1, -1),
               (0, 1), (-3, 1), (1, 0)),
        (1.1, 1.05),
    ),
    from_zero(5): Trials(
        _inset(31, (0, 0), (-1, 3), (3, 3), (3, 0), (-1, 1), (0, -2), (1, 3), (3, -2), (1, 0),
               (-3, -1)),
        (1.1, 1.05),
    ),
}
# fmt: on
