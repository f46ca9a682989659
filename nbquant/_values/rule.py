"""`Rule`: a format and how to round to it, which is `QParams` less their blocks and arrays."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from nbquant._arithmetic.equation import ARITHMETICS, Method
from nbquant._arithmetic.outlines import outline_of
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._backend.device import Array, Device
from nbquant._base import checks
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Float, Format
from nbquant._base.typing import Arithmetic, Rounding
from nbquant.cpu._device import HOST


class Rule:
    """Make one with `checked_rule`. A kernel is compiled for `method`, and is given `operands`."""

    def __init__(
        self, format: Format, rounding: Rounding, arithmetic: Arithmetic, saturate: bool
    ) -> None:
        self.format = format
        self.rounding = rounding
        self.arithmetic = arithmetic
        self.saturate = saturate
        self.options: dict[str, Any] = {
            "rounding": rounding,
            "arithmetic": arithmetic,
            "saturate": saturate,
        }
        self.method = Method(outline_of(format), rounding, arithmetic, saturate)
        #: For each dtype: the operands on the host, and their copies on each device.
        self._operands: dict[np.dtype, tuple[tuple[Any, ...], dict[Hashable, Any]]] = {}

    def operands(self, device: Device, dtype: np.dtype) -> tuple[Array | int, ...]:
        """For a kernel that computes in `dtype`. A table is copied to each device once."""
        if dtype not in self._operands:
            with with_subnormals():
                operands = self.method.outline.operands(self.format, self.rounding, dtype)
            self._operands.setdefault(dtype, (operands, {}))
        operands, copies = self._operands[dtype]
        is_table = operands and isinstance(operands[0], np.ndarray)
        return device.fetch_once(operands, HOST, copies) if is_table else operands


_shared_rule = functools.lru_cache(maxsize=1024)(Rule)


def checked_rule(format: Format, rounding: Any, arithmetic: Any, saturate: Any) -> Rule:
    saturate = checks.flag("saturate", saturate)
    if not saturate and not (isinstance(format, Float) and format.has_nan):
        raise ValueError(f"saturate must be True for {format}, which has no infinity or NaN")
    rounding = checks.choice("rounding", rounding, ROUNDINGS)
    arithmetic = checks.choice("arithmetic", arithmetic, ARITHMETICS)
    return _shared_rule(format, rounding, arithmetic, saturate)
