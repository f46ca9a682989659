"""`Rule`: a format and how to round to it, which is `QParams` less their blocks and arrays."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from nbquant import _checks
from nbquant._arithmetic.equation import ARITHMETICS, Method
from nbquant._arithmetic.outlines import outline_of
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._device import Array, Device
from nbquant._float_mode import with_subnormals
from nbquant._formats import Float, Format


class Rule:
    """Make one with `checked_rule`. A kernel is compiled for `method`, and is given `operands`."""

    def __init__(self, format: Format, rounding: str, arithmetic: str, saturate: bool) -> None:
        self.format = format
        self.rounding = rounding
        self.arithmetic = arithmetic
        self.saturate = saturate
        self.method = Method(outline_of(format), rounding, arithmetic, saturate)
        self._operands: dict[Hashable, tuple[Array | int, ...]] = {}

    def operands(self, device: Device, dtype: np.dtype) -> tuple[Array | int, ...]:
        """For a kernel that computes in `dtype`. An array is copied to each device once."""
        operands = self._operands.get((device.name, dtype))
        if operands is None:
            with with_subnormals():
                numbers = self.method.outline.operands(self.format, self.rounding, dtype)
            operands = tuple(_placed(device, each) for each in numbers)
            operands = self._operands.setdefault((device.name, dtype), operands)
        return operands


def _placed(device: Device, operand: np.ndarray | int) -> Array | int:
    if isinstance(operand, int):
        return operand
    array = device.upload(operand)
    # The next use may be on another stream, whose owner knows nothing of this copy.
    device.wait()
    return array


_shared_rule = functools.lru_cache(maxsize=1024)(Rule)


def checked_rule(format: Format, rounding: Any, arithmetic: Any, saturate: Any) -> Rule:
    saturate = _checks.flag("saturate", saturate)
    if not saturate and not (isinstance(format, Float) and format.has_nan):
        raise ValueError(f"saturate must be True for {format}, which has no infinity or NaN")
    rounding = _checks.choice("rounding", rounding, ROUNDINGS)
    arithmetic = _checks.choice("arithmetic", arithmetic, ARITHMETICS)
    return _shared_rule(format, rounding, arithmetic, saturate)
