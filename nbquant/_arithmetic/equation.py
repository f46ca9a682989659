"""The equation:

code  = clamp(round(x / scale) + zero_point)
value = (code - zero_point) * scale
"""

from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic import division
from nbquant._arithmetic.codes import FloatCodes, IntCodes
from nbquant._arithmetic.outlines import Outline
from nbquant._arithmetic.rounding import Rounded, uniform_noise
from nbquant._arithmetic.step import Site
from nbquant._base.dtypes import UINT64
from nbquant._lanes import Lanes, Static, fma, isnan, static, trunc, where

#: The orders of operations, each of which some runtime uses.
ARITHMETICS = ("divide", "reciprocal", "reciprocal_fma", "reciprocal_add")
#: Those that add a whole zero point after rounding.
_ADDING_AFTERWARDS = ("divide", "reciprocal")


@static
class Method(Static):
    """The part of `QParams` that is compiled into a kernel."""

    outline: Outline
    rounding: str
    arithmetic: str
    saturate: bool


class BlockScale(NamedTuple):
    """What the equation needs for each block."""

    scale: Any
    zero: Any = None


class Shared(NamedTuple):
    """What it needs for the whole array."""

    tensor_scale: Any = None
    #: The key of the noise, and what to add to each position for it.
    key: Any = None
    origin: Any = None
    #: LSQ's `grad_factor`, as an operand.
    factor: Any = None


class Equation:
    """Both directions of the equation, computed in `dtype` at one site.

    The site has a `BlockScale`, `Shared` and the operands of the format's outline.
    """

    def __init__(self, method: Method, site: Site, dtype: np.dtype) -> None:
        block_scale, self.zero = site.block.scale, site.block.zero
        tensor_scale, key, origin, _ = site.uniform
        self.method = method
        self.dtype = dtype
        self.codes = method.outline.codes(site.operands, method.saturate)
        position = site.position if origin is None else site.position + origin.to(UINT64)
        self.noise = None if key is None else uniform_noise(key, position, dtype)
        if tensor_scale is None:
            self.scale = block_scale.to(dtype)
            self.reciprocal = 1.0 / self.scale
        else:
            self.scale = (tensor_scale * block_scale).to(dtype)
            # NVFP4's order, which rounds differently from 1 / scale.
            self.reciprocal = 1.0 / tensor_scale.to(dtype) / block_scale.to(dtype)

    def quantize(self, x: Lanes) -> Rounded:
        codes, zero, rounding = self.codes, self.zero, self.method.rounding
        if isinstance(codes, FloatCodes):
            scaled = self._scaled(x, zero)
            # A GPU's arithmetic does not keep the sign of a NaN.
            sign = x if zero is None else where(isnan(scaled), x, scaled)
            return codes.round(scaled, rounding, self.noise, sign)
        adds_afterwards = self.method.arithmetic in _ADDING_AFTERWARDS
        if not (isinstance(codes, IntCodes) and adds_afterwards and zero is not None):
            return codes.round(self._scaled(x, zero), rounding, self.noise)
        if zero.dtype.kind != "f":
            return codes.round(self._scaled(x, None), rounding, self.noise, zero)
        whole = trunc(zero)
        return codes.round(self._scaled(x, zero - whole), rounding, self.noise, whole)

    def round_trip(self, x: Lanes) -> Lanes:
        """The value of `x`'s code, or NaN for NaN."""
        codes, zero = self.codes, self.zero
        adds_afterwards = zero is None or self.method.arithmetic in _ADDING_AFTERWARDS
        rounding = self.method.rounding
        if (
            adds_afterwards
            and isinstance(codes, IntCodes)
            and codes.rounds_by_adding(x, rounding, zero)
        ):
            return codes.nearest_steps(self._scaled(x, None), zero) * self.scale
        return where(isnan(x), x, self.value(self.quantize(x).level))

    def _scaled(self, x: Lanes, addend: Lanes | None) -> Lanes:
        """`x / scale + addend`."""
        arithmetic = self.method.arithmetic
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
        if self.zero is not None and self.zero.dtype.kind == "f":
            return False
        return self.method.rounding.startswith("nearest") and self.codes.ignores_extremes

    def centered(self, level: Lanes) -> Lanes:
        """`level - zero_point`."""
        if self.zero is not None:
            level -= self.zero.to(level.dtype) + 0.0
        return level.to(self.dtype)

    def value(self, level: Lanes) -> Lanes:
        return self.centered(level) * self.scale

    def dequantize(self, code: Lanes) -> Lanes:
        return self.value(self.codes.decode(code, self.dtype))
