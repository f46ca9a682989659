"""The steps of the search for each block's best clipping range."""

from typing import Any, NamedTuple

from nbquant._arithmetic.elementwise import RuleStep
from nbquant._arithmetic.equation import Equation
from nbquant._arithmetic.statistics import to_float
from nbquant._arithmetic.step import Site, Step, Total
from nbquant._base.dtypes import INT64
from nbquant._lanes import Lanes, isfinite, maximum, minimum, static, where


class Candidate(NamedTuple):
    """A `BlockScale`, and the block's first and last statistic."""

    scale: Any
    zero: Any
    lowest: Any
    highest: Any


@static
class SquaredError(RuleStep):
    """Each block's squared error, relative to its largest magnitude.

    Its block is a `Candidate`, and a second input is a weight for each element, 1 on average.
    The terms are integers, so every device and thread count finds the
    same sum.
    """

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "add", 0),)

    def apply(self, site: Site, x: Lanes, weight: Lanes | None = None) -> tuple[Lanes]:
        equation, block = Equation(self.method, site, x.dtype), site.block
        magnitude = maximum(abs(to_float(block.lowest)), abs(to_float(block.highest)))
        error = (equation.round_trip(x) - x) * (2.0**15 / magnitude)
        square = where(isfinite(x), minimum(error * error, 2.0**31), 0.0)
        return ((square if weight is None else square * weight.to(x.dtype)).to(INT64),)


@static
class KeepBetter(Step):
    """Takes two candidates, each an error and then its qparams. The first one wins a tie."""

    def apply(self, site: Site, *candidates: Lanes) -> tuple[Lanes, ...]:
        best, other = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        return tuple(where(other[0] < best[0], b, a) for a, b in zip(best, other, strict=True))
