"""The equation:

code  = clamp(round(x / scale) + zero_point)
value = (code - zero_point) * scale
"""

from typing import Any

import numpy as np

from nbquant import _checks
from nbquant._arithmetic import division
from nbquant._arithmetic.codes import FloatCodes, IntCodes, Rounded, codes_of
from nbquant._arithmetic.rounding import ROUNDINGS, uniform_noise
from nbquant._arithmetic.step import Site
from nbquant._formats import Codebook, Float, Format
from nbquant._lanes import Lanes, Static, fma, isnan, static, trunc, where

#: The orders of operations, each of which some runtime uses.
ARITHMETICS = ("divide", "reciprocal", "reciprocal_fma", "reciprocal_add")
#: Those that add a whole zero point after rounding.
_ADDING_AFTERWARDS = ("divide", "reciprocal")


@static
class Rule(Static):
    """The part of `QParams` that is compiled into a kernel."""

    format: Format
    rounding: str
    arithmetic: str
    saturate: bool


def checked_rule(format: Format, rounding: Any, arithmetic: Any, saturate: Any) -> Rule:
    saturate = _checks.flag("saturate", saturate)
    if not saturate and not (isinstance(format, Float) and format.has_nan):
        raise ValueError(f"saturate must be True for {format}, which has no infinity or NaN")
    rounding = _checks.choice("rounding", rounding, ROUNDINGS)
    return Rule(format, rounding, _checks.choice("arithmetic", arithmetic, ARITHMETICS), saturate)


class Equation:
    """Both directions of the equation, computed in `dtype` at one site.

    The site's params are the block's scale and zero point, the tensor scale and the noise key. All
    but the first may be None.
    """

    def __init__(self, rule: Rule, site: Site, dtype: np.dtype) -> None:
        block_scale, self.zero, tensor_scale, key = site.params[:4]
        self.rule = rule
        self.dtype = dtype
        self.codes = codes_of(rule.format, rule.saturate)
        self.noise = None if key is None else uniform_noise(key, site.position, dtype)
        if tensor_scale is None:
            self.scale = block_scale.to(dtype)
            self.reciprocal = 1.0 / self.scale
        else:
            self.scale = (tensor_scale * block_scale).to(dtype)
            # NVFP4's order, which rounds differently from 1 / scale.
            self.reciprocal = 1.0 / tensor_scale.to(dtype) / block_scale.to(dtype)

    def quantize(self, x: Lanes) -> Rounded:
        codes, zero, rounding = self.codes, self.zero, self.rule.rounding
        if isinstance(codes, FloatCodes):
            return codes.round(self._scaled(x, zero), rounding, self.noise, nan_sign=x)
        adds_afterwards = self.rule.arithmetic in _ADDING_AFTERWARDS
        if not (isinstance(codes, IntCodes) and adds_afterwards and zero is not None):
            return codes.round(self._scaled(x, zero), rounding, self.noise)
        if zero.dtype.kind != "f":
            return codes.round(self._scaled(x, None), rounding, self.noise, zero)
        whole = trunc(zero)
        return codes.round(self._scaled(x, zero - whole), rounding, self.noise, whole)

    def round_trip(self, x: Lanes) -> Lanes:
        """The value of `x`'s code, or NaN for NaN."""
        codes, zero = self.codes, self.zero
        adds_afterwards = zero is None or self.rule.arithmetic in _ADDING_AFTERWARDS
        rounding = self.rule.rounding
        if (
            adds_afterwards
            and isinstance(codes, IntCodes)
            and codes.rounds_by_adding(x, rounding, zero)
        ):
            return codes.nearest_steps(self._scaled(x, None), zero) * self.scale
        return where(isnan(x), x, self.value(self.quantize(x).level))

    def _scaled(self, x: Lanes, addend: Lanes | None) -> Lanes:
        """`x / scale + addend`."""
        arithmetic = self.rule.arithmetic
        if arithmetic != "divide":
            quotient = x * self.reciprocal
        elif self._ignores_extremes():
            quotient = division.moderate_quotient(x, self.scale)
        else:
            quotient = x / self.scale
        if addend is None:
            return quotient
        # A zero addend becomes -0, the only one that keeps the sign of every quotient.
        addend = -(0.0 - addend.to(self.dtype))
        return (
            fma(x, self.reciprocal, addend) if arithmetic == "reciprocal_fma" else quotient + addend
        )

    def _ignores_extremes(self) -> bool:
        """Whether all tiny quotients of one sign give the same result, and all huge ones too."""
        format, rounding = self.rule.format, self.rule.rounding
        if not rounding.startswith("nearest") or isinstance(format, Codebook):
            return False
        if self.zero is not None and self.zero.dtype.kind == "f":
            return False
        return not isinstance(format, Float) or (
            format.smallest_subnormal > 4 * division.SMALLEST and 4 * format.max < division.LARGEST
        )

    def centered(self, level: Lanes) -> Lanes:
        """`level - zero_point`."""
        if self.zero is not None:
            level -= self.zero.to(level.dtype) + 0.0
        return level.to(self.dtype)

    def value(self, level: Lanes) -> Lanes:
        return self.centered(level) * self.scale

    def dequantize(self, code: Lanes) -> Lanes:
        return self.value(self.codes.decode(code, self.dtype))
