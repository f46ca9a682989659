"""The steps that apply qparams, and their gradients."""

import numpy as np

from nbquant._arithmetic.equation import Equation, Method
from nbquant._arithmetic.step import Site, Step, Total, from_operand
from nbquant._lanes import Lanes, fma, isnan, static, where


@static
class RuleStep(Step):
    """A step whose site holds the params of an `Equation`."""

    method: Method

    @property
    def indexed(self) -> bool:
        return self.method.rounding == "stochastic"


@static
class Quantize(RuleStep):
    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        return (Equation(self.method, site, x.dtype).quantize(x).code,)


@static
class Dequantize(RuleStep):
    dtype: np.dtype
    #: A code above this reads as NaN, for a device that does not wait to refuse it.
    largest: int | None = None

    @property
    def indexed(self) -> bool:
        return False

    def apply(self, site: Site, code: Lanes) -> tuple[Lanes]:
        value = Equation(self.method, site, self.dtype).dequantize(code)
        return (value if self.largest is None else where(code > self.largest, np.nan, value),)


@static
class RoundTrip(RuleStep):
    with_mask: bool

    def apply(self, site: Site, x: Lanes) -> tuple[Lanes, ...]:
        equation = Equation(self.method, site, x.dtype)
        if not self.with_mask:
            return (equation.round_trip(x),)
        rounded = equation.quantize(x)
        return where(isnan(x), x, equation.value(rounded.level)), rounded.inside


@static
class GradientMask(RuleStep):
    def apply(self, site: Site, x: Lanes) -> tuple[Lanes]:
        return (Equation(self.method, site, x.dtype).quantize(x).inside,)


@static
class ApplyMask(Step):
    def apply(self, site: Site, dy: Lanes, mask: Lanes) -> tuple[Lanes]:
        return (where(mask, dy, 0.0),)


@static
class StraightThrough(RuleStep):
    def apply(self, site: Site, x: Lanes, dy: Lanes) -> tuple[Lanes]:
        return (where(Equation(self.method, site, x.dtype).quantize(x).inside, dy, 0.0),)


@static
class LearnableBackward(RuleStep):
    """LSQ's gradients, with each term rounded as in PyTorch."""

    dtype: np.dtype

    @property
    def totals(self) -> tuple[Total, ...]:
        return Total(self.dtype, "add", 0), Total(self.dtype, "add", 0)

    def apply(self, site: Site, x: Lanes, dy: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        equation = Equation(self.method, site, x.dtype)
        _, level, inside = equation.quantize(x)
        steps, slope = equation.centered(level), dy.to(x.dtype)
        factor = from_operand(site.uniform.factor, x.dtype)
        rounding_error = fma(steps, equation.scale, -x)
        dscale = where(inside, slope * rounding_error * equation.reciprocal, slope * steps) * factor
        dzero = where(inside, 0.0, -slope * equation.scale * factor)
        return where(inside, dy, 0.0), dscale, dzero
