"""The steps of the search for each block's best clipping range."""

from nbquant._arithmetic.elementwise import RuleStep
from nbquant._arithmetic.equation import Equation
from nbquant._arithmetic.statistics import to_float
from nbquant._arithmetic.step import Site, Step, Total
from nbquant._base.dtypes import INT64
from nbquant._lanes import Lanes, isfinite, maximum, minimum, static, where


@static
class SquaredError(RuleStep):
    """Each block's squared error, relative to its largest magnitude.

    The block's statistics follow its scale and zero point in the params. The terms are integers,
    so every device and thread count finds the same sum.
    """

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(INT64, "add"),)

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        scale, zero, *statistics, tensor_scale, key = site.params
        equation = Equation(
            self.method, site._replace(params=(scale, zero, tensor_scale, key)), x.dtype
        )
        magnitude = maximum(abs(to_float(statistics[0])), abs(to_float(statistics[-1])))
        error = (equation.round_trip(x) - x) * (2.0**15 / magnitude)
        return (where(isfinite(x), minimum(error * error, 2.0**31), 0.0).to(INT64),)


@static
class KeepBetter(Step):
    """Takes two candidates, each an error and then its qparams. The first one wins a tie."""

    def apply(self, site: Site, *candidates: Lanes) -> tuple[Lanes, ...]:
        best, other = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        return tuple(where(other[0] < best[0], b, a) for a, b in zip(best, other, strict=True))
