"""`Rule`: a format and how to round to it, which is `QParams` less their blocks and arrays."""

import functools
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from nbquant._arithmetic.elementwise import Quantize, RoundTrip
from nbquant._arithmetic.equation import ARITHMETICS, Method
from nbquant._arithmetic.outlines import outline_of
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._arithmetic.scales import zero_point_dtype
from nbquant._backend.planner import Planner, Slot
from nbquant._base import checks
from nbquant._base.dtypes import INTEGERS, unsigned
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Float, Format, Int, as_format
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
        self.is_random = rounding == "stochastic"
        self.options: dict[str, Any] = {
            "rounding": rounding,
            "arithmetic": arithmetic,
            "saturate": saturate,
        }
        self.method = Method(outline_of(format), rounding, arithmetic, saturate)
        self.quantize, self.round_trip = Quantize(self.method), RoundTrip(self.method, False)
        lowest, highest = (format.min, format.max) if isinstance(format, Int) else (-(2**24), 2**24)
        #: The limits and the dtype of a zero point that is an integer.
        self.whole_zeros = lowest, highest, zero_point_dtype(format)
        self.code_dtypes = code_dtypes(format)
        self.largest_byte = largest_byte(format)
        #: For each dtype: the operands on the host, and their copies on each device.
        self._operands: dict[np.dtype, tuple[tuple[Any, ...], dict[Hashable, Any]]] = {}

    def host_operands(self, dtype: np.dtype) -> tuple[np.ndarray | int, ...]:
        """For a kernel that computes in `dtype`."""
        if dtype not in self._operands:
            with with_subnormals():
                operands = self.method.outline.operands(self.format, self.rounding, dtype)
            self._operands.setdefault(dtype, (operands, {}))
        return self._operands[dtype][0]

    def operands(self, planner: Planner, dtype: np.dtype) -> tuple[Slot | int, ...]:
        """The same for a job. A table is copied to each device once."""
        operands: tuple[Any, ...] = self.host_operands(dtype)
        if not (operands and isinstance(operands[0], np.ndarray)):
            return operands
        copies = self._operands[dtype][1]
        return (
            planner.later(lambda to: to.fetch_once(operands, HOST, copies)[0], like=operands[0]),
        )


def code_dtypes(format: Format) -> Collection[np.dtype]:
    """Those that the codes of a format may have: the keys of a dict, which finds one soonest."""
    is_float = isinstance(format, Float)
    return dict.fromkeys((format.dtype, unsigned(format.dtype)) if is_float else INTEGERS)


def largest_byte(format: Format) -> int | None:
    """The largest uint8 that is a code, or None for any. A larger one is most likely packed."""
    bits = format.bits - (isinstance(format, Int) and format.signed)
    # Qparams that were chosen with `reduce_range` also serve codes of all eight bits.
    is_reduced = isinstance(format, Int) and not format.signed and bits == 7
    return None if bits > 7 or is_reduced else (1 << bits) - 1


_shared_rule = functools.lru_cache(maxsize=1024)(Rule)


def rule_for(format: Any, rounding: Any, arithmetic: Any, saturate: Any) -> Rule:
    """`checked_rule`, for anything that stands for a format. Plain names are checked once."""
    if type(format) is type(rounding) is type(arithmetic) is str and type(saturate) is bool:
        return _rule_called(format, rounding, arithmetic, saturate)
    return checked_rule(as_format(format), rounding, arithmetic, saturate)


@functools.lru_cache(maxsize=1024)
def _rule_called(name: str, rounding: str, arithmetic: str, saturate: bool) -> Rule:
    return checked_rule(as_format(name), rounding, arithmetic, saturate)


def checked_rule(format: Format, rounding: Any, arithmetic: Any, saturate: Any) -> Rule:
    saturate = checks.flag("saturate", saturate)
    if not saturate and not (isinstance(format, Float) and format.has_nan):
        raise ValueError(f"saturate must be True for {format}, which has no infinity or NaN")
    rounding = checks.choice("rounding", rounding, ROUNDINGS)
    arithmetic = checks.choice("arithmetic", arithmetic, ARITHMETICS)
    return _shared_rule(format, rounding, arithmetic, saturate)
