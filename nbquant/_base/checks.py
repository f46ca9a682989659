"""Argument checks. Each error says which argument, what it was and what is allowed."""

import math
import numbers
import operator
import reprlib
import sys
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from nbquant._base.float_mode import with_subnormals

_T = TypeVar("_T")


def integer(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}") from None
    if (lowest is not None and number < lowest) or (highest is not None and number > highest):
        allowed = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    if (isinstance(value, int) and value.bit_length() > 1023) or not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


@with_subnormals()
def positive_float32(name: str, value: Any) -> float:
    """`value`, rounded to float32."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(finite(name, value)))
    if not 0 < rounded < math.inf:
        raise ValueError(f"{name} must be positive and finite as a float32, not {value}")
    return rounded


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {reprlib.repr(value)}")
    return str(value)


def instance(name: str, value: Any, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def is_instance(value: Any, module: str, name: str) -> bool:
    """Tests for a class of a module that may be absent, or half imported by another thread."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def foreign_dtype_name(value: Any) -> str | None:
    """The name of a dtype of torch or an array-API library, which prints as `library.name`."""
    return str(value).rpartition(".")[2] if type(value).__name__ in ("dtype", "DType") else None


def dtype(name: str, value: Any, allowed: Collection[np.dtype]) -> np.dtype:
    """Accepts a dtype of any library, its scalar type or its name."""
    try:
        result = None if value is None else np.dtype(foreign_dtype_name(value) or value)
    except (TypeError, ValueError):
        result = None
    if result is None or result not in allowed:
        names = ", ".join(item.name for item in allowed)
        raise TypeError(f"{name} must be one of {names}, not {value!r}")
    return result
